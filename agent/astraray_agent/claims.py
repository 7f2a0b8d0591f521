"""All the claims on this node: made to match the wanted set, and reachable through the agent's one port."""

import asyncio
import contextlib
import logging
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from astraray.artifacts.messages import Meet, Trade
from astraray.artifacts.peer import Peer
from astraray.errors import Unauthenticated
from astraray.links import Link
from astraray.manifest import HEAD
from astraray.routing.messages import FromRouter, Open
from astraray.routing.tickets import Tickets
from astraray_agent import building
from astraray_agent.crew import Enlist, Pulse
from astraray_agent.head import Head
from astraray_agent.roles import Role, Site
from astraray_agent.worker import Worker
from astraray_proto.internal_pb2 import Assignment, Report

log = logging.getLogger(__name__)
VISITORS: "msgspec.msgpack.Decoder[Any]" = msgspec.msgpack.Decoder(
    Open | FromRouter | Enlist | Pulse | building.Visit | Trade
)
_KEPT_FOLDERS = 10
_GREETING_SECONDS = 10


class Claims:
    def __init__(self, site: Site, peer: Peer, tickets: Tickets, tasks: asyncio.TaskGroup) -> None:
        self._site = site
        self._peer = peer
        self._tickets = tickets
        self._tasks = tasks
        self._wanted: dict[str, Role] = {}
        self._running: dict[Role, asyncio.Task[None]] = {}
        self.draining = False
        self.reported = Report()
        """The latest. Making one takes the heads' traffic, so only the heartbeat may."""

    @property
    def idle(self) -> bool:
        return not self._running

    @property
    def released(self) -> bool:
        return not self._wanted

    def report(self) -> Report:
        claims = [role.report() for role in self._wanted.values()]
        self.reported = Report(draining=self.draining, claims=claims, gpu_utilization=self._site.gpus.utilization())
        return self.reported

    def want(self, assignments: Iterable[Assignment]) -> None:
        wanted = {assignment.claim: assignment for assignment in assignments}
        for claim in self._wanted.keys() - wanted.keys():
            self._kill(self._wanted.pop(claim))
        for claim, assignment in wanted.items():
            if claim not in self._wanted:
                role = self._wanted[claim] = (Head if assignment.group == HEAD else Worker)(assignment, self._site)
                self._running[role] = self._tasks.create_task(self._run(role))
                self._running[role].add_done_callback(lambda _, role=role: self._clear_up(role))  # type: ignore[misc]
            self._wanted[claim].assignment = assignment
            if assignment.stop or self.draining:
                self._wanted[claim].stop()

    def drain(self) -> None:
        self.draining = True
        for role in self._running:
            role.stop()
        self._site.changed()

    def kill_all(self) -> None:
        for role in self._running:
            self._kill(role)

    async def _run(self, role: Role) -> None:
        told = role.assignment
        with self._site.supplies.keeping([told.code, told.runtime, *told.models.values()]):
            await role.run()

    def _kill(self, role: Role) -> None:
        if (task := self._running.get(role)) and not task.cancelling():
            task.cancel()

    def _clear_up(self, role: Role) -> None:
        del self._running[role]
        live = {other.folder for other in self._running}
        ended = [folder for folder in role.folder.parent.glob("*") if folder not in live]
        asyncio.get_running_loop().run_in_executor(None, prune, ended)

    async def receive(self, link: Link[Any]) -> None:
        """Serve whoever has connected: a router with a ticket, a worker who knows its cluster's secret, or a peer."""
        async with asyncio.timeout(_GREETING_SECONDS):
            greeting, _ = await link.receive()
        if isinstance(greeting, Meet):
            await self._peer.receive(link, greeting)
            return
        if isinstance(greeting, building.Build):
            await building.receive(link, greeting, self._site, self._tickets)
            return
        head = self._wanted.get(f"{greeting.cluster}.{HEAD}") if isinstance(greeting, Open | Enlist) else None
        if not isinstance(head, Head) or head.ended:
            return
        if isinstance(greeting, Enlist):
            await head.receive_worker(link, greeting)
            return
        try:
            with self._tickets.admitting(greeting.ticket, head.assignment.app, link.abort):
                await head.receive_router(link)
        except Unauthenticated as error:
            log.warning("refused a router: %s", error)


def prune(ended: list[Path]) -> None:
    """Of the claims that have ended, keep only the logs of the last few."""
    with contextlib.suppress(FileNotFoundError):  # another pruning is at work
        for age, folder in enumerate(sorted(ended, key=lambda folder: -folder.stat().st_mtime)):
            for part in [folder] if age >= _KEPT_FOLDERS else [folder / "code", folder / "home"]:
                shutil.rmtree(part, ignore_errors=True)
