"""Checking that each stream's snapshot and events add up to its state key, and that the state makes sense."""

import asyncio
import itertools
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from astraray.errors import AstraRayError
from astraray_control.history import Stored
from astraray_control.model.apps import App
from astraray_control.model.clusters import Claim, Cluster
from astraray_control.model.fleet import DEFAULT_POOL
from astraray_control.model.nodes import Node, free_of, spare_gpus
from astraray_control.model.stores import EVENT_DECODER, World
from astraray_control.store.etcd import Etcd
from astraray_control.store.state import EVENTS, FORMAT_KEY, ROOT, SNAPSHOT, Conflict, Entity, State, apply, numbered
from astraray_proto.api_pb2 import Verification

_UNREADABLE = (msgspec.DecodeError, AstraRayError, Conflict, ValueError, IndexError)
MAX_PROBLEMS = 100


class _Snapshot(msgspec.Struct):
    state: msgspec.Raw


class Audit:
    """Takes one etcd's keys in order. It holds the state and one stream, never the whole history."""

    def __init__(self, pool: str, *, root: bool) -> None:
        self.world = World(pool)
        self._states = [self.world.root, self.world.pool]
        self._counted = self._states if root else [self.world.pool]
        self._replayed: dict[str, Entity] = {}
        self._stream: tuple[str, list[tuple[str, bytes]]] = ("", [])
        self.problems: list[str] = []
        self.events = self.keys = 0

    def take(self, records: Iterable[tuple[str, bytes]]) -> None:
        for key, value in records:
            stream = key.rpartition("/")[0] if key.startswith(EVENTS) else ""
            if stream != self._stream[0]:
                self._replay(*self._stream)
                self._stream = stream, []
            if stream:
                self._stream[1].append((key, value))
            elif place := self._place(key):
                state, kind, id = place
                self.keys += state in self._counted
                try:
                    state.set(kind, id, msgspec.json.decode(value, type=kind))
                except _UNREADABLE as error:
                    self.problems.append(f"{key}: {error}")

    def finish(self) -> list[str]:
        self._replay(*self._stream)
        for state in self._states:
            for kind, id in state.refs():
                key, found = state.key(kind, id), state[kind][id].as_recorded()
                if (expected := self._replayed.pop(key, None)) is None:
                    self.problems.append(f"{key}: no event made it")
                elif expected != found:
                    fields = [
                        name for name in kind.__struct_fields__ if getattr(expected, name) != getattr(found, name)
                    ]
                    self.problems.append(f"{key}: differs from its events in {', '.join(fields)}")
        self.problems += [f"{key}: missing, though its events made it" for key in self._replayed]
        return [*self.problems, *broken_invariants(self.world)]

    def _place(self, key: str) -> tuple[State, type[Entity], str] | None:
        return next(((state, *ref) for state in self._states if (ref := state.locate(key)) and not ref[0].leased), None)

    def _replay(self, stream: str, records: list[tuple[str, bytes]]) -> None:
        if not (place := self._place(ROOT + stream.removeprefix(EVENTS)) if stream else None):
            return
        state, kind, id = place
        entity, last = None, 0
        for key, value in sorted(records, key=lambda record: not record[0].endswith(SNAPSHOT)):
            try:
                if key.endswith(SNAPSHOT):
                    entity = msgspec.json.decode(msgspec.json.decode(value, type=_Snapshot).state, type=kind)
                    last = entity.seq
                    continue
                self.events += state in self._counted
                seq = int(key.rpartition("/")[2])
                event = EVENT_DECODER.decode(msgspec.json.decode(value, type=Stored).event)
                if event.entity is not kind:
                    raise ValueError(f"{type(event).__name__} is not an event of {kind.kind}")
                if seq > last + 1:
                    self.problems.append(f"{key}: event {last + 1} of its stream is missing")
                if seq > last:
                    last, entity = seq, numbered(apply(entity, event), seq)
            except _UNREADABLE as error:
                self.problems.append(f"{key}: {error}")
        if entity:
            self._replayed[state.key(kind, id)] = entity


def audit(records: Mapping[str, bytes], pool: str = DEFAULT_POOL) -> list[str]:
    checked = Audit(pool, root=True)
    checked.take(sorted(records.items()))
    return checked.finish()


async def verify(etcd: Etcd, pool: str = DEFAULT_POOL, *, root: bool = True) -> Verification:
    """Check what an etcd holds of one pool and of the root store. Without `root`, the latter is not counted."""
    format, revision = await etcd.get(FORMAT_KEY)
    checked, page = Audit(pool, root=root), []
    async for record in etcd.scan(ROOT, revision):
        page.append((record.key.decode(errors="replace"), record.value))
        if len(page) == 1000:  # a long replay must not keep the server from its heartbeats and its lease
            await asyncio.to_thread(checked.take, page)
            page = []
    checked.take(page)
    problems = itertools.chain([] if format else [f"{FORMAT_KEY}: missing"], await asyncio.to_thread(checked.finish))
    return Verification(events=checked.events, keys=checked.keys, problems=itertools.islice(problems, MAX_PROBLEMS))


def broken_invariants(world: World) -> Iterator[str]:
    claims = world.pool[Claim]
    for node in world.pool[Node].values():
        if not node.machine.capacity.covers(node.used) or min(spare_gpus(node.machine, node.claimed), default=0) < 0:
            yield f"node {node.name} is overbooked: it has {node.machine.capacity}, and claims hold {node.used}"
        elif node.free != free_of(node.machine, node.claimed):
            yield f"node {node.name} has {free_of(node.machine, node.claimed)} free, not {node.free}"
        for id, share in node.claimed.items():
            if id not in claims or (claims[id].node, claims[id].resources) != (node.name, share.resources):
                yield f"node {node.name} holds a share for {id}, which is no such claim"
    for claim in claims.values():
        if claim.cluster not in world.pool[Cluster]:
            yield f"claim {claim.id} has no cluster"
        if claim.node not in world.pool[Node]:
            yield f"claim {claim.id} has no node"
    for cluster in world.pool[Cluster].values() if any(world.root.refs()) else ():  # the root may be on another etcd
        if cluster.app not in world.root[App] or world.version(cluster.app, cluster.version) is None:
            yield f"cluster {cluster.id} has no app or no version"
