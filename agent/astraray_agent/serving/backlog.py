"""The calls that a cluster has taken but not begun: live ones first, and then the oldest."""

import bisect
from collections.abc import Iterator
from typing import Protocol

from msgspec import Struct

from astraray.links import Message
from astraray.routing.messages import Call
from astraray.values import MAX_PACKED


class Peer(Protocol):
    """A router or a host."""

    def send(self, message: Message, body: bytes = b"") -> None: ...


class Job(Struct, eq=False):
    router: Peer
    call: Call
    body: bytes
    arrived: float
    limit: int
    """The largest batch that it may be in. Halved each time that its batch fails."""
    halved: bool = False
    run: "Run | None" = None
    open: bool = True
    """Its router still waits for an answer."""

    @property
    def rank(self) -> tuple[bool, float]:
        return self.call.batch, self.arrived - self.call.age

    @property
    def expires(self) -> float:
        return self.arrived + self.call.remaining


class Run(Struct, eq=False):
    """One call of the entry point. It holds its place until the host answers, even if nobody waits for it."""

    number: int
    jobs: list[Job]
    started: float
    cancelled: bool = False


class Backlog:
    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self.bytes = 0

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs)

    def __getitem__(self, at: int) -> Job:
        return self._jobs[at]

    def add(self, job: Job) -> None:
        bisect.insort(self._jobs, job, key=lambda job: job.rank)
        self.bytes += len(job.body)

    def remove(self, job: Job) -> None:
        self._jobs.remove(job)
        self.bytes -= len(job.body)

    def next_batch(self) -> tuple[list[Job], bool]:
        """Return the jobs that would run next, and whether waiting could not add to them."""
        first = self._jobs[0]
        batch, size = [first], len(first.body)
        for job in self._jobs[1 : first.limit]:
            size += len(job.body)
            if job.limit != first.limit or size > MAX_PACKED:
                return batch, True
            batch.append(job)
        return batch, len(batch) == first.limit
