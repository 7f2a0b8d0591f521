"""Framed connections, for the paths where gRPC costs too much: requests, shards, and an agent's talk with its host.

A frame is two big-endian 32-bit lengths, a msgpack map whose key `t` names the message, and a body of raw bytes.
Bodies are never parsed on the way, so a value crosses the agent untouched.
"""

import asyncio
import contextlib
import ssl
import struct
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Generic, TypeVar, cast

import msgspec

from astraray.errors import InvalidInput, Unauthenticated
from astraray.grants import Grant

LENGTHS = struct.Struct(">II")
MAX_HEADER = 4 * 2**20
BUFFER = 2**20
TICK = 0.25
SILENT_TICKS = 7
_SLICE = 2**18
_WORTH_A_WRITE = 2**14
_encode = msgspec.msgpack.Encoder().encode


class Message(msgspec.Struct, tag_field="t", tag=True, omit_defaults=True, frozen=True):
    """The base of all headers. Readers ignore unknown keys, so a message may gain fields that have defaults."""


M = TypeVar("M")


class _Inbox:
    """Bytes as they arrived, from which frames are taken with one copy."""

    def __init__(self) -> None:
        self.size = 0
        self.chunks: deque[bytes] = deque()
        self._at = 0
        """How much of the first chunk has been taken."""

    def take_frame(self, max_body: int) -> tuple[bytes, bytes] | None:
        if self.size < LENGTHS.size:
            return None
        chunks, at = self.chunks, self._at
        while len(chunks[0]) < at + LENGTHS.size:
            chunks[0], at = chunks.popleft()[at:] + chunks[0], 0
        first, self._at = chunks[0], at
        header_size, body_size = LENGTHS.unpack_from(first, at)
        if header_size > MAX_HEADER or body_size > max_body:
            raise ConnectionError(f"a frame of {header_size + body_size:,} bytes is over the limit")
        end = at + LENGTHS.size + header_size + body_size
        if self.size < end - at:
            return None
        self.size -= end - at
        if end <= len(first):
            frame = first[at + LENGTHS.size : end - body_size], first[end - body_size : end]
            self._at = end
        else:
            self._at += LENGTHS.size
            frame = self._gather(header_size), self._gather(body_size)
        if not self.size:
            chunks.clear()
            self._at = 0
        return frame

    def _gather(self, size: int) -> bytes:
        parts = []
        while self._at + size > len(self.chunks[0]):
            parts.append(memoryview(self.chunks.popleft())[self._at :])
            size, self._at = size - len(parts[-1]), 0
        parts.append(memoryview(self.chunks[0])[self._at : self._at + size])
        self._at += size
        return b"".join(parts)


class Link(asyncio.Protocol, Generic[M]):
    """One end of a connection that receives the messages of `decoder`. Any breakage is a `ConnectionError`."""

    transport: asyncio.Transport

    def __init__(
        self, decoder: "msgspec.msgpack.Decoder[M]", connected: Callable[["Link[M]"], object] | None = None
    ) -> None:
        self._decoder = decoder
        self._connected = connected
        self._loop = asyncio.get_running_loop()
        self._quiet = 0
        self._broken = ""
        self._inbox = _Inbox()
        self._reader: asyncio.Future[None] | None = None
        self._handler: tuple[Callable[[M, bytes], bool | None], int] | None = None
        self._paused = False
        self._small: list[bytes] = []
        """Frames of this pass of the event loop, which leave in one write at its end."""
        self._in_turn = False
        """The peer last sent a lone frame, so our next is likely alone too, and leaves at once."""
        self._outbox: deque[bytes | memoryview] = deque()
        self._pump: asyncio.Task[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()
        self._admitted = contextlib.ExitStack()

    def tick(self) -> int:
        """Return for how many ticks in a row no byte has arrived.

        Counting ticks, not seconds, keeps a process that was itself paused from blaming its peers.
        """
        self._quiet += 1
        return self._quiet - 1

    @property
    def congested(self) -> bool:
        return bool(self._outbox) or (not self._writable.is_set() and self.transport.get_write_buffer_size() > BUFFER)

    def peer_certificate(self) -> Any:
        return self._certificate

    async def receive(self, max_body: int = 0) -> tuple[M, bytes]:
        while not (frame := self._next_frame(max_body)):
            await self._read()
        return frame

    async def deliver(self, handle: Callable[[M, bytes], bool | None], max_body: int = 0) -> None:
        """Pass each frame to `handle` as it arrives, with no task switch, until that returns true or raises."""
        self._handler = handle, max_body
        try:
            if not self._handle_frames(handle, max_body):
                await self._read()
        finally:
            self._handler = None

    def send(self, message: Message, body: bytes = b"") -> None:
        """Queue a frame. On a broken link it is dropped, and `receive` tells of the break."""
        header = _encode(message)
        start = LENGTHS.pack(len(header), len(body)) + header
        if len(body) <= _SLICE and not self._outbox:
            self._small += start, body
            if self._in_turn or len(body) > _WORTH_A_WRITE:
                self._in_turn = False
                self._write_small()
            elif len(self._small) == 2:
                self._loop.call_soon(self._write_small)
        elif not self.transport.is_closing():
            # Encrypting a large body in one go would stall every other link of this process.
            if not self._outbox:
                self._write_small()
                self._pump = asyncio.create_task(self._empty_outbox())
            self._outbox.append(start)
            self._outbox.extend(memoryview(body)[at : at + _SLICE] for at in range(0, len(body), _SLICE))

    async def flush(self) -> None:
        self._write_small()
        if self._pump:
            await asyncio.wait([self._pump])
        await (asyncio.sleep(0) if self.transport.is_closing() else self._writable.wait())

    def close(self) -> None:
        """Hang up. Frames that were sent and flushed still arrive."""
        self._write_small()
        if self._pump:
            self._pump.cancel()
        self.transport.close()

    def abort(self) -> None:
        """Hang up on a peer that would not answer a goodbye."""
        self._write_small()
        self.transport.abort()

    def expel(self) -> None:
        """Hang up on a peer whose credential is no longer good, and drop what it has sent."""
        self._broken, self._inbox = "its credential was revoked or has expired", _Inbox()
        self.transport.abort()

    def _next_frame(self, max_body: int) -> tuple[M, bytes] | None:
        if not (frame := self._inbox.take_frame(max_body)):
            return None
        try:
            return self._decoder.decode(frame[0]), frame[1]
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ConnectionError(str(error) or type(error).__name__) from None

    def _handle_frames(self, handle: Callable[[M, bytes], bool | None], max_body: int) -> bool:
        """Return whether `handle` has had enough."""
        first = True
        while self._inbox.size and (frame := self._next_frame(max_body)):
            self._in_turn, first = first and not self._inbox.size, False
            if handle(*frame):
                return True
        return False

    async def _read(self) -> None:
        if self._broken:
            raise ConnectionError(self._broken)
        if self._paused and not self.transport.is_closing():
            self._paused = False
            self.transport.resume_reading()
        self._reader = self._loop.create_future()
        await self._reader

    def _write_small(self) -> None:
        if self._small and not self.transport.is_closing():
            self.transport.write(b"".join(self._small))
        self._small.clear()

    async def _empty_outbox(self) -> None:
        try:
            while self._outbox and not self.transport.is_closing():
                self.transport.write(self._outbox[0])
                await self._writable.wait()
                await asyncio.sleep(0)
                self._outbox.popleft()
        finally:
            self._outbox.clear()

    # From the transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._certificate = transport.get_extra_info("peercert")
        if self._certificate and (revocations := getattr(transport.get_extra_info("sslcontext"), "revocations", None)):
            grant = Grant.among(name for _, name in self._certificate.get("subjectAltName", ()))
            try:
                self._admitted.enter_context(revocations.admitting(grant, self.expel))
            except Unauthenticated:
                self.expel()
                return
        if self._connected:
            self._connected(self)

    def data_received(self, data: bytes) -> None:
        if self._broken:
            return
        self._quiet = 0
        self._inbox.chunks.append(data)
        self._inbox.size += len(data)
        if self._reader and not self._reader.done():
            try:
                if not self._handler or self._handle_frames(*self._handler):
                    self._reader.set_result(None)
            except Exception as error:
                self._reader.set_exception(error)
        elif self._inbox.size > 2 * BUFFER and not self._paused:
            self._paused = True
            self.transport.pause_reading()

    def connection_lost(self, error: Exception | None) -> None:
        self._broken = self._broken or ((str(error) or type(error).__name__) if error else "the connection was closed")
        self._admitted.close()
        self._writable.set()
        if self._reader and not self._reader.done():
            self._reader.set_exception(ConnectionError(self._broken))

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def dial(
    address: str, tls: ssl.SSLContext, identity: str, decoder: "msgspec.msgpack.Decoder[M]", timeout: float = 5
) -> Link[M]:
    """Connect to whoever holds the fleet's certificate for `identity`."""
    try:
        async with asyncio.timeout(timeout):
            _, link = await asyncio.get_running_loop().create_connection(
                lambda: Link(decoder), *split_address(address), ssl=tls, server_hostname=identity
            )
    except OSError as error:
        raise ConnectionError(f"{address}: {str(error) or 'no answer'}") from None
    return link


@contextlib.asynccontextmanager
async def listen(
    host: str,
    port: int,
    tls: ssl.SSLContext,
    decoder: "msgspec.msgpack.Decoder[M]",
    serve: Callable[[Link[M]], Awaitable[None]],
) -> AsyncIterator[int]:
    """Serve links until the context is left, and yield the port."""
    serving: set[asyncio.Task[None]] = set()

    async def converse(link: Link[M]) -> None:
        with contextlib.closing(link), contextlib.suppress(OSError):
            await serve(link)

    def accept(link: Link[M]) -> None:
        task = asyncio.create_task(converse(link))
        serving.add(task)
        task.add_done_callback(serving.discard)

    try:
        loop = asyncio.get_running_loop()
        server = await loop.create_server(lambda: Link(decoder, accept), host, port, ssl=tls, backlog=1024)
    except OSError as error:
        raise InvalidInput(f"cannot listen on {join_address(host, port)}: {error.strerror}") from None
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        for task in serving:
            task.cancel()
        await asyncio.gather(*serving, return_exceptions=True)
