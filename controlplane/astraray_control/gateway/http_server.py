"""An HTTP/1.1 server made of callbacks: a task for each request would cost as much as all its routing.

A connection handles one request at a time, so pipelined requests are answered in order.
"""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from email.utils import formatdate
from typing import Protocol, cast

from astraray.errors import AstraRayError, InvalidInput
from astraray.links import join_address
from astraray.routing.router import request_id_from
from astraray_control.gateway.http_messages import STATUS_LINES, Parser, Reply, Request, TooSlow, refusal

log = logging.getLogger(__name__)
_READ_AHEAD = 2**16
_SLICE = 2**16
"""A reply is written in slices: a TLS transport would encrypt it in one go, and then not count it as unsent."""
_GOODBYE_SECONDS = 1

Respond = Callable[[Reply | Exception], None]


class Handling(Protocol):
    """Of one request. To refuse it, raise an `AstraRayError`."""

    def grow(self) -> None:
        """More of the body has arrived, but not all."""

    def start(self, respond: Respond) -> None:
        """The request is complete. `respond` is to be called later, not from here."""

    def end(self) -> None:
        """The request has its reply, or its client has left. Called exactly once."""


Route = Callable[[Request], Reply | Handling]
"""Sees a request as soon as its headers are whole."""


@dataclass(frozen=True)
class Patience:
    """In ticks, so that a gateway that was itself paused blames no client."""

    tick: float = 1
    head: int = 30
    """For all the headers, from their first byte or from connecting."""
    stall: int = 60
    """For a body that is not being sent, or a reply that is not being read."""
    idle: int = 3630
    """Longer than load balancers keep a connection, so that it never closes under their next request."""
    linger: int = 30
    """For a refused client to finish sending. Hanging up on it would destroy the refusal."""


class Server:
    def __init__(self, route: Route, patience: Patience) -> None:
        self.route = route
        self.patience = patience
        self.connections: set[Connection] = set()
        self.date = formatdate(usegmt=True)
        self.leaving = False
        self.listener: asyncio.Server

    def leave(self) -> None:
        """Take no new connection, and close each of the others after its next reply."""
        self.leaving = True
        self.listener.close()

    async def drain(self) -> None:
        """After `leave`, wait for what is owed to clients, and hang up."""
        while any(connection.busy for connection in self.connections):
            await asyncio.sleep(0.05)
        for connection in list(self.connections):
            connection.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GOODBYE_SECONDS):
                while self.connections:
                    await asyncio.sleep(0.01)

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(self.patience.tick)
            self.date = formatdate(usegmt=True)
            for connection in list(self.connections):
                connection.tick()


@contextlib.asynccontextmanager
async def serve_http(
    route: Route, host: str, port: int, tls: ssl.SSLContext | None, patience: Patience
) -> AsyncIterator[Server]:
    server, loop = Server(route, patience), asyncio.get_running_loop()
    try:
        server.listener = await loop.create_server(lambda: Connection(server), host, port, ssl=tls, backlog=1024)
    except OSError as error:
        raise InvalidInput(f"cannot listen on {join_address(host, port)}: {error.strerror}") from None
    clock = asyncio.create_task(server.keep_time())
    try:
        yield server
    finally:
        server.leave()
        clock.cancel()
        for connection in list(server.connections):
            connection.abort()
        await asyncio.wait([clock])


class Connection(asyncio.Protocol):
    def __init__(self, server: Server) -> None:
        self._server = server
        self._parser = Parser()
        self._requests = self._parser.requests
        self._handling: Handling | None = None
        self._running = False
        self._used = False
        self._over = False
        """The last reply is written. Whatever still arrives is dropped."""
        self._all_read = False
        self._outbox: bytes | memoryview = b""
        self._paused = False
        self._congested = False
        """A reply is stuck, so the next request must wait."""
        self._read_ahead = 0
        self._ticks = 0
        self._unsent = 0

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._parser.in_head or self._over or self._count_unsent())

    def close(self) -> None:
        self._give_up()
        self._transport.close()

    def abort(self) -> None:
        self._give_up()
        self._transport.abort()

    def tick(self) -> None:
        patience, before = self._server.patience, self._unsent
        self._unsent = self._count_unsent()
        self._ticks = 0 if self._running or self._unsent != before else self._ticks + 1
        if self._unsent:
            if self._ticks > patience.stall:
                self.abort()
        elif self._over:
            if self._ticks > patience.linger:
                self.abort()
        elif self._requests:
            if self._ticks > patience.stall:
                self._respond(TooSlow(f"the request's body stopped for {patience.stall * patience.tick:g} s"))
        elif self._parser.in_head:
            if self._ticks > patience.head:
                self._respond(TooSlow(f"the request's headers took over {patience.head * patience.tick:g} s"))
        elif self._ticks > (patience.idle if self._used else patience.head):
            self.close()

    def _count_unsent(self) -> int:
        return len(self._outbox) + self._transport.get_write_buffer_size()

    def _advance(self) -> None:
        """Take the oldest request as far as it can go, and then the next."""
        while not (self._running or self._congested or self._over):
            if self._read_ahead > _READ_AHEAD and len(self._requests) <= 1:
                self._transport.resume_reading()
                self._read_ahead = 0
            try:
                reply = self._handle(self._requests[0]) if self._requests else None
            except Exception as error:
                self._write(error)
                continue
            if not (outcome := reply or (None if self._running else self._parser.problem)):
                return
            self._write(outcome)

    def _handle(self, request: Request) -> Reply | None:
        if not self._handling:
            routed = self._server.route(request)
            if isinstance(routed, Reply):
                return routed
            self._handling = routed
            if not request.complete and request.header(b"expect").lower() == "100-continue":
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n" if request.version == "1.1" else b"")
        if request.complete:
            self._handling.start(self._respond)
            self._running = True
        else:
            self._handling.grow()
        return None

    def _respond(self, outcome: Reply | Exception) -> None:
        self._write(outcome)
        if self._requests or self._read_ahead or self._parser.problem:
            self._advance()

    def _write(self, outcome: Reply | Exception) -> None:
        request = self._requests.popleft() if self._requests else None
        reply = outcome if isinstance(outcome, Reply) else _explained(outcome, request)
        status, headers, body = reply.status, reply.headers, reply.body
        keep = request and request.keep_alive and request.complete and not self._server.leaving
        if not (keep and request and request.version == "1.1"):
            headers += "Connection: keep-alive\r\n" if keep else "Connection: close\r\n"
        head = f"{STATUS_LINES[status]}{headers}Date: {self._server.date}\r\nContent-Length: {len(body)}\r\n\r\n"
        if request and request.method == b"HEAD":
            body = b""
        self._used, self._ticks = True, 0
        if self._transport.is_closing():
            self._give_up()
        elif keep and len(body) <= _SLICE:
            self._transport.write(head.encode() + body)
        else:
            if not keep:
                self._all_read = bool(request and request.complete and not request.keep_alive)
                self._give_up()
                self._transport.resume_reading()
            self._transport.write(head.encode() + body[:_SLICE])
            self._outbox = memoryview(body)[_SLICE:]
            self._write_on()
        self._end_handling()

    def _write_on(self) -> None:
        transport = self._transport
        while self._outbox and not (self._paused or transport.is_closing()):
            transport.write(self._outbox[:_SLICE])
            self._outbox = self._outbox[_SLICE:]
        if self._outbox or transport.is_closing():
            return
        self._outbox, self._congested = b"", self._paused
        if self._all_read:
            transport.close()
        elif self._over and transport.can_write_eof():
            transport.write_eof()

    def _resume(self) -> None:
        self._write_on()
        self._advance()

    def _give_up(self) -> None:
        self._over = True
        self._parser.clear()
        self._end_handling()

    def _end_handling(self) -> None:
        handling, self._handling, self._running = self._handling, None, False
        if handling:
            handling.end()

    # From the transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._server.connections.add(self)

    def data_received(self, data: bytes) -> None:
        if self._over:
            return
        if not (self._parser.in_head or self._congested):
            self._ticks = 0
        self._parser.feed(data)
        if self._running or self._congested:
            # Reading goes on for a while, because that is how a client is seen to leave.
            self._read_ahead += len(data)
            if self._read_ahead > _READ_AHEAD:
                self._transport.pause_reading()
        else:
            self._advance()

    def connection_lost(self, error: Exception | None) -> None:
        self._server.connections.discard(self)
        self._give_up()

    def pause_writing(self) -> None:
        self._paused = self._congested = True

    def resume_writing(self) -> None:
        self._paused = False
        asyncio.get_running_loop().call_soon(self._resume)  # a transport may call this from within a write


def _explained(error: Exception, request: Request | None) -> Reply:
    if not isinstance(error, AstraRayError):
        log.error("a request broke the gateway", exc_info=error)
        error = AstraRayError("the gateway failed; its log says why")
    error.request_id = request_id_from(request.id if request else None)
    return refusal(error)
