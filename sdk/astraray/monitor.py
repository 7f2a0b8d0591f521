"""A daemon's `--metrics` port: /metrics for Prometheus, and /healthz and /readyz for probes.

It answers on the daemon's own event loop. So a source sees consistent state, and a stuck daemon fails its probe.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from http import HTTPStatus
from pathlib import Path
from typing import Any

from astraray import figures
from astraray.errors import InvalidInput
from astraray.links import join_address

log = logging.getLogger(__name__)
Serve = Callable[[Callable[[], None]], Coroutine[Any, Any, None]]
_MOST_BYTES, _MOST_SECONDS, _MOST_VISITORS = 16384, 10, 64
_TEXT = "text/plain; charset=utf-8"


def address_file(state: Path) -> Path:
    """It holds the port's address, for whoever asked for any free one."""
    return state / "metrics"


class Monitor:
    """Without an address it serves nothing, so a daemon need not ask whether it has one."""

    def __init__(self, address: tuple[str, int] | None = None) -> None:
        self.sources: list[figures.Source] = []
        self.obstacle: Callable[[], str] = lambda: ""
        """Says why the daemon is not ready, once it has started. Empty if it is."""
        self.address = address
        self._started = False
        self._visitors: list[asyncio.StreamWriter] = []

    def around(self, serve: Serve, state: Path) -> Serve:
        """The port opens first: a daemon that waits for etcd or for a server is alive, though not ready."""

        async def monitored(ready: Callable[[], None]) -> None:
            def started() -> None:
                self._started = True
                ready()

            address_file(state).unlink(missing_ok=True)
            with contextlib.ExitStack() as stack:
                if self.address:
                    stack.callback((await self._listen(*self.address, state)).close)
                await serve(started)

        return monitored

    async def _listen(self, host: str, port: int, state: Path) -> asyncio.Server:
        try:
            server = await asyncio.start_server(self._visit, host or None, port, limit=_MOST_BYTES)
        except OSError as error:
            raise InvalidInput(f"cannot serve --metrics on {join_address(host, port)}: {error.strerror}") from None
        address = join_address(*server.sockets[0].getsockname()[:2])
        with contextlib.suppress(OSError):  # a full disk must not stop the daemon
            address_file(state).write_text(address)
        log.info("metrics and probes are at http://%s", address)
        return server

    async def _visit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._visitors.append(writer)
        if len(self._visitors) > _MOST_VISITORS:  # idle connections must not lock a probe out
            self._visitors.pop(0).transport.abort()
        try:
            async with asyncio.timeout(_MOST_SECONDS):
                writer.write(self._reply(await reader.readuntil(b"\r\n\r\n")))
                writer.close()
                await writer.wait_closed()
        except (OSError, EOFError, asyncio.LimitOverrunError):
            writer.transport.abort()
        finally:
            with contextlib.suppress(ValueError):
                self._visitors.remove(writer)

    def _reply(self, request: bytes) -> bytes:
        method, _, rest = request.partition(b" ")
        status, kind, body = self._answer(method, rest.partition(b" ")[0].partition(b"?")[0])
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: {kind}\r\n"
            f"Content-Length: {len(body)}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + (b"" if method == b"HEAD" else body)

    def _answer(self, method: bytes, path: bytes) -> tuple[int, str, bytes]:
        if path not in (b"/metrics", b"/healthz", b"/readyz"):
            return 404, _TEXT, b"the routes are /metrics, /healthz and /readyz\n"
        if method not in (b"GET", b"HEAD"):
            return 405, _TEXT, b"use GET\n"
        if path == b"/metrics":
            try:
                sources = self._readiness, *self.sources
                return 200, figures.CONTENT_TYPE, figures.page(it for source in sources for it in source())
            except Exception:
                log.exception("cannot collect the metrics")
                return 500, _TEXT, b"cannot collect the metrics; see the daemon's log\n"
        if path == b"/readyz" and (obstacle := self._obstacle()):
            return 503, _TEXT, f"not ready: {obstacle}\n".encode()
        return 200, _TEXT, b"ok\n"

    def _obstacle(self) -> str:
        return self.obstacle() if self._started else "it is starting"

    def _readiness(self) -> list[figures.Figure]:
        return [figures.readiness(not self._obstacle())]
