"""The gateway's HTTP routes."""

import asyncio
import functools
import re
from urllib.parse import unquote

from astraray import figures, values
from astraray.errors import InvalidInput, NotFound, Unavailable
from astraray.routing.router import request_id_from
from astraray.tracing.headers import parse as parse_trace
from astraray_control.access import bearer
from astraray_control.gateway.calls import Call, Calls
from astraray_control.gateway.http_messages import Reply, Request, WrongMethod, story_headers, too_large
from astraray_control.gateway.http_server import Handling, Respond

_PATH = re.compile(r"(?:https?://[^/?#]*)?(/v1/apps/([^/?#]+)/call(?![^?#])|[^?#]*)")
_DEADLINE = b"x-astraray-deadline"
_ROUTES = "POST /v1/apps/NAME/call, and GET /healthz, /readyz and /metrics"


class Routes:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def __call__(self, request: Request) -> Reply | Handling:
        request.id = request_id_from(request.header(b"x-request-id"))
        path, app = _parse_target(request.target)
        if not app:
            return self._page(path)
        if request.method != b"POST":
            raise WrongMethod(f"call an app with POST, not {request.method.decode()}")
        self._calls.authenticate(_token_in(request.headers.get(b"authorization", b""))).check(app)
        return _Calling(self._calls, app, request)

    def _page(self, path: str) -> Reply:
        if path == "/metrics":
            return Reply(200, f"Content-Type: {figures.CONTENT_TYPE}\r\n", self._calls.metrics.page())
        if path == "/readyz" and not self._calls.ready:
            raise Unavailable("this gateway has no routing table yet, or is stopping")
        if path in ("/healthz", "/readyz"):
            return Reply(200, "Content-Type: text/plain; charset=utf-8\r\n", b"ok\n")
        raise NotFound(f"there is no route {path[:80]!r}; the routes are {_ROUTES}")


class _Calling:
    def __init__(self, calls: Calls, app: str, request: Request) -> None:
        self._request = request
        self._deadline = _seconds(request.header(_DEADLINE)) if _DEADLINE in request.headers else None
        self._is_json = _is_json(request.headers.get(b"content-type", b""))
        self._limit = values.MAX_JSON if self._is_json else values.MAX_VALUE
        size = int(request.headers.get(b"content-length", 0))
        if size > self._limit:
            raise too_large(size)
        self._respond: Respond | None = None
        self._call = Call(calls, app, size)

    def grow(self) -> None:
        self._hold(self._request.size)

    def start(self, respond: Respond) -> None:
        request = self._request
        body = request.take_body(self._limit)
        self._hold(len(body))
        value = values.from_json(body) if self._is_json else body
        priority = request.header(b"x-astraray-priority").lower() or "live"
        traced = b"traceparent" in request.headers
        trace = parse_trace(request.header(b"traceparent"), request.header(b"tracestate")) if traced else None
        routed = self._call.begin(value, request.id, self._deadline, priority, trace)
        routed.on_result, self._respond = self._answer, respond
        if routed.result.done():
            asyncio.get_running_loop().call_soon(routed.notify)

    def end(self) -> None:
        self._respond = None
        self._call.end()

    def _hold(self, size: int) -> None:
        if size > self._limit:
            raise too_large()
        self._call.hold(size)

    def _answer(self) -> None:
        if not self._respond:
            return
        try:
            outcome = self._call.outcome()
        except Exception as error:
            self._respond(error)
            return
        headers = f"Content-Type: {outcome.content_type}\r\n{story_headers(outcome.story)}"
        self._respond(Reply(200, headers, outcome.body))


@functools.lru_cache(256)
def _parse_target(target: bytes) -> tuple[str, str]:
    """Return the path, and the app that it calls, if any."""
    match = _PATH.match(target.decode(errors="replace"))
    assert match
    return unquote(match[1]), unquote(match[2] or "")


@functools.lru_cache(64)
def _token_in(authorization: bytes) -> str:
    return bearer(authorization.decode(errors="replace"))


@functools.lru_cache(64)
def _is_json(content_type: bytes) -> bool:
    kind = content_type.partition(b";")[0].strip().lower()
    return kind == b"application/json" or kind.endswith(b"+json")


def _seconds(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InvalidInput(f"X-AstraRay-Deadline is a number of seconds, not {text[:40]!r}") from None
