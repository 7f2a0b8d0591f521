"""The gateway's HTTP routes."""

import math
import re

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from astraray import values
from astraray.errors import AstraRayError, InvalidInput, NotFound, Overloaded, TooLarge, Unauthenticated, Unavailable
from astraray.routing.router import request_id_from
from astraray_control.access import bearer
from astraray_control.gateway.calls import Calls

_CALL = re.compile(r"/v1/apps/([^/]+)/call")
_ROUTES = "POST /v1/apps/NAME/call, and GET /healthz, /readyz and /metrics"


class WrongMethod(InvalidInput):
    code, http_status = "wrong_method", 405


class Routes:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        request_id = ""
        try:
            request_id = request_id_from(request.headers.get("X-Request-Id"))
            if not (match := _CALL.fullmatch(request.path)):
                return self._page(request.path)
            if request.method != "POST":
                raise WrongMethod(f"call an app with POST, not {request.method}")
            return await self._call(request, match[1], request_id)
        except AstraRayError as error:
            error.request_id = request_id or request_id_from(None)
            return _refusal(error)

    async def _call(self, request: web.BaseRequest, app: str, request_id: str) -> web.Response:
        headers = request.headers
        self._calls.authenticate(bearer(headers.get("Authorization")))
        deadline = _seconds(headers["X-AstraRay-Deadline"]) if "X-AstraRay-Deadline" in headers else None
        priority = headers.get("X-AstraRay-Priority", "live").lower()
        kind = headers.get("Content-Type", "").partition(";")[0].strip().lower()
        is_json = kind == "application/json" or kind.endswith("+json")
        limit = values.MAX_JSON if is_json else values.MAX_VALUE
        if (request.content_length or 0) > limit:
            raise TooLarge(f"the request is {request.content_length:,} bytes; {values.LIMIT}")
        with self._calls.room_for(request.content_length or 0):
            if headers.get("Expect", "").lower() == "100-continue" and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            body = await _read(request, limit)
        with self._calls.room_for(len(body)):
            value = values.from_json(body) if is_json else body
            outcome = await self._calls.call(app, value, request_id, deadline, priority)
        return web.Response(
            body=outcome.body,
            headers={
                "Content-Type": outcome.content_type,
                "X-Request-Id": request_id,
                "X-AstraRay-Cluster": outcome.cluster,
                "X-AstraRay-Attempts": str(outcome.attempts),
            },
        )

    def _page(self, path: str) -> web.Response:
        if path == "/metrics":
            return web.Response(
                body=generate_latest(self._calls.metrics), headers={"Content-Type": CONTENT_TYPE_LATEST}
            )
        if path == "/readyz" and not self._calls.ready:
            raise Unavailable("this gateway has no routing table yet, or is stopping")
        if path in ("/healthz", "/readyz"):
            return web.Response(text="ok\n")
        raise NotFound(f"there is no route {path[:80]!r}; the routes are {_ROUTES}")


async def _read(request: web.BaseRequest, limit: int) -> bytes:
    parts, size = [], 0
    try:
        while part := await request.content.readany():
            parts.append(part)
            if (size := size + len(part)) > limit:
                raise TooLarge(f"the request is too large; {values.LIMIT}")
    except web.RequestPayloadError as error:
        raise InvalidInput(f"the request's body is damaged: {error}") from None
    return b"".join(parts)


def _seconds(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InvalidInput(f"X-AstraRay-Deadline is a number of seconds, not {text[:40]!r}") from None


def _refusal(error: AstraRayError) -> web.Response:
    headers = {"X-Request-Id": error.request_id}
    if isinstance(error, Overloaded):
        headers["Retry-After"] = str(math.ceil(error.retry_after))
    if isinstance(error, Unauthenticated):
        headers["WWW-Authenticate"] = "Bearer"
    if isinstance(error, WrongMethod):
        headers["Allow"] = "POST"
    return web.json_response(error.to_dict(), status=error.http_status, headers=headers)
