"""Who may ask the dashboard what.

Any local user can reach its port, and any web page can make a browser send to it. So all but the page's own files
needs a key that is made at each start. It travels in a header, never a cookie: browsers send cookies unasked, and to
every port of a host. The fleet's token stays in this process.
"""

import asyncio
import hmac
import logging
import re
from collections.abc import Callable, Coroutine, Mapping
from importlib.resources import files
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import msgspec

from astraray import values
from astraray.errors import AstraRayError, NotFound, PermissionDenied, Unauthenticated
from astraray_control.gateway.http_messages import Reply, Request, too_large
from astraray_control.gateway.http_server import Handling, Respond

log = logging.getLogger(__name__)
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; "
    "trusted-types 'none'"
)
_HEADERS = (
    f"Content-Security-Policy: {POLICY}\r\nX-Content-Type-Options: nosniff\r\nReferrer-Policy: no-referrer\r\n"
    "Cross-Origin-Resource-Policy: same-origin\r\nCross-Origin-Opener-Policy: same-origin\r\n"
    "Cache-Control: no-store\r\n"
)
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
"""Any port, since a tunnel may change it."""


class WrongKey(Unauthenticated):
    code = "wrong_key"


class Asked(NamedTuple):
    query: Mapping[str, str]
    body: bytes


Answer = Callable[[Asked], Coroutine[Any, Any, object]]


class Door:
    def __init__(self, key: str, routes: Mapping[str, Answer]) -> None:
        """A route is a method and a path, such as "GET /api/apps". What it returns is sent as JSON."""
        self._authorization = f"Bearer {key}".encode()
        self._routes = routes
        self._files = _page()

    def __call__(self, request: Request) -> Reply | Handling:
        try:
            return self._admit(request)
        except AstraRayError as error:
            return _refusal(error)

    def _admit(self, request: Request) -> Reply | Handling:
        path, _, query = request.target.decode(errors="replace").partition("?")
        route, host = f"{request.method.decode()} {path}", request.header(b"host")
        if not _LOOPBACK.fullmatch(host):  # a site can point a name of its own at 127.0.0.1
            raise PermissionDenied("the dashboard answers only at 127.0.0.1 and localhost")
        if route in self._files:
            return self._files[route]
        if request.header(b"origin") not in ("", f"http://{host}"):
            raise PermissionDenied("other web pages may not use the dashboard")
        if not hmac.compare_digest(request.header(b"authorization").encode(), self._authorization):
            raise WrongKey("open the link that `astraray dashboard` printed; it changes at each start")
        if route not in self._routes:
            raise NotFound(f"there is no route {route[:80]!r}")
        if (size := int(request.headers.get(b"content-length", 0))) > values.MAX_VALUE:
            raise too_large(size)
        return _Answering(self._routes[route], dict(parse_qsl(query)), request)


class _Answering:
    """A browser that leaves cancels its question, and with it a request to an app."""

    def __init__(self, answer: Answer, query: Mapping[str, str], request: Request) -> None:
        self._answer, self._query, self._request = answer, query, request
        self._task: asyncio.Task[None] | None = None

    def grow(self) -> None:
        if self._request.size > values.MAX_VALUE:
            raise too_large()

    def start(self, respond: Respond) -> None:
        self._task = asyncio.create_task(self._run(respond))

    def end(self) -> None:
        if task := self._task:
            self._task = None
            task.cancel()

    async def _run(self, respond: Respond) -> None:
        try:
            asked = Asked(self._query, self._request.take_body(values.MAX_VALUE))
            reply = _json(200, await self._answer(asked))
        except AstraRayError as error:
            reply = _refusal(error)
        except Exception:
            log.exception("a question broke the dashboard")
            reply = _refusal(AstraRayError("the dashboard failed; its terminal says why"))
        if self._task:  # gRPC can swallow a cancellation
            self._task = None
            respond(reply)


def _page() -> dict[str, Reply]:
    replies = {}
    for file in (files(__package__) / "page").iterdir():
        if kind := _TYPES.get(file.name.rpartition(".")[2]):
            headers = f"Content-Type: {kind}; charset=utf-8\r\n{_HEADERS}"
            replies[f"GET /{file.name.removesuffix('index.html')}"] = Reply(200, headers, file.read_bytes())
    return replies


def _json(status: int, value: object) -> Reply:
    return Reply(status, f"Content-Type: application/json\r\n{_HEADERS}", msgspec.json.encode(value))


def _refusal(error: AstraRayError) -> Reply:
    return _json(error.http_status, error.to_dict())
