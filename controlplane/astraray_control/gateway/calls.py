"""What the gateway's HTTP and gRPC doors share: who may call, the routers, and the metrics."""

import functools
import time
from typing import Any

from msgspec import Struct

from astraray import values
from astraray.credentials import token_hash
from astraray.errors import AppError, AstraRayError, InvalidInput, Overloaded, Unauthenticated, Unavailable
from astraray.figures import readiness
from astraray.replies import Reply
from astraray.routing.heads import Request
from astraray.routing.tables import Routers
from astraray.tracing.headers import TraceContext
from astraray_control.access import Caller
from astraray_control.gateway.metrics import Metrics

MAX_BYTES_HELD = 2 * 2**30
MAX_CALLS = 50_000
_FULL = f"this gateway is at its limit of {MAX_CALLS:,} requests or 2 GiB in flight"
_token_hash = functools.lru_cache(64)(token_hash)


class Outcome(Struct, frozen=True):
    body: bytes
    is_json: bool
    content_type: str
    story: Reply


class Calls:
    def __init__(self, routers: Routers) -> None:
        self.routers = routers
        self.metrics = Metrics(lambda: routers.table.apps)
        self.metrics.sources.append(lambda: [readiness(self.ready)])
        self.bytes_held = 0
        self.leaving = False

    @property
    def ready(self) -> bool:
        return bool(self.routers.table.callers) and not self.leaving

    def authenticate(self, token: str) -> Caller:
        """Only a token's hash is remembered, never the verdict, so a revoked token stops working at once."""
        if not (callers := self.routers.table.callers):
            raise Unavailable("this gateway has not reached a server yet")
        if not (terms := callers.get(_token_hash(token))):
            raise Unauthenticated("the fleet does not know this token; it may have expired or been revoked")
        apps, expires = terms
        if expires and expires <= time.time():
            raise Unauthenticated("this token has expired")
        return Caller("", "caller", apps)


class Call:
    """One request's stay in the gateway. Whoever makes it must `end` it."""

    def __init__(self, calls: Calls, app: str, size: int) -> None:
        if calls.metrics.in_flight >= MAX_CALLS:
            raise Overloaded(_FULL)
        self._calls = calls
        self._app = app
        self._size = 0
        self._request: Request | None = None
        self._code = ""
        """What it counts as if it ends now. Empty until it is known to be for a real app."""
        self.hold(size)
        calls.metrics.in_flight += 1

    def hold(self, size: int) -> None:
        """Make room for a body of this size."""
        if (more := size - self._size) > 0:
            if self._calls.bytes_held + more > MAX_BYTES_HELD:
                raise Overloaded(_FULL)
            self._calls.bytes_held += more
            self._size = size

    def begin(
        self, value: Any, request_id: str, deadline: float | None, priority: str, trace: TraceContext | None
    ) -> Request:
        """There is an `outcome` once the request has its result."""
        self._router = self._calls.routers.router(self._app)
        self._code, self._began = "cancelled", time.monotonic()
        try:
            self._request = self._router.begin(values.pack(value), request_id, deadline, priority, trace)
        except AstraRayError as error:
            self._code = error.code
            raise
        return self._request

    def outcome(self) -> Outcome:
        assert self._request
        try:
            reply = self._request.result.result()
            outcome = Outcome(*_rendered(reply.value, reply.content_type), reply)
        except AstraRayError as error:
            self._code = error.code
            raise
        self._code, self._attempts = "ok", reply.attempts
        return outcome

    def end(self) -> None:
        self._calls.metrics.in_flight -= 1
        self._calls.bytes_held -= self._size
        if self._request:
            self._router.end(self._request)
        if self._code == "ok":
            self._calls.metrics.answered(self._app, time.monotonic() - self._began, self._attempts)
        elif self._code:
            self._calls.metrics.failed(self._app, self._code)


def _rendered(reply: bytes, content_type: str) -> tuple[bytes, bool, str]:
    """Bytes go as they are, and so does text that the app has labelled. All else is JSON."""
    if not content_type.isprintable():  # the host checks this too, but it runs the app's code
        raise AppError(f"the entry point's reply cannot be sent: {content_type!a:.100} is not a content type")
    try:
        value = values.unpack(reply)
        if isinstance(value, str) and content_type:
            value = value.encode()
        if isinstance(value, bytes):
            return value, False, content_type or "application/octet-stream"
        return values.to_json(value).encode(), True, content_type or "application/json"
    except InvalidInput as error:
        raise AppError(f"the entry point's reply cannot be sent: {error}", type="ValueError") from None
