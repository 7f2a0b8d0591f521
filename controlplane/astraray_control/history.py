"""Reading the events back: to list them, and to check that they add up to the state."""

import asyncio
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from astraray.errors import AstraRayError
from astraray_control.model.apps import App, Version
from astraray_control.model.clusters import Claim, Cluster, Setback
from astraray_control.model.nodes import Node
from astraray_control.model.stores import EVENT_DECODER, World
from astraray_control.store.commits import MAX_STEP
from astraray_control.store.etcd import Etcd
from astraray_control.store.state import EVENTS, FORMAT_KEY, ROOT, Conflict, Entity, State, apply
from astraray_proto import api_pb2

_UNREADABLE = (msgspec.DecodeError, AstraRayError, Conflict, ValueError)


class _Stored(msgspec.Struct):
    at: str
    by: str
    why: str
    event: msgspec.Raw


class _Tagged(msgspec.Struct):
    type: str


async def list_events(etcd: Etcd, app: str, limit: int, before: int) -> list[api_pb2.Event]:
    """Return the latest events, oldest first. A page never ends inside a transaction, so it may be a little longer."""
    world = World()
    prefixes = [EVENTS]
    if app:
        prefixes = [world.root.stream(kind, f"{app}/") for kind in (App, Version)]
        prefixes += [world.pool.stream(kind, f"{app}.") for kind in (Cluster, Claim)]
        prefixes += [world.pool.stream(Setback, f"{app}/")]
    records = [record for prefix in prefixes for record in await etcd.latest(prefix, limit + MAX_STEP, before)]
    records.sort(key=lambda record: (record.mod_revision, record.key))
    oldest = records[-limit:][0].mod_revision if records else 0
    return [_listed(world, record) for record in records if record.mod_revision >= oldest]


def _listed(world: World, record: Any) -> api_pb2.Event:
    kind, _, id = record.key.decode(errors="replace").removeprefix(EVENTS).rpartition("/")[0].partition("/")
    id = id.removeprefix(f"{world.pool.pool}/") if kind in world.pool.kinds else id
    event = api_pb2.Event(kind=kind, id=id, revision=record.mod_revision)
    try:
        stored = msgspec.json.decode(record.value, type=_Stored)
        event.type = msgspec.json.decode(stored.event, type=_Tagged).type
        event.at, event.by, event.why = stored.at, stored.by, stored.why
    except _UNREADABLE:
        event.why = "this event cannot be read; run `astraray admin verify`"
    return event


async def verify(etcd: Etcd) -> api_pb2.Verification:
    _, revision = await etcd.get(ROOT)
    records = {record.key.decode(errors="replace"): record.value async for record in etcd.scan(ROOT, revision)}
    events = sum(key.startswith(EVENTS) for key in records)
    # A long replay must not keep the server from its heartbeats and its lease.
    problems = await asyncio.to_thread(lambda: list(audit(records)))
    if FORMAT_KEY not in records:
        problems.insert(0, f"{FORMAT_KEY}: missing")
    return api_pb2.Verification(events=events, keys=len(records) - events, problems=problems[:100])


def audit(records: dict[str, bytes]) -> Iterator[str]:
    """Yield whatever is wrong with a store's keys, which must come in order."""
    replayed, stored = World(), World()
    seqs: dict[str, int] = {}
    for key, value in records.items():
        try:
            if key.startswith(EVENTS):
                stream, _, seq = key.removeprefix(EVENTS).rpartition("/")
                if int(seq) != seqs.get(stream, 0) + 1:
                    yield f"{key}: event {seqs.get(stream, 0) + 1} of its stream is missing"
                seqs[stream] = int(seq)
                event = EVENT_DECODER.decode(msgspec.json.decode(value, type=_Stored).event)
                for state, kind, id in _places(replayed, ROOT + stream):
                    if event.entity is not kind:
                        raise ValueError(f"{type(event).__name__} is not an event of {kind.kind}")
                    state.set(kind, id, apply(state[kind].get(id), event, int(seq)))
            else:
                for state, kind, id in _places(stored, key):
                    state.set(kind, id, msgspec.json.decode(value, type=kind))
        except _UNREADABLE as error:
            yield f"{key}: {error}"
    yield from _differences(replayed.root, stored.root)
    yield from _differences(replayed.pool, stored.pool)
    yield from broken_invariants(stored)


def _places(world: World, key: str) -> Iterable[tuple[State, type[Entity], str]]:
    return [(state, *ref) for state in (world.root, world.pool) if (ref := state.locate(key)) and not ref[0].leased]


def _differences(replayed: State, stored: State) -> Iterator[str]:
    for kind, id in sorted(replayed.revisions.keys() | stored.revisions.keys(), key=lambda ref: stored.key(*ref)):
        expected, found = replayed[kind].get(id), stored[kind].get(id)
        if expected is None or found is None:
            yield f"{stored.key(kind, id)}: " + ("no event made it" if found else "missing, though its events made it")
        elif expected != found:
            fields = [name for name in kind.__struct_fields__ if getattr(expected, name) != getattr(found, name)]
            yield f"{stored.key(kind, id)}: differs from its events in {', '.join(fields)}"


def broken_invariants(world: World) -> Iterator[str]:
    claims = world.pool[Claim]
    for node in world.pool[Node].values():
        if not node.machine.capacity.covers(node.used):
            yield f"node {node.name} is overbooked: it has {node.machine.capacity}, and claims hold {node.used}"
        for id, share in node.claimed.items():
            if id not in claims or (claims[id].node, claims[id].resources) != (node.name, share):
                yield f"node {node.name} holds a share for {id}, which is no such claim"
    for claim in claims.values():
        if claim.cluster not in world.pool[Cluster]:
            yield f"claim {claim.id} has no cluster"
        if claim.node not in world.pool[Node]:
            yield f"claim {claim.id} has no node"
    for cluster in world.pool[Cluster].values():
        if cluster.app not in world.root[App] or world.version(cluster.app, cluster.version) is None:
            yield f"cluster {cluster.id} has no app or no version"
