"""HTTP requests as they are parsed, and replies as they are written. No I/O."""

import json
import math
import zlib
from collections import deque
from http import HTTPStatus

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from msgspec import Struct, field

from astraray import values
from astraray.errors import AstraRayError, InvalidInput, Overloaded, TooLarge, Unauthenticated
from astraray.replies import Story

MAX_HEAD = 2**16
STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}
_SMALL_PART = 2**12


class WrongMethod(InvalidInput):
    code, http_status = "wrong_method", 405


class TooSlow(InvalidInput):
    code, http_status, retryable = "too_slow", 408, True


class HeadTooLarge(TooLarge):
    code, http_status = "headers_too_large", 431

    def __init__(self, message: str = "", *, request_id: str = "") -> None:
        limit = f"the request's URL and headers are over the limit of {MAX_HEAD:,} bytes"
        super().__init__(message or limit, request_id=request_id)


class Reply(Struct, frozen=True):
    status: int
    headers: str
    """Whole lines, each with its CRLF."""
    body: bytes


def story_headers(it: Story) -> str:
    if not it.attempts:
        return f"X-Request-Id: {it.request_id}\r\n"
    return (
        f"X-Request-Id: {it.request_id}\r\nX-AstraRay-Cluster: {it.cluster}\r\nX-AstraRay-Attempts: {it.attempts}\r\n"
        f"Server-Timing: queued;dur={it.queued * 1e3:.1f}, running;dur={it.running * 1e3:.1f}\r\n"
    )


def refusal(error: AstraRayError) -> Reply:
    headers = f"Content-Type: application/json; charset=utf-8\r\n{story_headers(error)}"
    if isinstance(error, Overloaded):
        headers += f"Retry-After: {math.ceil(error.retry_after)}\r\n"
    if isinstance(error, Unauthenticated):
        headers += "WWW-Authenticate: Bearer\r\n"
    if isinstance(error, WrongMethod):
        headers += "Allow: POST\r\n"
    return Reply(error.http_status, headers, json.dumps(error.to_dict()).encode())


class Request(Struct, eq=False):
    """It exists once its headers are whole. The body follows."""

    method: bytes
    target: bytes
    version: str
    headers: dict[bytes, bytes]
    """By their names in lower case. Of a repeated header, the first."""
    keep_alive: bool
    id: str = ""
    parts: list[bytes | bytearray] = field(default_factory=list)
    size: int = 0
    complete: bool = False

    def header(self, name: bytes) -> str:
        value = self.headers.get(name)
        return value.decode(errors="replace").rstrip() if value else ""

    def take_body(self, limit: int) -> bytes:
        """Return the body, uncompressed. Of one that would grow past `limit`, return only a byte more than that."""
        body, self.parts = b"".join(self.parts), []
        if b"content-encoding" not in self.headers:
            return body
        if (coding := self.header(b"content-encoding").lower()) in ("", "identity"):
            return body
        if coding not in ("gzip", "deflate"):
            raise InvalidInput(f"Content-Encoding is gzip or deflate, not {coding[:40]!r}")
        bare = coding == "deflate" and body[:1] and body[0] & 15 != 8  # some clients leave out zlib's header
        stream = zlib.decompressobj(-zlib.MAX_WBITS if bare else zlib.MAX_WBITS | 32)
        try:
            body = stream.decompress(body, limit + 1)
        except zlib.error as error:
            raise InvalidInput(f"the request's body is damaged: {error}") from None
        if len(body) <= limit and (not stream.eof or stream.unused_data):
            raise InvalidInput(f"the request's body is damaged: it is not one whole {coding} stream")
        return body


def too_large(size: int | None = None) -> TooLarge:
    return TooLarge(f"the request is {'too large' if size is None else f'{size:,} bytes'}; {values.LIMIT}")


class Parser:
    """Turns one connection's bytes into `requests`."""

    def __init__(self) -> None:
        self.requests: deque[Request] = deque()
        self.problem: AstraRayError | None = None
        """What is wrong after the last complete request. Nothing more is parsed."""
        self.in_head = False
        self._parser = HttpRequestParser(self)
        self._request: Request | None = None
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._head_size = 0
        self._unreported = 0
        """Bytes that httptools holds: it tells of a header only at its end."""

    def feed(self, data: bytes) -> None:
        while data and not self.problem:
            self._unreported += len(data)
            try:
                self._parser.feed_data(data)
            except HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
                continue
            except HttpParserError as error:
                cause = error.__context__
                self.problem = cause if isinstance(cause, AstraRayError) else InvalidInput(f"not valid HTTP: {error}")
            if self._unreported > MAX_HEAD:
                self.problem = self.problem or HeadTooLarge()
            return

    def clear(self) -> None:
        """Let go of the bodies now: the parser itself is part of a cycle, and waits for the garbage collector."""
        self.requests.clear()
        self._request, self.in_head = None, False

    def _decline_upgrade(self) -> bytes:
        """Some clients offer HTTP/2 with each request. httptools then skips the body, so it must start over."""
        method, version = self._parser.get_method(), self._parser.get_http_version()
        if method == b"CONNECT":
            self.problem = WrongMethod("the gateway is no proxy")
        headers, self._headers, self._parser = self._headers, {}, HttpRequestParser(self)
        lines = (b"%b: %b\r\n" % header for header in headers.items() if header[0] != b"upgrade")
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._target, version.encode(), b"".join(lines))

    # From httptools

    def on_message_begin(self) -> None:
        self.in_head, self._target, self._headers, self._head_size = True, b"", {}, 0

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.setdefault(name.lower(), value)
        self._head_size += len(name) + len(value)

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        self.in_head, self._unreported = False, 0
        if self._head_size + len(self._target) > MAX_HEAD:
            raise HeadTooLarge
        if b"transfer-encoding" in headers and headers[b"transfer-encoding"].strip().lower() != b"chunked":
            raise InvalidInput("the only Transfer-Encoding is chunked")
        if not parser.should_upgrade():
            method, version = parser.get_method(), parser.get_http_version()
            self._request = Request(method, self._target, version, headers, parser.should_keep_alive())
            self.requests.append(self._request)
            self._headers = {}  # trailers must not pass for headers

    def on_body(self, part: bytes) -> None:
        assert self._request
        parts = self._request.parts
        self._request.size += len(part)
        self._unreported = 0
        if not parts or len(part) >= _SMALL_PART:
            parts.append(part)
        elif isinstance(parts[-1], bytearray):  # a body in tiny chunks must not take many times its size
            parts[-1] += part
        else:
            parts.append(bytearray(part))

    def on_message_complete(self) -> None:
        if self._request:
            self._request.complete = True
            self._request = None
