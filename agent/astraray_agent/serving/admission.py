"""One cluster's slots and queue.

Messages and ticks go in, and messages come out through whatever stands for the routers and the host. It opens no
socket and starts no task, so simulated clusters run this same code.
"""

import asyncio
import itertools
import math
import time
from collections import defaultdict
from typing import Any, Literal

from msgspec.structs import replace

from astraray.errors import AppError, AstraRayError, ClusterLost, HostCrashed, Timeout
from astraray.manifest import Manifest
from astraray.routing.messages import Answer, Call, Doubt, Failed, FromRouter, Refused, Status, Withdraw
from astraray.traffic import Tally
from astraray_agent import host_messages
from astraray_agent.serving import batches
from astraray_agent.serving.backlog import Backlog, Job, Peer, Run
from astraray_agent.serving.meter import Meter

Health = Literal["well", "short", "doubtful"]
"""A short cluster lacks a worker, or is about to. In a doubtful one, running requests may never end."""
MAX_QUEUED_BYTES = 512 * 2**20
STUCK_AFTER = 7
"""Seconds past its timeout at which a run that ignores cancellation costs the host its life."""
_WAITING_TOLD = 16
_FLEET_FAULTS = (ClusterLost.code, HostCrashed.code)


class Admission:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._size = manifest.batch.size if manifest.batch else 1
        self._slots = manifest.slots
        self._loop = asyncio.get_running_loop()
        self._jobs: dict[Peer, dict[int, Job]] = {}
        self._host: Peer | None = None
        self._numbers = itertools.count()
        self._ticks = itertools.count()
        self._health: Health = "well"
        self._closing = False
        self._told: Status | None = None
        self._filling: asyncio.TimerHandle | None = None
        self._alone = False
        self.backlog = Backlog()
        self.runs: dict[int, Run] = {}
        self.meter = Meter(manifest.routing.weights, manifest.slots)
        self.stale = ""
        """Why the host must be replaced, as soon as it is `idle`."""
        self.answered = 0
        self.traffic = Tally()

    @property
    def is_open(self) -> bool:
        return self._host is not None and not self._closing and not self.stale

    @property
    def idle(self) -> bool:
        return all(run.cancelled for run in self.runs.values())

    @property
    def running(self) -> int:
        return sum(len(run.jobs) for run in self.runs.values())

    @property
    def load(self) -> int:
        """A batch takes all its slots however small it is, and a run that is alone takes everybody's."""
        return (self._slots if self._alone else len(self.runs) * self._size) + len(self.backlog)

    # From the routers

    def attach(self, router: Peer) -> None:
        self._jobs[router] = {}
        router.send(self._status())

    def detach(self, router: Peer) -> None:
        for job in list(self._jobs[router].values()):
            self._abandon(job)
        del self._jobs[router]
        self._start()

    def on_router(self, router: Peer, message: FromRouter, body: bytes) -> None:
        if isinstance(message, Call):
            limit = 1 if message.alone or message.unbatched else self._size
            self._admit(Job(router, message, body, self._loop.time(), limit))
        elif job := self._jobs[router].get(message.call):
            if not isinstance(message, Withdraw):
                self._abandon(job)
            elif job.run is None and not job.halved:
                self._refuse(job, "withdrawn")
        self._start()

    def _admit(self, job: Job) -> None:
        call = job.call
        free = self.load < (1 if call.alone else self._slots)
        if not self.is_open or not (free or call.wait):
            job.router.send(Refused(call.call, "busy" if self.is_open else "closed", self.load))
            return
        self._jobs[job.router][call.call] = job
        if free and not (self._manifest.batch or self.backlog):
            self._begin([job])
            return
        self.backlog.add(job)
        # A live call pushes out the youngest of a backfill, but never another live call.
        while job.open and not free and self._overflows():
            last = self.backlog[-1]
            self._refuse(last if last.call.batch else job, "full")

    def _overflows(self) -> bool:
        too_many = self.load - self._slots > self._manifest.max_queue
        return too_many or self.backlog.bytes > MAX_QUEUED_BYTES

    def _refuse(self, job: Job, reason: Literal["full", "closed", "withdrawn"]) -> None:
        self.backlog.remove(job)
        self._answer(job, Refused(job.call.call, reason, self.load))

    def _abandon(self, job: Job) -> None:
        self._close(job)
        if job.run is None:
            self.backlog.remove(job)
        elif not any(other.open for other in job.run.jobs):
            self._cancel(job.run)

    def _cancel(self, run: Run) -> None:
        run.cancelled = True
        if self._host:
            self._host.send(host_messages.Cancel(run.number))

    def _close(self, job: Job) -> None:
        job.open, job.body = False, job.body if job.run is None else b""
        del self._jobs[job.router][job.call.call]

    def _answer(self, job: Job, message: Answer | Failed | Refused, body: bytes = b"") -> None:
        if job.open:
            self._close(job)
            job.router.send(message, body)
            if isinstance(message, Answer):
                self.traffic.note(self._loop.time() - job.arrived)
            elif isinstance(message, Failed):
                self.traffic.failed += 1

    # To and from the host

    def _start(self) -> None:
        manifest = self._manifest
        while self.backlog and len(self.runs) < manifest.concurrency and not self._alone and self.is_open:
            jobs, complete = self.backlog.next_batch()
            if jobs[0].call.alone and self.runs:
                return
            if manifest.batch and not complete and jobs[0].limit == self._size:
                due = min(job.arrived for job in jobs) + manifest.batch.wait_ms / 1000
                if due > self._loop.time() + 0.001:
                    if self._filling:
                        self._filling.cancel()
                    self._filling = self._loop.call_at(due, self._start)
                    return
            for job in jobs:
                self.backlog.remove(job)
            self._begin(jobs)

    def _begin(self, jobs: list[Job]) -> None:
        assert self._host
        now, first = self._loop.time(), jobs[0].call
        run = Run(next(self._numbers), jobs, now)
        self.runs[run.number], self._alone = run, first.alone
        expires = -math.inf
        for job in jobs:
            job.run, expires = run, max(expires, job.expires)
        seconds = min(self._manifest.timeout, expires - now)
        body = batches.join([job.body for job in jobs]) if self._manifest.batch else jobs[0].body
        about = first.request_id, first.attempt, time.time() + seconds, first.traceparent, first.tracestate
        self._host.send(host_messages.Run(run.number, *about), body)
        if self._health == "doubtful":
            self._doubt(run)

    def on_host(self, message: host_messages.Done | host_messages.Raised, body: bytes) -> None:
        run = self.runs.pop(message.call)
        self._alone = False
        if isinstance(message, host_messages.Raised):
            if message.stale:
                self.retire_host(f"an actor of the app died: {message.error['message']}")
            self._on_error(run, message.error)
        else:
            try:
                bodies = batches.split(body, len(run.jobs)) if self._manifest.batch else [body]
            except AppError as error:
                self._on_error(run, error.to_dict())
            else:
                took = self._loop.time() - run.started
                for at, job in enumerate(run.jobs):
                    self._answer(job, Answer(job.call.call, message.content_type, took), bodies[at])
                self.answered += 1
                if not run.cancelled:
                    self.meter.note(took, ok=True)
        self._start()

    def _on_error(self, run: Run, error: dict[str, Any]) -> None:
        if len(run.jobs) == 1 or not self._manifest.retries or error["code"] in _FLEET_FAULTS:
            self._fail(run, error)
            return
        # Halves are run apart until the bad item is alone.
        for job in run.jobs:
            if job.open and not self.is_open:
                self._answer(job, Refused(job.call.call, "closed"))
            elif job.open:
                job.run, job.limit, job.halved = None, len(run.jobs) // 2, True
                self.backlog.add(job)

    def _fail(self, run: Run, error: dict[str, Any], shared: bool = False) -> None:
        if not run.cancelled:
            was_failing = self.meter.failing
            self.meter.note(0, ok=False)
            if self.meter.failing and not was_failing:  # within a tick it could fail hundreds more
                self._announce()
        for job in run.jobs:
            self._answer(job, Failed(job.call.call, error, shared, self._loop.time() - run.started))

    # From the head

    def open(self, host: Peer) -> None:
        self._host, self.stale = host, ""
        self._announce()

    def close(self) -> None:
        """Take nothing more, for good. What runs may finish."""
        self._closing = True
        self._turn_away("closed")

    def retire_host(self, why: str) -> None:
        self.stale = self.stale or why
        self._turn_away("closed")

    def lose_host(self, error: AstraRayError) -> None:
        self._host, self._alone = None, False
        self._turn_away("closed")
        while self.runs:
            self._fail(self.runs.popitem()[1], error.to_dict())

    def set_health(self, health: Health) -> None:
        if health != self._health:
            self._health = health
            self._announce() if health == "well" else self._turn_away("withdrawn")
            if health == "doubtful":
                for run in self.runs.values():
                    self._doubt(run)

    def _doubt(self, run: Run) -> None:
        for job in run.jobs:
            if job.open:
                job.router.send(Doubt(job.call.call))

    def _turn_away(self, reason: Literal["closed", "withdrawn"]) -> None:
        self._announce()  # first, or the routers would send it all back here
        for job in list(self.backlog):
            self._refuse(job, reason)

    def tick(self) -> None:
        now, timeout = self._loop.time(), self._manifest.timeout
        for run in list(self.runs.values()):
            if now > run.started + timeout + STUCK_AFTER:
                self.retire_host(
                    f"a request ignored its cancellation, {STUCK_AFTER} s past the timeout of {timeout:g} s"
                )
            elif now > run.started + timeout and not run.cancelled:
                error = Timeout(f"it ran for longer than the app's `timeout` of {timeout:g} s")
                self._fail(run, error.to_dict(), shared=len(run.jobs) > 1)
                self._cancel(run)
        # A router cancels at the deadline, unless it has vanished.
        for job in [job for jobs in self._jobs.values() for job in jobs.values() if now > job.expires + 1]:
            self._abandon(job)
        self._start()
        if self._host:
            self.meter.tick(self.running, max(self.load - self._slots, 0))
        if next(self._ticks) % 2 or self.backlog or self._status() != self._told:
            self._announce()

    def _status(self) -> Status:
        meter = self.meter
        yielding = [job.call.batch for jobs in self._jobs.values() for job in jobs.values()]
        return Status(
            "closed" if not self.is_open else "serving" if self._health == "well" else "impaired",
            self._slots,
            self.load,
            _rounded(meter.service),
            _rounded(meter.capacity),
            round(meter.factor, 2),
            meter.failing,
            yielding.count(False) if any(yielding) else None,
        )

    def _announce(self) -> None:
        status = self._told = self._status()
        waiting: dict[Peer, list[int]] = defaultdict(list)
        if self.load > self._slots:
            for job in itertools.islice(self.backlog, _WAITING_TOLD):
                waiting[job.router].append(job.call.call)
        for router in self._jobs:
            router.send(replace(status, waiting=tuple(waiting[router])) if router in waiting else status)


def _rounded(figure: float) -> float:
    """Two digits, so that a steady cluster's status stays the same and costs the routers nothing."""
    return float(f"{figure:.2g}")
