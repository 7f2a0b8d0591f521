"""Listing the events, a page at a time, from any number of stores."""

import heapq
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from astraray.errors import InvalidInput
from astraray_control.model.apps import App, Version
from astraray_control.model.clusters import Claim, Cluster, Setback
from astraray_control.model.nodes import Node
from astraray_control.model.secrets import Secret
from astraray_control.store.commits import Store
from astraray_control.store.state import EVENTS, SNAPSHOT, State
from astraray_proto.api_pb2 import Event, EventList

Cursor = tuple[int, str]
"""The revision and the key of the oldest event that has been listed."""
LARGE = 20_000
"""To list events, etcd reads them all. So a pool with more nodes and claims lists those that its server has seen."""
_SEPARATORS = {App: "/", Version: "/", Secret: "/", Setback: "/", Cluster: ".", Claim: "."}


class Stored(msgspec.Struct):
    at: str
    by: str
    why: str
    event: msgspec.Raw


class _Tagged(msgspec.Struct):
    type: str


async def latest_events(store: Store, app: str, limit: int, before: Cursor | None) -> list[Event]:
    """Return one store's, the newest first."""
    state = store.state
    kinds = [kind for kind in state.kinds.values() if not kind.leased and (not app or kind in _SEPARATORS)]
    prefixes = [state.stream(kind, app and app + _SEPARATORS[kind]) for kind in kinds]
    if state.pool and len(state[Node]) + len(state[Claim]) > LARGE:
        wanted = tuple(prefix.encode() for prefix in prefixes)
        records = [
            (revision, key, value) for revision, key, value in store.mirror.recent if value and key.startswith(wanted)
        ]
    else:
        found = [record for prefix in prefixes for record in await _newest(store, prefix, limit, before)]
        records = [(record.mod_revision, record.key, record.value) for record in found]
    by_age = {(revision, key.decode(errors="replace")): value for revision, key, value in records}
    ages = (age for age in by_age if not age[1].endswith(SNAPSHOT) and (before is None or age < before))
    return [_listed(state, age, by_age[age]) for age in heapq.nlargest(limit, ages)]


async def _newest(store: Store, prefix: str, limit: int, before: Cursor | None) -> list[Any]:
    """etcd has no order within a revision, so the revisions at both ends of a page are read whole."""
    records = await store.etcd.latest(prefix, 2 * limit, newest=max(before[0] - 1, 1) if before else 0)
    ends = [records[-1].mod_revision] if len(records) == 2 * limit else []  # at most every other one is a snapshot
    for revision in (*ends, *(before[:1] if before else ())):
        records += await store.etcd.latest(prefix, 0, revision, revision)
    return records


def _listed(state: State, age: Cursor, value: bytes) -> Event:
    kind, _, id = age[1].removeprefix(EVENTS).rpartition("/")[0].partition("/")
    event = Event(kind=kind, id=id.removeprefix(f"{state.pool}/"), revision=age[0], key=age[1], pool=state.pool)
    try:
        stored = msgspec.json.decode(value, type=Stored)
        event.type = msgspec.json.decode(stored.event, type=_Tagged).type
        event.at, event.by, event.why = stored.at, stored.by, stored.why
    except (msgspec.DecodeError, ValueError):
        event.why = "this event cannot be read; run `astraray admin verify`"
    return event


def cursors_in(page: str) -> dict[str, Cursor]:
    """By pool, with "" for the root store."""
    try:
        return msgspec.json.decode(page or "{}", type=dict[str, tuple[int, str]])
    except msgspec.DecodeError:
        raise InvalidInput("`page` must be the `earlier` of an earlier reply") from None


def merge(stores: Iterable[Sequence[Event]], limit: int, cursors: Mapping[str, Cursor]) -> EventList:
    """Stores share no revisions, so their events are merged by time."""
    merged = heapq.merge(*stores, key=lambda event: (event.at or "~", event.revision), reverse=True)
    events = list(itertools.islice(merged, limit))
    after = {**cursors, **{event.pool: (event.revision, event.key) for event in events}}
    return EventList(
        events=reversed(events), earlier=msgspec.json.encode(after).decode() if len(events) == limit else ""
    )
