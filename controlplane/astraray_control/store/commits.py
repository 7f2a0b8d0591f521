"""The only way in which state is written."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from astraray.errors import Unavailable
from astraray_control.store import etcd
from astraray_control.store.drafts import event_key, now, pack, writes
from astraray_control.store.formats import holds
from astraray_control.store.mirror import Mirror
from astraray_control.store.state import Draft, Entity, Ref, State, Step

__all__ = ["Step", "Store"]
_LARGE = 50_000
_IN_FLIGHT = 3
"""Batches of one commit. More would only queue in a busy etcd, ahead of the leases, until it timed them out."""


class Store:
    def __init__(self, client: etcd.Etcd, mirror: Mirror, state: State) -> None:
        self.etcd = client
        self.mirror = mirror
        self.state = state

    async def execute(self, decide: Callable[[], Step], by: str) -> None:
        """Commit one decision, taking it again for as long as it loses to others."""
        for _ in range(50):
            if not await self.commit([decide()], by):
                return
        raise Unavailable("the change kept losing to others that were made at the same time; try again")

    async def commit(self, steps: Iterable[Step], by: str, guards: Sequence[Any] = ()) -> list[Step]:
        """Commit the steps that still fit, many to a transaction, and return those that did not.

        On return the state shows what was committed. `guards` are further compares for each transaction.
        """
        lost: list[Step] = []
        while steps:
            drafts, steps, unfit = pack(self.state, steps)
            failed = await self._write(drafts, {}, by, guards)
            # A name is taken to be new until etcd says otherwise, which spares a million joins a read each.
            if reborn := [draft for draft in failed if any(self._births(draft))]:
                ends = {ref: await self._last_seq(*ref) for draft in reborn for ref in self._births(draft)}
                failed = [draft for draft in failed if draft not in reborn] + await self._write(
                    reborn, ends, by, guards
                )
            lost += unfit + [step for draft in failed for step in draft.steps]
        return lost

    async def found(self, step: Step, by: str, marks: Mapping[str, bytes]) -> bool:
        """Commit a store's first step, together with some keys that are no entities."""
        draft = Draft(State(self.state.kinds.values(), self.state.pool))
        draft.add(step)
        batch = etcd.Batch()
        batch.add(self._conditions(draft, {}), [*writes(self.state, draft, {}, now(), by)])
        batch.guarded.success.extend(etcd.put(key, value) for key, value in marks.items())
        batch.guarded.compare.extend(etcd.unchanged(self.state.key(*ref), 0) for ref in draft.before)
        return all((await self.etcd.send(batch))[0])

    async def _write(self, drafts: list[Draft], ends: Mapping[Ref, int], by: str, guards: Sequence[Any]) -> list[Draft]:
        """Return the drafts that lost. etcd works on one transaction while the next is being made."""
        sending: list[asyncio.Future[tuple[list[bool], int]]] = []
        try:
            for batch in self._batches(drafts, ends, by, guards):
                if len(sending) >= _IN_FLIGHT:
                    await sending[-_IN_FLIGHT]
                sending.append(asyncio.ensure_future(self.etcd.send(batch)))
                await asyncio.sleep(0)
            replies = [await reply for reply in sending]
        finally:
            for unwanted in sending:
                unwanted.cancel()
        outcomes = [outcome for own, _ in replies for outcome in own]
        newest = max((revision for own, revision in replies if any(own)), default=0)
        seen = max((revision for _, revision in replies), default=0)
        await self.mirror.reach(newest, timeout=30)
        await self._approach(seen)
        return [draft for draft, committed in zip(drafts, outcomes, strict=True) if not committed]

    def _batches(
        self, drafts: list[Draft], ends: Mapping[Ref, int], by: str, guards: Sequence[Any]
    ) -> Iterator[etcd.Batch]:
        # etcd keeps its last 5,000 requests in memory, and a large store soon makes that many.
        limit = etcd.BATCH_BYTES // 4 if self.state.size > _LARGE else etcd.BATCH_BYTES
        guards = [*guards, *(holds(key.decode(), value) for key, value in self.mirror.marks.items())]
        at, batch = now(), etcd.Batch(guards, limit)
        for draft in drafts:
            if batch.full:
                yield batch
                batch = etcd.Batch(guards, limit)
            batch.add(self._conditions(draft, ends), writes(self.state, draft, ends, at, by))
        if drafts:
            yield batch

    def _births(self, draft: Draft) -> Iterator[Ref]:
        return (ref for ref, (revision, _) in draft.before.items() if not revision and ref[0].reborn)

    def _conditions(self, draft: Draft, ends: Mapping[Ref, int]) -> Iterator[etcd.Condition]:
        state = self.state
        for (kind, id), (revision, _) in draft.before.items():
            yield etcd.Condition(state.key(kind, id), revision)
            if revision or not kind.reborn:
                continue
            if end := ends.get((kind, id)):
                yield etcd.Condition(event_key(state, kind, id, end), None)
                yield etcd.Condition(event_key(state, kind, id, end + 1), 0)
            else:
                yield etcd.Condition(state.stream(kind, id) + "/", 0, prefix=True)

    async def refresh(self, kind: type[Entity], id: str) -> None:
        """Wait until the state shows the latest write of one entity, whichever server made it."""
        record, revision = await self.etcd.get(self.state.key(kind, id))
        if record:
            await self.mirror.reach(record.mod_revision)
        elif id in self.state[kind]:
            await self._approach(revision)

    async def _approach(self, revision: int) -> None:
        # On a shared etcd, the latest revision may be a stranger's write that our watch never sees.
        with contextlib.suppress(Unavailable):
            await self.mirror.reach(revision, timeout=0.25)

    async def _last_seq(self, kind: type[Entity], id: str) -> int:
        stream = self.state.stream(kind, id)
        last = await self.etcd.last_key(f"{stream}/0", f"{stream}/:")
        return int(last.rpartition(b"/")[2]) if last else 0
