"""`astraray dashboard`: listen on loopback, and send a browser there."""

import contextlib
import html
import os
import secrets
import sys
import threading
import webbrowser
from collections.abc import AsyncIterator, Iterator

from astraray import aio, folders
from astraray.control import Control
from astraray_control.gateway.http_server import Patience, serve_http
from astraray_ops.dashboard.door import Door
from astraray_ops.dashboard.questions import routes

HOST = "127.0.0.1"


@contextlib.asynccontextmanager
async def serving(fleet: str | os.PathLike[str] | None, port: int = 0) -> AsyncIterator[str]:
    """Yield the link, whose fragment holds the key. Browsers send a fragment to no server."""
    key = secrets.token_urlsafe(32)
    async with contextlib.AsyncExitStack() as stack:
        connection, control = await stack.enter_async_context(aio.connect(fleet)), Control(fleet)
        stack.push_async_callback(control.channels.close)
        door = Door(key, routes(connection, control))
        server = await stack.enter_async_context(serve_http(door, HOST, port, None, Patience()))
        yield f"http://{HOST}:{server.listener.sockets[0].getsockname()[1]}/#key={key}"


def can_browse() -> bool:
    """Without a screen, `webbrowser` would start a text browser in this terminal."""
    return sys.platform == "darwin" or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))


@contextlib.contextmanager
def browsing(link: str) -> Iterator[None]:
    """Every user can read a browser's command line, so it gets a private file that leads to the link."""
    page = folders.home() / f"dashboard-{os.getpid()}.html"
    target = html.escape(link)
    text = f'<!doctype html><meta http-equiv="refresh" content="0;url={target}"><a href="{target}">AstraRay</a>\n'
    folders.write_private(page, text.encode(), durable=False)
    try:
        threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()  # some never return
        yield
    finally:
        page.unlink(missing_ok=True)
