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
from typing import Any, Generic, TypeVar

import msgspec

from astraray.errors import InvalidInput

LENGTHS = struct.Struct(">II")
MAX_HEADER = 4 * 2**20
BUFFER = 2**20
TICK = 0.25
SILENT_TICKS = 7
_SLICE = 2**18
_encode = msgspec.msgpack.Encoder().encode


class Message(msgspec.Struct, tag_field="t", tag=True, omit_defaults=True, frozen=True):
    """The base of all headers. Readers ignore unknown keys, so a message may gain fields that have defaults."""


M = TypeVar("M")


class Link(Generic[M]):
    """One end of a connection that receives the messages of `decoder`. Any breakage is a `ConnectionError`."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, decoder: "msgspec.msgpack.Decoder[M]"
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._decoder = decoder
        self._outbox: deque[bytes | memoryview] = deque()
        self._pump: asyncio.Task[None] | None = None
        self._quiet = 0

    def tick(self) -> int:
        """Return for how many ticks in a row no byte has arrived.

        Counting ticks, not seconds, keeps a process that was itself paused from blaming its peers.
        """
        self._quiet += 1
        return self._quiet - 1

    @property
    def congested(self) -> bool:
        return bool(self._outbox) or self._writer.transport.get_write_buffer_size() > BUFFER

    @property
    def transport(self) -> asyncio.WriteTransport:
        return self._writer.transport

    def peer_certificate(self) -> Any:
        return self._writer.get_extra_info("peercert")

    async def receive(self, max_body: int = 0) -> tuple[M, bytes]:
        try:
            header_size, body_size = LENGTHS.unpack(await self._reader.readexactly(LENGTHS.size))
            if header_size > MAX_HEADER or body_size > max_body:
                raise ConnectionError(f"a frame of {header_size + body_size:,} bytes is over the limit")
            message = self._decoder.decode(await self._reader.readexactly(header_size))
            self._quiet = 0
            parts = []
            while body_size:
                parts.append(await self._reader.readexactly(min(body_size, _SLICE)))
                body_size -= len(parts[-1])
                self._quiet = 0
            return message, b"".join(parts)
        except asyncio.IncompleteReadError:
            raise ConnectionError("the connection was closed") from None
        except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ConnectionError(str(error) or type(error).__name__) from None

    def send(self, message: Message, body: bytes = b"") -> None:
        """Queue a frame. On a broken link it is dropped, and `receive` tells of the break."""
        if self._writer.is_closing():
            return
        header = _encode(message)
        start = LENGTHS.pack(len(header), len(body)) + header
        if len(body) <= _SLICE and not self._outbox:
            self._writer.write(start + body)
            return
        # Encrypting a large body in one go would stall every other link of this process.
        idle = not self._outbox
        self._outbox.append(start)
        self._outbox.extend(memoryview(body)[at : at + _SLICE] for at in range(0, len(body), _SLICE))
        if idle:
            self._pump = asyncio.create_task(self._empty_outbox())

    async def flush(self) -> None:
        if self._pump:
            await asyncio.wait([self._pump])
        with contextlib.suppress(OSError):
            await self._writer.drain()

    def close(self) -> None:
        """Hang up. Frames that were sent and flushed still arrive."""
        if self._pump:
            self._pump.cancel()
        self._writer.close()

    def abort(self) -> None:
        """Hang up on a peer that would not answer a goodbye."""
        self._writer.transport.abort()

    async def _empty_outbox(self) -> None:
        try:
            while self._outbox and not self._writer.is_closing():
                self._writer.write(self._outbox[0])
                await self._writer.drain()
                await asyncio.sleep(0)
                self._outbox.popleft()
        except OSError:
            self._writer.close()
        finally:
            self._outbox.clear()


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
            streams = await asyncio.open_connection(
                *split_address(address), ssl=tls, server_hostname=identity, limit=BUFFER
            )
    except OSError as error:
        raise ConnectionError(f"{address}: {str(error) or 'no answer'}") from None
    return Link(*streams, decoder)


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

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(converse(Link(reader, writer, decoder)))
        serving.add(task)
        task.add_done_callback(serving.discard)

    try:
        server = await asyncio.start_server(accept, host, port, ssl=tls, limit=BUFFER, backlog=1024)
    except OSError as error:
        raise InvalidInput(f"cannot listen on {join_address(host, port)}: {error.strerror}") from None
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        for task in serving:
            task.cancel()
        await asyncio.gather(*serving, return_exceptions=True)
