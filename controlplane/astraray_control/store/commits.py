"""The only way in which state is written."""

import contextlib
import datetime
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct, json, structs

from astraray.errors import Unavailable
from astraray_control.store import etcd
from astraray_control.store.mirror import Mirror
from astraray_control.store.state import Change, Conflict, Draft, Entity, Event, Ref, State

Step = Sequence[Change]
"""Changes that commit together or not at all."""
MAX_STEP = etcd.MAX_OPERATIONS // 2 - 1  # a change writes an event and a state key
_FULL_DRAFT = 2**19  # leaves room for one more step within etcd's 1.5 MiB


class Record(Struct):
    """An event as it is stored."""

    at: str
    by: str
    why: str
    event: Event


def drafts(state: State, steps: Iterable[Step]) -> Iterator[Draft]:
    """Pack the steps that fit the state into transactions. The state must show each before the next is asked for."""
    draft = Draft(state)
    for step in steps:
        if len(draft.changes) + len(step) > MAX_STEP or draft.size > _FULL_DRAFT:
            yield draft
            draft = Draft(state)
        with contextlib.suppress(Conflict):
            draft.add(step)
    yield draft


def records(state: State, draft: Draft, seqs: Mapping[Ref, int], by: str) -> Iterator[tuple[str, bytes | None]]:
    """Yield the keys that a draft writes, or deletes if the value is None. `seqs` says where its streams end."""
    seqs = dict(seqs)
    at = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    for id, event, why in draft.changes:
        seqs[event.entity, id] += 1
        yield _event_key(state, event.entity, id, seqs[event.entity, id]), json.encode(Record(at, by, why, event))
    for ref, entity in draft.after.items():
        yield state.key(*ref), None if entity is None else json.encode(structs.replace(entity, seq=seqs[ref]))


def _event_key(state: State, kind: type[Entity], id: str, seq: int) -> str:
    return f"{state.stream(kind, id)}/{seq:010d}"


class Store:
    def __init__(self, client: etcd.Etcd, mirror: Mirror, state: State) -> None:
        self._etcd = client
        self._mirror = mirror
        self.state = state

    async def execute(self, decide: Callable[[], Step], by: str) -> None:
        """Commit one decision, taking it again for as long as it loses to others."""
        for _ in range(50):
            if not await self.commit([decide()], by):
                return
        raise Unavailable("the change kept losing to others that were made at the same time; try again")

    async def commit(self, steps: Iterable[Step], by: str, guards: Sequence[Any] = ()) -> int:
        """Commit the steps that still fit, many to a transaction, and return how many did not.

        On return the state shows what was committed. `guards` are further compares for each transaction.
        """
        steps = list(steps)
        taken = [draft.steps for draft in drafts(self.state, steps) if await self.write(draft, by, guards)]
        return len(steps) - sum(taken)

    async def write(self, draft: Draft, by: str, guards: Sequence[Any] = (), also: Sequence[Any] = ()) -> bool:
        if not draft.changes:
            return True
        compares = list(guards)
        seqs = {}
        for (kind, id), (revision, seq) in draft.before.items():
            compares.append(etcd.unchanged(self.state.key(kind, id), revision))
            if not revision:
                seq = await self._last_seq(kind, id) if kind.reborn else 0
                compares.append(etcd.unchanged(_event_key(self.state, kind, id, seq + 1), 0))
            seqs[kind, id] = seq
        writes = records(self.state, draft, seqs, by)
        operations = [etcd.delete(key) if value is None else etcd.put(key, value) for key, value in writes]
        committed, revision = await self._etcd.transact(compares, [*also, *operations])
        await (self._mirror.reach(revision) if committed else self._approach(revision))
        return committed

    async def refresh(self, kind: type[Entity], id: str) -> None:
        """Wait until the state shows the latest write of one entity, whichever server made it."""
        record, revision = await self._etcd.get(self.state.key(kind, id))
        if record:
            await self._mirror.reach(record.mod_revision)
        elif id in self.state[kind]:
            await self._approach(revision)

    async def _approach(self, revision: int) -> None:
        # On a shared etcd, the latest revision may be a stranger's write that our watch never sees.
        with contextlib.suppress(Unavailable):
            await self._mirror.reach(revision, timeout=0.25)

    async def _last_seq(self, kind: type[Entity], id: str) -> int:
        last = await self._etcd.last_key(self.state.stream(kind, id) + "/")
        return int(last.rpartition(b"/")[2]) if last else 0
