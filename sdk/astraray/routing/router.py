"""One app's router: it sends each request to a cluster, and again to another if that one fails under it.

It never waits for the control plane's verdict. A broken link costs an attempt at once. Silence only raises a doubt:
the request is sent elsewhere too, and the first answer wins, so a false alarm fails nothing.
"""

import asyncio
import itertools
import math
import os
import re
from random import Random

from astraray.errors import (
    AstraRayError,
    ClusterLost,
    DeadlineExceeded,
    HostCrashed,
    InvalidInput,
    NotFound,
    Overloaded,
    Timeout,
    Unavailable,
)
from astraray.links import TICK
from astraray.replies import Reply
from astraray.routing.choice import Chooser
from astraray.routing.heads import Attempt, Dial, Head, Request
from astraray.routing.messages import Answer, Call, Cancel, Doubt, Failed, FromAgent, Refused, Status, Withdraw
from astraray.tracing.headers import TraceContext
from astraray.tracing.spans import tracer
from astraray_proto.api_pb2 import AppRoutes

MAX_PARKED = 1000
MAX_PARKED_BYTES = 2**30
_FULL_TRIES = 3
_SOON = 2 * TICK
_STOPPED = "the connection to the fleet was closed"
_REQUEST_ID = re.compile(r"[!-~]{1,128}")


def request_id_from(given: str | None) -> str:
    if given and not _REQUEST_ID.fullmatch(given):
        raise InvalidInput("a request id must be 1 to 128 printable ASCII characters, with no spaces")
    return given or os.urandom(16).hex()


class Router:
    def __init__(self, app: str, dial: Dial, rng: Random | None = None) -> None:
        self.app = app
        self.ticket = ""
        self.chooser = Chooser(rng or Random())
        self.unconfirmed = ""
        """Set while all that we have is a saved table: what to say if none of its clusters answers."""
        self._dial = dial
        self._loop = asyncio.get_running_loop()
        self._tracer = tracer()
        self._terms = AppRoutes()
        self._closed_as: type[AstraRayError] = Unavailable
        self._stopped = False
        self._heads: dict[str, Head] = {}
        self._links: dict[Head, asyncio.Task[None] | None] = {}
        self._backlogged: dict[Head, list[int]] = {}
        self._parked: dict[Request, None] = {}
        self._parked_bytes = 0
        self._untimed: dict[Request, float] = {}
        """With their deadlines. A request gets its timer at the next tick, by when a quick one has ended."""
        self._refused = 0
        self._calls = itertools.count()
        self._news = asyncio.Event()

    async def call(
        self,
        body: bytes,
        request_id: str,
        deadline: float | None = None,
        priority: str = "live",
        context: TraceContext | None = None,
    ) -> Reply:
        """The reply's value is still packed."""
        request = self.begin(body, request_id, deadline, priority, context)
        try:
            return await request.result
        finally:
            self.end(request)

    def begin(
        self, body: bytes, request_id: str, deadline: float | None, priority: str, context: TraceContext | None = None
    ) -> Request:
        """`call` without a task. The caller must `end` the request, which cancels it if it has no result yet."""
        if priority not in ("live", "batch"):
            raise InvalidInput(f"the priority is 'live' or 'batch', not {priority[:40]!r}")
        deadline = self._terms.deadline or 1 if deadline is None else deadline
        if not 0 < deadline < math.inf:
            raise InvalidInput(f"a deadline is a positive number of seconds, not {deadline}")
        if self._stopped:
            raise Unavailable(_STOPPED, request_id=request_id)
        now, result = self._loop.time(), self._loop.create_future()
        request = Request(request_id, body, priority == "batch", now, now + deadline, result, context)
        if self._tracer:
            request.trace = self._tracer.begin(self.app, context)
        if deadline > _SOON:
            self._untimed[request] = deadline
        else:
            self._set_timer(request, deadline)
        self._dispatch(request)
        return request

    def end(self, request: Request) -> None:
        request.result.cancel()
        request.on_result = None
        if trace := request.trace:
            result, request.trace = request.result, None
            trace.end(request.id, None if result.cancelled() else result.exception() or result.result())  # type: ignore[arg-type]
        if request.timer:
            request.timer.cancel()
        self._untimed.pop(request, None)
        self._leave_park(request)
        for head, call in request.open.items():
            del head.attempts[call]
            if head.link:
                head.link.send(Cancel(call))
        request.open.clear()
        request.body = b""  # an error's traceback may keep the request

    def take_waiting(self) -> int:
        """Count the requests that no cluster holds: those parked here, and those refused since the last count."""
        refused, self._refused = self._refused, 0
        return len(self._parked) + refused

    def follow(self, routes: AppRoutes | None, closed_as: type[AstraRayError] = Unavailable) -> None:
        """Take the app's whole table, or None if the app is gone."""
        self._closed_as = NotFound if routes is None else closed_as
        self._terms = routes = routes or AppRoutes(closed=f"{self.app} was deleted")
        self.ticket, self.chooser.tries = routes.ticket, routes.tries
        wanted = {route.cluster: route for route in routes.added}
        for cluster in sorted(self._heads.keys() - wanted.keys()):
            head = self._heads.pop(cluster)
            head.retired = True
            self.chooser.update(head)
        for cluster, route in wanted.items():
            if cluster not in self._heads:
                self._heads[cluster] = Head(route)
                self._links[self._heads[cluster]] = None
        self._news.set()
        self._unpark()

    async def run(self) -> None:
        """Keep the links, and probe them. Calls make progress only while this runs."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._probe())
                while True:
                    await self._news.wait()
                    self._news.clear()
                    for head, task in self._links.items():
                        self._links[head] = task or tasks.create_task(head.run(self._dial, self))
        finally:
            self._stopped = True
            attempts = [attempt.request for head in self._links for attempt in head.attempts.values()]
            for request in (*self._parked, *attempts):
                self._fail(request, Unavailable(_STOPPED))

    async def _probe(self) -> None:
        for tick in itertools.count():
            await asyncio.sleep(TICK)
            while self._untimed:
                self._set_timer(*self._untimed.popitem())
            for head, task in list(self._links.items()):
                if task and task.done():
                    del self._links[head]
                elif head.tick():
                    self._reconsider(head)
                    for attempt in list(head.attempts.values()):
                        self._doubt(attempt)
            if tick % 4 == 0:
                self.chooser.recalibrate()
                if self.chooser.slots:  # for retries that found every queue full
                    self._unpark()

    def on_message(self, head: Head, message: FromAgent, body: bytes) -> None:
        if isinstance(message, Status):
            return self._on_status(head, message)
        if isinstance(message, Doubt):
            return self._doubt(head.attempts[message.call]) if message.call in head.attempts else None
        attempt = head.attempts.pop(message.call, None)
        if attempt is None:
            return None
        request = attempt.request
        del request.open[head]
        if request.result.done():
            return None
        match message:
            case Answer():
                request.spent -= request in self._parked  # a second attempt that was never sent
                self._note_end(request, head, message.call, message.running)
                request.result.set_result(Reply(body, message.content_type, request.id, *self._story(request)))
                request.notify()
            case Failed():
                error = AstraRayError.from_dict(message.error)
                self._note_end(request, head, message.call, message.running, error)
                self._on_failure(head, attempt, error, message.shared)
            case Refused():
                if request.trace:
                    request.trace.refused(message.call)
                self._on_refusal(head, attempt, message)
        return None

    def on_break(self, head: Head, why: str) -> None:
        attempts, head.attempts = head.attempts, {}
        self._reconsider(head)
        for call, attempt in attempts.items():
            del attempt.request.open[head]
            lost = ClusterLost(f"cluster {head.cluster} on {head.route.node} failed: {why}")
            self._note_end(attempt.request, head, call, 0, lost)
            self._on_failure(head, attempt, lost)
        if self.unconfirmed:
            self._unpark()

    def _note_end(
        self, request: Request, head: Head, call: int, running: float, error: AstraRayError | None = None
    ) -> None:
        request.cluster, request.running = head.cluster, running
        if request.trace:
            request.trace.answered(call, running, error)

    def _story(self, request: Request) -> tuple[str, int, float, float]:
        age = self._loop.time() - request.born
        return request.cluster, request.spent + 1, max(age - request.running, 0), request.running

    def _on_status(self, head: Head, status: Status) -> None:
        before = head.state
        head.hear_status(status)
        self._reconsider(head)
        if head.state not in (before, "closed"):
            self._unpark()
        if head.state == "serving" and not status.failing and self.chooser.tries > 1:
            self._invite(head, status.slots - status.load)

    def _reconsider(self, head: Head) -> None:
        self.chooser.update(head)
        self._backlogged.pop(head, None)
        if head.status.waiting:
            self._backlogged[head] = list(head.status.waiting)

    def _invite(self, idle: Head, free: int) -> None:
        """Move queued requests to a cluster with free slots, such as a new one."""
        while free > 0 and (others := [head for head in self._backlogged if head is not idle]):
            busiest = max(others, key=lambda head: head.wait(self.chooser.typical_service))
            calls = self._backlogged[busiest]
            call = calls.pop(0)
            if not calls:
                del self._backlogged[busiest]
            if (attempt := busiest.attempts.get(call)) and busiest.link:
                attempt.request.invited = idle
                busiest.link.send(Withdraw(call))
                free -= 1

    def _on_refusal(self, head: Head, attempt: Attempt, refusal: Refused) -> None:
        request = attempt.request
        head.hear_load(refusal.load)
        if refusal.reason == "full":
            request.full.append(head)
        elif refusal.reason != "busy":
            request.tried.clear()
        if not attempt.doubted:
            self._dispatch(request)
            return
        request.spent -= 1
        if not request.open:
            self._dispatch(request)

    def _on_failure(self, head: Head, attempt: Attempt, error: AstraRayError, shared: bool = False) -> None:
        request = attempt.request
        # A run that waited for a silent worker was not slow by its own fault.
        excused = shared or (attempt.doubted and isinstance(error, Timeout))
        if request.result.done() or not (excused or isinstance(error, ClusterLost | HostCrashed)):
            self._fail(request, error)
            return
        request.failed_on.append(head)
        request.alone |= isinstance(error, HostCrashed)
        # Even a last attempt must not be lost to a neighbour, unless the app asks for at most once.
        owed = shared and not request.unbatched and self._terms.retries
        request.unbatched |= shared
        if not attempt.doubted and (owed or request.spent < self._terms.retries):
            self._try_again(request)
        elif request in self._parked:
            self._dispatch(request)
        elif not request.open:
            attempts = f"{request.spent + 1} attempts" if request.spent else "its one attempt"
            self._fail(request, type(error)(f"the request failed after {attempts}: {error.message}"))

    def _doubt(self, attempt: Attempt) -> None:
        request = attempt.request
        if not attempt.doubted and request.spent < self._terms.retries and not request.result.done():
            attempt.doubted = True
            self._try_again(request)

    def _try_again(self, request: Request) -> None:
        request.spent += 1
        request.tried.clear()
        request.full.clear()
        self._dispatch(request)

    def _dispatch(self, request: Request) -> None:
        if was_parked := request in self._parked:
            self._leave_park(request)
        if request.result.done():
            return
        choice = self.chooser.choose(request) if len(request.full) < _FULL_TRIES else None
        if choice:
            self._send(request, *choice)
        elif request.open or not (error := self._hopeless(request, was_parked)):
            request.tried.clear()
            request.full.clear()
            self._parked[request] = None
            self._parked_bytes += len(request.body)
        else:
            self._refused += isinstance(error, Overloaded) and not request.batch
            self._fail(request, error)

    def _send(self, request: Request, head: Head, wait: bool) -> None:
        assert head.link
        call = request.open[head] = next(self._calls)
        head.attempts[call] = Attempt(request)
        now = self._loop.time()
        remaining, age = request.expires - now, now - request.born
        manner = request.batch, request.alone, request.unbatched
        attempt, context = request.spent + 1, request.context
        if request.trace:
            context = request.trace.sent(call, attempt, head.cluster, head.route.node)
        traced = (context.traceparent, context.state) if context else ("", "")
        head.link.send(Call(call, request.id, attempt, remaining, age, wait, *manner, *traced), request.body)

    def _hopeless(self, request: Request, was_parked: bool) -> AstraRayError | None:
        """Return why a request that no cluster takes now should not wait for one."""
        if request.full and not request.spent:  # `Overloaded` promises that nothing ran
            turn = request.full[0].status
            retry_after = round((turn.service or 1) / turn.slots + 0.05, 2)
            return Overloaded(f"{self.app} is overloaded: its queues are full", retry_after=retry_after)
        if self._terms.closed:
            return self._closed_as(self._terms.closed)
        if self.unconfirmed and all(head.problem for head in self._heads.values()):
            return Unavailable(self.unconfirmed)
        room = 0.5 if request.batch and not (request.spent or was_parked) else 1  # the rest is kept for live calls
        if len(self._parked) >= room * MAX_PARKED or self._parked_bytes + len(request.body) > room * MAX_PARKED_BYTES:
            why = f"{self.app} has no ready cluster, and {len(self._parked)} requests wait for one already"
            return ClusterLost(f"the request's cluster failed, {why}") if request.spent else Overloaded(why)
        return None

    def _unpark(self) -> None:
        for request in sorted(self._parked, key=lambda request: (request.batch, request.born)):
            self._dispatch(request)

    def _leave_park(self, request: Request) -> None:
        if request in self._parked:
            del self._parked[request]
            self._parked_bytes -= len(request.body)

    def _set_timer(self, request: Request, deadline: float) -> None:
        request.timer = self._loop.call_at(request.expires, self._expire, request, deadline)

    def _expire(self, request: Request, deadline: float) -> None:
        where = ", ".join(head.cluster for head in request.open)
        state = f"it was in {where}" if where else f"no cluster was ready; see `astraray status {self.app}`"
        self._fail(request, DeadlineExceeded(f"no answer within the deadline of {deadline:g} s: {state}"))

    def _fail(self, request: Request, error: AstraRayError) -> None:
        if not request.result.done():
            error.request_id = request.id
            if request.cluster:
                error.cluster, error.attempts, error.queued, error.running = self._story(request)
            request.result.set_exception(error)
            self._loop.call_soon(request.notify)  # not at once: it may end requests that our caller is looping over
