"""From steps to the keys that they write. No I/O."""

import datetime
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct, json

from astraray_control.store.state import SNAPSHOT, Conflict, Draft, Entity, Event, Ref, State, Step, numbered

MAX_STEP = 23
"""A change takes at most four of the operations that etcd allows in one transaction."""
_encode = json.Encoder().encode


class Record(Struct, gc=False):
    """An event as it is stored."""

    at: str
    by: str
    why: str
    event: Event


class Snapshot(Struct):
    state: Entity


class Write(NamedTuple):
    key: str
    value: bytes | None
    """None deletes the key."""
    end: str = ""
    """It deletes all the keys up to this one."""


class Round(NamedTuple):
    drafts: list[Draft]
    """No two touch the same entity, so each commits or loses by itself."""
    later: list[Step]
    unfit: list[Step]


def pack(state: State, steps: Iterable[Step]) -> Round:
    """Steps that share an entity share a draft. One that can't must wait until the state shows this round."""
    packed = Round([], [], [])
    holders: dict[Ref, Draft | None] = {}
    for step in filter(None, steps):
        refs = [(change.event.entity, change.id) for change in step]
        shared = {holders[ref] for ref in refs if ref in holders}
        draft = shared.pop() if shared else Draft(state)
        if shared or draft is None or (draft.changes and len(draft.changes) + len(step) > MAX_STEP):
            packed.later.append(step)
            holders |= dict.fromkeys(refs)  # what follows it must not overtake it
            continue
        try:
            draft.add(step)
        except Conflict:
            packed.unfit.append(step)
            continue
        if len(draft.steps) == 1:
            packed.drafts.append(draft)
        holders |= dict.fromkeys(refs, draft)
    return packed


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


def event_key(state: State, kind: type[Entity], id: str, seq: int) -> str:
    return f"{state.stream(kind, id)}/{seq:010d}"


def writes(state: State, draft: Draft, ends: Mapping[Ref, int], at: str, by: str) -> Iterator[Write]:
    """`ends` says where the streams of reborn entities ended."""
    starts = {ref: seq or ends.get(ref, 0) for ref, (_, seq) in draft.before.items()}
    seqs = dict(starts)
    for id, event, why in draft.changes:
        seq = seqs[event.entity, id] = seqs[event.entity, id] + 1
        yield Write(event_key(state, event.entity, id, seq), _encode(Record(at, by, why, event.as_recorded())))
    for (kind, id), entity in draft.after.items():
        start, seq = starts[kind, id], seqs[kind, id]
        entity = numbered(entity, seq)
        if entity is None:
            yield Write(state.key(kind, id), None)
            yield Write(f"{state.ended}{at}/{kind.kind}/{id}", str(seq).encode())
            continue
        yield Write(state.key(kind, id), _encode(entity))
        if seq // kind.kept > max(start // kind.kept, 1):
            stream, first_kept = state.stream(kind, id), min(seq - kind.kept, start) + 1
            yield Write(f"{stream}/{SNAPSHOT}", _encode(Snapshot(entity.as_recorded())))
            yield Write(f"{stream}/", None, event_key(state, kind, id, first_kept))
