"""A head's claim: a Ray head, the host on it, and the links of routers and workers."""

import asyncio
import contextlib
import hmac
from typing import Any

from astraray.errors import DeployFailed
from astraray.links import TICK, Link
from astraray.routing.messages import FromRouter
from astraray.values import MAX_PACKED
from astraray_agent import crew
from astraray_agent.hardware import busy_cores
from astraray_agent.hosting import Host, run_host
from astraray_agent.ray_node import RayNode
from astraray_agent.roles import Role, Site, until
from astraray_agent.serving.admission import Admission
from astraray_agent.serving.meter import Usage
from astraray_proto.internal_pb2 import Assignment, ClaimReport

_TASK_GRACE = 10
_FREE_RESTARTS = 3
_MAX_PAUSE = 10
_FLUSH_SECONDS = 30


class Head(Role):
    def __init__(self, assignment: Assignment, site: Site) -> None:
        super().__init__(assignment, site)
        self._admission = Admission(self.manifest)
        self._crew = crew.Crew()
        self._host: Host | None = None
        self._routers: set[Link[Any]] = set()
        self._busy = 0.0

    def report(self) -> ClaimReport:
        report, admission, meter = super().report(), self._admission, self._admission.meter
        report.running, report.queued = admission.running, len(admission.backlog)
        report.weight = meter.capacity * meter.factor
        report.demand = 0 if self.ended else meter.running + report.queued
        report.ClearField("traffic")
        if admission.traffic:  # so each report must be sent
            report.traffic.CopyFrom(admission.traffic.take())
        return report

    def stop(self) -> None:
        self._admission.close()
        super().stop()

    async def finish(self) -> None:
        await until(lambda: self._admission.idle)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                await asyncio.gather(*(link.flush() for link in self._routers))

    async def find_head(self) -> None:
        return None

    async def attend(self) -> None:
        try:
            while True:
                await asyncio.sleep(TICK)
                self._crew.tick()
                if self._host:
                    self._host.tick(self._admission)
                self._review()
                self._admission.tick()
        finally:
            # The routers must hear at once, not when the last process is gone.
            self.hang_up()

    def hang_up(self) -> None:
        self._admission.close()
        for link in (*self._routers, *(member.link for member in self._crew.members.values())):
            if link:
                link.close()

    def _review(self) -> None:
        told, members = self.assignment, self._crew.members
        runs = [number for number, run in self._admission.runs.items() if not run.cancelled]
        self._crew.command(runs, min(self.manifest.timeout, _TASK_GRACE))
        if self._host is None:
            return
        in_ray = self._host.claims - {told.claim}
        self._crew.forget_all_but({*in_ray, *told.workers})
        health = crew.health(members, in_ray, told.workers, told.counts)
        self._admission.set_health("doubtful" if self._host.silent else health)
        shapes = [self.manifest.head, *(self.manifest.shape(told.workers[c]) for c in in_ray if c in told.workers)]
        busy = self._busy + sum(members[claim].pulse.busy for claim in in_ray if claim in members)
        cores = sum(shape.cpus for shape in shapes) or 1
        on_gpus = any(shape.gpus for shape in shapes)
        self._admission.meter.usage = Usage(cores * (told.speed or 1), None) if on_gpus else Usage(cores, busy)

    async def serve(self, node: RayNode) -> None:
        self._crew.ray = node.address
        self._review()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_hosting(node))
            if self.manifest.workers:
                tasks.create_task(self._expel_lost_workers(node))
            if self.manifest.routing.weights == "utilization":
                async for self._busy in busy_cores(node.pids):
                    pass

    async def _expel_lost_workers(self, node: RayNode) -> None:
        """The cluster is out of routing for as long as Ray counts on a worker whose claim the fleet has released."""
        while True:
            await asyncio.sleep(TICK / 2)
            for claim, member in list(self._crew.members.items()):
                lost = self._crew.has_vanished(claim) and claim not in self.assignment.workers
                if lost and member.pulse.joined and not member.expelled:
                    member.expelled = True
                    await node.expel(member.pulse.joined)

    async def _keep_hosting(self, node: RayNode) -> None:
        in_a_row = 0
        while True:
            answered = self._admission.answered
            try:
                cause = await self._host_once(node)
            except DeployFailed:
                await asyncio.sleep(1)  # if Ray's own end caused this, that is the failure to tell
                raise
            in_a_row = in_a_row + 1 if answered == self._admission.answered else 1
            node.journal.note(f"the host is restarted: {cause.splitlines()[-1]}")
            self._report.restarts += 1
            self._report.restart_cause = cause
            self.site.changed()
            if in_a_row > _FREE_RESTARTS:
                pause = min(2 ** (in_a_row - _FREE_RESTARTS - 1), _MAX_PAUSE)
                self.say(f"backing off for {pause} s after {in_a_row} crashes in a row")
                await asyncio.sleep(pause)

    async def _host_once(self, node: RayNode) -> str:
        """Return why the host ended, if a new one in the same place is the remedy."""
        async with run_host(node, self._crew.has_vanished) as host:
            if self._report.phase == ClaimReport.STARTING and not self._has_its_workers():
                self.say("waiting for its workers")
                await until(self._has_its_workers)
            self.say(f"loading {self.manifest.entrypoint}")
            await host.load(self.manifest)
            self._host = host
            try:
                self._review()
                self.ready()
                cause, unprovoked = await host.serve(self._admission, self._review)
            finally:
                self._host = None
        if unprovoked:
            raise DeployFailed(cause)
        return cause

    def _has_its_workers(self) -> bool:
        """An app may size itself by what it finds in the cluster as it loads."""
        told = self.assignment
        joined = {claim for claim, member in self._crew.members.items() if member.pulse.joined and not member.silent}
        staffed = set(told.workers.values()) >= {group for group, count in told.counts.items() if count}
        return staffed and joined >= set(told.workers)

    async def receive_router(self, link: Link[Any]) -> None:
        admission = self._admission

        def hear(message: Any, body: bytes) -> bool:
            if not isinstance(message, FromRouter):
                raise ConnectionError(f"a router sent {type(message).__name__}")
            admission.on_router(link, message, body)
            return link.congested

        self._routers.add(link)
        admission.attach(link)
        try:
            while True:
                await link.deliver(hear, MAX_PACKED)
                await link.flush()  # a router that reads no answers gets to ask nothing more
        finally:
            self._routers.remove(link)
            admission.detach(link)

    async def receive_worker(self, link: Link[Any], enlist: crew.Enlist) -> None:
        if not hmac.compare_digest(enlist.proof, crew.proof(self.assignment.secret, enlist.claim)):
            return
        member = self._crew.members.setdefault(enlist.claim, crew.Member())
        if member.link:
            member.link.abort()
        member.link, member.silent = link, False
        self._review()
        try:
            while isinstance(pulse := (await link.receive())[0], crew.Pulse):
                before, member.pulse = member.pulse, pulse
                if pulse.leaving != before.leaving:
                    self._review()
        finally:
            if member.link is link:
                member.link, member.silent = None, True
                self._review()
