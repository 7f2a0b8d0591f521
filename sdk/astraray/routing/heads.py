"""A router's link to one cluster's head, and what it knows of that cluster."""

import asyncio
import contextlib
import functools
import logging
import math
from collections.abc import Awaitable, Callable
from typing import Protocol

from msgspec import Struct, field

from astraray.links import SILENT_TICKS, Link
from astraray.replies import Reply
from astraray.routing.messages import FromAgent, Open, Status
from astraray.tracing.headers import TraceContext
from astraray.tracing.spans import Trace
from astraray.values import MAX_PACKED
from astraray_proto.api_pb2 import Route

log = logging.getLogger(__name__)
Dial = Callable[[Route], Awaitable[Link[FromAgent]]]
_CLOSED = Status()
_BROKEN_TICKS = 60


class Request(Struct, eq=False):
    id: str
    body: bytes
    batch: bool
    born: float
    expires: float
    result: "asyncio.Future[Reply]"
    """Its value is still packed."""
    context: TraceContext | None = None
    """The caller's, which the app gets as it is unless we have a `trace` of our own."""
    trace: Trace | None = None
    on_result: Callable[[], None] | None = None
    """Quicker than a callback of the future, which waits for the event loop's next pass."""
    cluster: str = ""
    """The last that ran it, and for how long."""
    running: float = 0
    timer: asyncio.TimerHandle | None = None
    spent: int = 0
    """Attempts that failed or are in doubt."""
    alone: bool = False
    unbatched: bool = False
    open: dict["Head", int] = field(default_factory=dict)
    """Its calls that have no answer yet."""
    failed_on: list["Head"] = field(default_factory=list)
    # These three describe the search for its next attempt's cluster.
    tried: list["Head"] = field(default_factory=list)
    full: list["Head"] = field(default_factory=list)
    invited: "Head | None" = None

    def notify(self) -> None:
        """Call `on_result`. A fault in it must not break the link, which carries other requests too."""
        try:
            if self.on_result:
                self.on_result()
        except Exception:
            log.exception("the result of request %s could not be passed on", self.id)


class Attempt(Struct):
    request: Request
    doubted: bool = False


class Listener(Protocol):
    ticket: str

    def on_message(self, head: "Head", message: FromAgent, body: bytes) -> None: ...
    def on_break(self, head: "Head", why: str) -> None: ...


class Head:
    def __init__(self, route: Route) -> None:
        self.route = route
        self.cluster = route.cluster
        self.link: Link[FromAgent] | None = None
        self.status = _CLOSED
        self.attempts: dict[int, Attempt] = {}
        self.others = 0
        """Other routers' requests there, when we last heard."""
        self._others_live = 0
        self.probed = -math.inf
        """When it last got a request although it was failing."""
        self.retired = False
        self.problem = ""

    @property
    def state(self) -> str:
        return "closed" if self.retired else self.status.state

    def hear_status(self, status: Status) -> None:
        self.status = status
        self.hear_load(status.load)
        if status.live is not None:
            self._others_live = max(status.live - self._own_live(), 0)

    def _own_live(self) -> int:
        return sum(not attempt.request.batch for attempt in self.attempts.values())

    def hear_load(self, load: int) -> None:
        self.others = max(load - len(self.attempts), 0)

    def wait(self, typical_service: float, *, live: bool = False) -> float:
        """Estimate how long a new request would queue here. Below zero, it counts the spare slots instead."""
        ahead = self.others + len(self.attempts) + 1 - self.status.slots
        if live and self.status.live is not None:  # it passes the backfill's queue
            ahead = min(ahead, self._others_live + self._own_live() + 1)
        return ahead * (self.status.service or typical_service) / self.status.slots if ahead > 0 else ahead

    def tick(self) -> bool:
        """Return whether the head has just fallen silent. Hang up on one that is surely gone, or no longer needed."""
        if self.link is None:
            return False
        quiet = self.link.tick()
        if quiet >= _BROKEN_TICKS or (self.retired and (quiet >= SILENT_TICKS or not self.attempts)):
            self.link.abort()
        if quiet == SILENT_TICKS:
            self.status = _CLOSED
        return quiet == SILENT_TICKS

    async def run(self, dial: Dial, listener: Listener) -> None:
        """Stay connected for as long as the cluster is in the table."""
        pause = 0.05
        while not self.retired:
            try:
                with contextlib.closing(await dial(self.route)) as self.link:
                    self.link.send(Open(self.cluster, listener.ticket))
                    listener.on_message(self, *await self.link.receive(MAX_PACKED))
                    self.problem, pause = "", 0.05
                    await self.link.deliver(functools.partial(listener.on_message, self), MAX_PACKED)
            except ConnectionError as error:
                self.link, self.status, self.problem = None, _CLOSED, str(error)
                listener.on_break(self, self.problem)
            await asyncio.sleep(pause)
            pause = min(2 * pause, 1)
