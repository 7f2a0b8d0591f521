"""The agents' streams, and the watch for nodes that have fallen silent."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import grpc

from astraray.errors import AstraRayError, InvalidInput
from astraray.links import TICK
from astraray.manifest import Resources
from astraray_control.access import caller
from astraray_control.keys import Keys
from astraray_control.ledger import Ledger
from astraray_control.model.apps import App
from astraray_control.model.fleet import Server
from astraray_control.model.nodes import Machine, Node, node_topic
from astraray_control.news import Newsroom
from astraray_control.nodes.assignments import assignments
from astraray_control.nodes.transitions import GRACE, SUSPECT_AFTER, losses, on_report
from astraray_control.presence import Presence
from astraray_control.store.commits import Step
from astraray_proto import internal_pb2_grpc
from astraray_proto.internal_pb2 import Report, Wanted

log = logging.getLogger(__name__)


@dataclass
class _Stream:
    connection: str
    machine: Machine


class ResourceServer(internal_pb2_grpc.NodesServicer):
    def __init__(self, ledger: Ledger, presence: Presence, news: Newsroom, keys: Keys) -> None:
        self._ledger = ledger
        self._presence = presence
        self._news = news
        self._keys = keys
        self._streams: dict[str, _Stream] = {}
        # Counted in ticks, so that a server that was itself paused blames no node.
        self._silence: dict[str, float] = {}
        self._reported: set[str] = set()
        self._overdue: list[Step] = []
        self._work = asyncio.Event()

    async def Attend(
        self, reports: AsyncIterator[Report], context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> AsyncIterator[Wanted]:
        name = caller.get().name
        first = await anext(reports, None)
        if first is None:
            return
        told = first.machine
        stream = _Stream(
            secrets.token_hex(8),
            Machine(told.boot, told.address, told.platform, Resources(told.cpus, told.memory, told.gpus)),
        )
        self._admit(name, stream.machine, told.pool)
        self._streams[name] = stream
        self._hear(name, stream, first)
        listening = asyncio.create_task(self._listen(name, stream, reports))
        try:
            async for wanted in self._wanted(name, stream):
                yield wanted
        finally:
            listening.cancel()
            if self._streams.get(name) is stream:
                del self._streams[name], self._news.reports[name]
                self._news.silent_here.add(name)

    def _admit(self, name: str, machine: Machine, pool: str) -> None:
        world = self._ledger.world
        if pool != world.pool.pool:
            raise InvalidInput(f"there is no pool {pool[:60]!r}")
        node = world.pool[Node].get(name)
        if node and node.machine.boot != machine.boot and not node.lost and name not in self._news.silent():
            raise InvalidInput(f"another agent, at {node.machine.address}, is running as {name}; choose another --name")

    async def _listen(self, name: str, stream: _Stream, reports: AsyncIterator[Report]) -> None:
        async for report in reports:
            self._hear(name, stream, report)

    def _hear(self, name: str, stream: _Stream, report: Report) -> None:
        if self._streams.get(name) is stream:
            self._silence[name] = 0
            self._news.silent_here.discard(name)
            self._news.reports[name] = report
            self._reported.add(name)
            self._work.set()

    async def _wanted(self, name: str, stream: _Stream) -> AsyncIterator[Wanted]:
        mirror, world = self._ledger.mirror, self._ledger.world
        sent = None
        with mirror.watching(node_topic(name), Server.kind, App.kind) as changed:
            while self._streams.get(name) is stream:
                await mirror.next(changed)
                node = world.pool[Node].get(name)
                if node is None or node.machine.boot != stream.machine.boot:
                    continue
                now = assignments(world, node, self._keys.cluster_secret), self._presence.directory()
                if now != sent:
                    sent = now
                    yield Wanted(epoch=world.epoch, revision=mirror.revision, assignments=now[0], servers=now[1])

    async def record(self) -> None:
        """Turn reports and silences into events, many nodes to a transaction."""
        me = self._presence.me.name
        while True:
            await self._ledger.mirror.next(self._work)
            reported, self._reported = self._reported & self._streams.keys(), set()
            steps, self._overdue = self._overdue, []
            for name in reported:
                stream, report = self._streams[name], self._news.reports[name]
                steps += on_report(self._ledger.world, name, stream.machine, me, stream.connection, report)
            try:
                if await self._ledger.pool.commit(steps, f"resource-server@{me}"):
                    self._reported |= reported
                    self._work.set()
            except AstraRayError as error:
                log.warning("cannot record what the nodes report: %s", error)
                self._silence.clear()
                await asyncio.sleep(0.5)

    async def watch(self) -> None:
        while True:
            for _ in range(round(1 / TICK)):
                overdue = self._count_silence()
                await asyncio.sleep(TICK)
            nodes = [node for node in self._ledger.world.pool[Node].values() if not node.lost]
            silent = self._news.silent()
            overdue = [node for node in overdue if self._silence.get(node.name, 0) >= GRACE]
            self._overdue = losses(
                overdue, sum(node.name in silent and not node.draining for node in nodes), len(nodes)
            )
            if self._overdue:
                self._work.set()

    def _count_silence(self) -> list[Node]:
        """Count a tick against the nodes that last connected here or to a dead server, and return the overdue."""
        world, me = self._ledger.world, self._presence.me.name
        ours = [
            node
            for node in world.pool[Node].values()
            if not node.lost and (node.server == me or node.server not in world.root[Server])
        ]
        # While etcd is away, a node may have moved to another server that could not record it.
        ceiling = 2 * GRACE if self._presence.healthy and self._ledger.mirror.synced.is_set() else SUSPECT_AFTER
        self._silence = {node.name: min(self._silence.get(node.name, 0) + TICK, ceiling) for node in ours}
        self._news.silent_here = {
            name for name, silence in self._silence.items() if silence >= SUSPECT_AFTER or name not in self._streams
        }
        return [node for node in ours if self._silence[node.name] >= GRACE]
