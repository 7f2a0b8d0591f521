"""The agents' streams. A heartbeat costs a dictionary's update; all other work follows from something that changed."""

import asyncio
import contextlib
import itertools
import logging
import random
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

import grpc

from astraray.errors import AstraRayError, InvalidInput, Unavailable
from astraray.links import TICK
from astraray_control.access import caller
from astraray_control.keys import Keys
from astraray_control.ledger import Ledger
from astraray_control.model.apps import App
from astraray_control.model.clusters import Claim, Cluster
from astraray_control.model.fleet import Revocation, Seat
from astraray_control.model.nodes import Node, app_of
from astraray_control.news import Newsroom
from astraray_control.nodes.assignments import assign
from astraray_control.nodes.silences import Silences
from astraray_control.nodes.transitions import check_machine, losses, on_report
from astraray_control.presence import Presence
from astraray_control.store.commits import Step
from astraray_proto import internal_pb2_grpc
from astraray_proto.internal_pb2 import Machine, RelayedReports, RelayedWanted, Report, Wanted

log = logging.getLogger(__name__)
_NODES_AT_ONCE = 1000
_PAUSE_PER_CLAIM = 1e-4
Context = grpc.aio.ServicerContext[Any, Any]


class _Stream:
    """One agent's, or a relay's with many nodes."""

    __slots__ = ("connection", "due", "machines", "problem", "wake")

    def __init__(self) -> None:
        self.connection = secrets.token_hex(6)
        self.machines: dict[str, bytes] = {}
        self.due: dict[str, set[str] | None] = {}
        """Nodes whose wanted sets are to be sent, each with the claims that have changed, or None for all."""
        self.wake = asyncio.Event()
        self.problem: AstraRayError | None = None

    def end(self, problem: AstraRayError) -> None:
        self.problem = problem
        self.wake.set()


class ResourceServer(internal_pb2_grpc.NodesServicer):
    def __init__(self, ledger: Ledger, presence: Presence, news: Newsroom, keys: Keys) -> None:
        self._ledger, self._world, self._nodes = ledger, ledger.world, ledger.world.pool[Node]
        self._presence, self._news, self._keys = presence, news, keys
        self._streams: dict[str, _Stream] = {}
        self._reports: dict[str, bytes] = {}
        self._silences = Silences(ledger.world.origin.heartbeat)
        self._reported: dict[str, None] = {}
        self._overdue: list[Step] = []
        self._work = asyncio.Event()
        self._seats_changed = True
        self._world.pool.observe(Node, self._on_node)
        self._world.pool.observe(Claim, self._on_claim)
        self._world.pool.observe(Seat, self._on_seat)
        self._world.root.observe(App, self._on_app)
        self._world.root.observe(Revocation, self._on_revocation)

    def reports(self, nodes: Iterable[str]) -> dict[str, Report]:
        """The latest of those that are connected here."""
        return {name: Report.FromString(self._reports[name]) for name in nodes if name in self._reports}

    async def Attend(self, reports: AsyncIterator[Report], context: Context) -> AsyncIterator[Wanted]:
        name, gate, turn = caller.get().name, self._ledger.gate, 0
        async with self._stream(reports, lambda stream, report: self._hear(stream, name, report)) as stream:
            while True:
                for _, wanted in await self._next_wanted(stream, lambda _: Wanted(), self._keys.secrets):
                    wanted.revoked.update(gate.revoked_since(turn))
                    turn = gate.turn
                    yield self._stamped(wanted)

    async def Relay(self, reports: AsyncIterator[RelayedReports], context: Context) -> AsyncIterator[RelayedWanted]:
        async with self._stream(reports, self._hear_many) as stream:
            while True:
                message = RelayedWanted()
                if made := await self._next_wanted(stream, message.nodes.get_or_create):
                    self._stamped(message.common)
                    yield message
                    # A message costs more than a node in it, and a node more than a claim, so let them gather.
                    pause = _PAUSE_PER_CLAIM * sum(len(wanted.assignments) for _, wanted in made)
                    full = len(made) == _NODES_AT_ONCE
                    await asyncio.sleep(max(pause, 0 if full else self._world.origin.heartbeat / 10))

    @contextlib.asynccontextmanager
    async def _stream(
        self, reports: AsyncIterator[Any], hear: Callable[[_Stream, Any], None]
    ) -> AsyncIterator[_Stream]:
        stream = _Stream()

        async def listen() -> None:
            try:
                async for report in reports:
                    hear(stream, report)
                raise InvalidInput("the stream of reports has ended")
            except AstraRayError as error:
                stream.end(error)

        listening = asyncio.create_task(listen())
        try:
            yield stream
        finally:
            listening.cancel()
            for name in list(stream.machines):
                self._detach(name)

    def _hear_many(self, stream: _Stream, relayed: RelayedReports) -> None:
        for name, report in relayed.reports.items():
            self._hear(stream, name, report)
        for name in self._silences.hear(stream.machines.keys() & relayed.alive):
            self._note(name)
        for name in stream.machines.keys() & relayed.gone:
            self._detach(name)

    def _hear(self, stream: _Stream, name: str, report: Report) -> None:
        if first := report.HasField("machine"):
            self._attach(stream, name, report.machine)
            report.ClearField("machine")
        if name in stream.machines:
            self._silences.hear([name])
            self._reports[name] = report.SerializeToString()
            load: dict[str, float] = defaultdict(float)
            for claim in report.claims:
                if claim.demand:
                    load[app_of(claim.claim)] += claim.demand
                if claim.HasField("traffic") and not first:  # a first report may sum up a whole outage
                    self._news.traffic[app_of(claim.claim)].add(claim.traffic)
            self._news.loads.pop(name, None)
            if load:
                self._news.loads[name] = load
            self._note(name)

    def _attach(self, stream: _Stream, name: str, machine: Machine) -> None:
        check_machine(name, machine, self._world.pool.pool)
        node = self._nodes.get(name)
        if node and node.machine.boot != machine.boot and not node.lost:
            if name not in self._silences.suspects and name not in self._news.silent():
                where = node.machine.address
                raise InvalidInput(f"another agent, at {where}, is running as {name}; choose another --name")
        elif node:
            stream.due[name] = None
            stream.wake.set()
        if (old := self._streams.get(name)) and old is not stream:
            del old.machines[name]
            if not old.machines:
                old.end(Unavailable(f"{name} has connected again"))
        self._streams[name], stream.machines[name] = stream, machine.SerializeToString()

    def _detach(self, name: str) -> None:
        del self._streams.pop(name).machines[name], self._reports[name]
        self._news.loads.pop(name, None)
        self._review(name)

    def _note(self, name: str) -> None:
        self._reported[name] = None
        self._work.set()

    async def _next_wanted(
        self, stream: _Stream, blank: Callable[[str], Wanted], secrets_key: bytes = b""
    ) -> list[tuple[str, Wanted]]:
        await stream.wake.wait()
        if stream.problem:
            raise stream.problem
        await self._ledger.pool.mirror.synced.wait()
        names = list(itertools.islice(stream.due, _NODES_AT_ONCE))
        if not all(self._world.blueprints(*version) for version in self._versions_on(stream, names)):
            await asyncio.sleep(TICK)  # our copy of the root store lags, and to leave a claim out would stop it
            return []
        made = []
        for name in names:
            changed = stream.due.pop(name)
            node, told = self._nodes.get(name), stream.machines.get(name)
            if node and told and node.machine.boot == Machine.FromString(told).boot:
                assign(wanted := blank(name), self._world, node, self._keys.cluster_secret, changed, secrets_key)
                made.append((name, wanted))
        if not stream.due:
            stream.wake.clear()
        return made

    def _versions_on(self, stream: _Stream, names: list[str]) -> set[tuple[str, int]]:
        ids = (id for name in names if name in self._nodes for id in stream.due[name] or self._nodes[name].claimed)
        return {(claim.app, claim.version) for claim in map(self._world.pool[Claim].get, ids) if claim}

    def _stamped(self, wanted: Wanted) -> Wanted:
        origin = self._world.origin
        wanted.epoch, wanted.revision = origin.epoch, self._ledger.pool.mirror.revision
        wanted.heartbeat = origin.heartbeat
        wanted.servers.extend(self._presence.directory(self._world.pool.pool))
        return wanted

    # What changes in the store

    def _tell(self, name: str, claim: str = "") -> None:
        if stream := self._streams.get(name):
            if not claim:
                stream.due[name] = None
            elif (changed := stream.due.setdefault(name, set())) is not None:
                changed.add(claim)
            stream.wake.set()

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if old and new and old.connection == new.connection and old.lost_at == new.lost_at:
            return
        name = (new or old).name  # type: ignore[union-attr]
        self._tell(name)
        self._review(name)
        if name in self._streams and (new is None or new.lost or self._reports[name]):
            self._note(name)

    def _on_claim(self, old: Claim | None, new: Claim | None) -> None:
        if old and new and old.stopping == new.stopping:
            return
        claim = new or old
        assert claim
        self._tell(claim.node, claim.id)
        if not (old and new) and (cluster := self._world.pool[Cluster].get(claim.cluster)):
            self._tell(cluster.node, cluster.head)
        if old is None and self._reports.get(claim.node):  # the node may have reported it before we heard of it
            self._note(claim.node)

    def _on_app(self, old: App | None, new: App | None) -> None:
        if old and new and old.sizing.workers != new.sizing.workers:
            for cluster in self._world.pool.of(Cluster, new.name).values():
                self._tell(cluster.node)

    def _on_revocation(self, old: Revocation | None, new: Revocation | None) -> None:
        for stream in set(self._streams.values()) if new else ():
            name = next(iter(stream.machines))
            stream.due.setdefault(name, set())
            stream.wake.set()

    def _on_seat(self, old: Seat | None, new: Seat | None) -> None:
        self._seats_changed = True

    def _review(self, name: str) -> None:
        """We answer for the nodes that are connected here, last were, or last were at a server that is dead."""
        if name not in self._streams:
            node, me = self._nodes.get(name), self._presence.me.name
            ours = node and not node.lost_at and (node.server == me or node.server not in self._world.pool[Seat])
            (self._silences.expect if ours else self._silences.forget)(name)

    # Duties

    async def record(self) -> None:
        """Turn reports and silences into events, many nodes to a transaction."""
        me = self._presence.me.name
        while True:
            await self._ledger.pool.mirror.next(self._work)
            names = list(itertools.islice(self._reported, _NODES_AT_ONCE))
            by_node = dict(self._steps_for(names))
            steps = [step for step in self._overdue if step[0].id in self._silences.suspects]
            self._overdue = []
            try:
                lost = await self._ledger.pool.commit(
                    itertools.chain(steps, *by_node.values()), f"resource-server@{me}"
                )
            except AstraRayError as error:
                log.warning("cannot record what the nodes report: %s", error)
                self._silences.tick(blind=True)
                lost = [[]]
                await asyncio.sleep(0.5)
            if lost:
                self._reported |= dict.fromkeys(by_node)
            if self._reported:
                self._work.set()
                await asyncio.sleep(0)

    def _steps_for(self, names: list[str]) -> Iterator[tuple[str, list[Step]]]:
        me = self._presence.me.name
        for name in names:
            del self._reported[name]
            if (stream := self._streams.get(name)) and name not in self._silences.suspects:
                machine, report = Machine.FromString(stream.machines[name]), Report.FromString(self._reports[name])
                if steps := on_report(self._world, name, machine, me, stream.connection, report):
                    yield name, steps

    async def watch(self) -> None:
        ailing = 0
        for tick in itertools.count():
            if self._seats_changed:
                self._take_stock()
            healthy = self._presence.in_pool.healthy
            self._silences.tick(blind=not healthy)
            self._news.set_silent(frozenset(self._silences.suspects))
            ailing = 0 if healthy or self._news.all_mates_are_ailing() else ailing + 1
            if ailing > random.uniform(2, 5) / TICK:
                ailing = 0
                for stream in set(self._streams.values()):
                    stream.end(Unavailable("this server has lost etcd, so it cannot speak for the node"))
            if tick % round(1 / TICK) == 0:
                self._declare_losses()
            await asyncio.sleep(TICK)

    def _take_stock(self) -> None:
        self._seats_changed = False
        for name in self._nodes.keys() - self._streams.keys():
            self._review(name)
        for stream in set(self._streams.values()):  # any one of a stream's wanted sets brings the list of servers
            self._tell(next(iter(stream.machines)))

    def _declare_losses(self) -> None:
        def alive(names: Iterable[str]) -> Iterator[Node]:
            return (node for node in map(self._nodes.get, names) if node and not node.lost_at)

        # A node that has moved to another server is that one's to judge.
        me, seats = self._presence.me.name, self._world.pool[Seat]
        overdue = [node for node in alive(self._silences.overdue()) if node.server == me or node.server not in seats]
        if overdue:
            silent = sum(not node.draining for node in alive(self._news.silent()))
            size = len(self._nodes) - len(self._world.vacancies.lost)
            self._overdue = losses(overdue, silent, size, time.time(), self._silences.grace)
            self._work.set()
