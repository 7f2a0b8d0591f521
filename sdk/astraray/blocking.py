"""The SDK for plain code. Each method runs its twin in `astraray.aio` on a background thread, and has its docs."""

import asyncio
import concurrent.futures
import functools
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import uvloop

from astraray import aio
from astraray.logs import LogLine
from astraray.progress import Progress, silent
from astraray.replies import Result
from astraray.routing.tables import SUBSET

T = TypeVar("T")
P = ParamSpec("P")
_END = object()
_starting = threading.Lock()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="astraray", daemon=True).start()
    return loop


def _start(work: Coroutine[Any, Any, T]) -> "concurrent.futures.Future[T]":
    with _starting:
        return asyncio.run_coroutine_threadsafe(work, _loop())


def _wait(work: Coroutine[Any, Any, T]) -> T:
    future = _start(work)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


def _iterate(items: AsyncGenerator[T]) -> Iterator[T]:
    turn = asyncio.Lock()

    async def advance() -> T | None:
        async with turn:
            return await anext(items, None)

    async def finish() -> None:
        async with turn:
            await items.aclose()

    try:
        while (item := _wait(advance())) is not None:
            yield item
    finally:
        _start(finish())


def _blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def blocking(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _wait(method(self._twin, *args, **kwargs))

    return blocking


def connect(fleet: str | os.PathLike[str] | None = None, *, subset: int = SUBSET) -> "Fleet":
    """Connect to a saved fleet, or by a credentials file. The default is `$ASTRARAY_FLEET`, or else the local fleet.

    The fleet and its apps may be shared between threads.
    """
    return Fleet(fleet, subset=subset)


class Fleet:
    def __init__(self, fleet: str | os.PathLike[str] | None = None, *, subset: int = SUBSET) -> None:
        self._twin = aio.Fleet(fleet, subset=subset)
        self.name = self._twin.name
        self.servers = self._twin.servers

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def app(self, name: str) -> "App":
        """Return a handle. Whether the app exists shows when it is first used."""
        return App(self._twin.app(name))

    def deploy(
        self,
        folder: str | os.PathLike[str],
        *,
        wait: bool = True,
        check: bool = True,
        timeout: float = aio.WAIT,
        progress: Progress = silent,
    ) -> "App":
        """Deploy an app's folder, and return when that version serves. `check` first imports the entry point here."""
        return App(_wait(self._twin.deploy(folder, wait=wait, check=check, timeout=timeout, progress=progress)))

    close = _blocking(aio.Fleet.close)
    apps = _blocking(aio.Fleet.apps)
    nodes = _blocking(aio.Fleet.nodes)
    node_totals = _blocking(aio.Fleet.node_totals)
    events = _blocking(aio.Fleet.events)
    drain = _blocking(aio.Fleet.drain)
    set_secret = _blocking(aio.Fleet.set_secret)
    secrets = _blocking(aio.Fleet.secrets)
    delete_secret = _blocking(aio.Fleet.delete_secret)
    put = _blocking(aio.Fleet.put)
    get = _blocking(aio.Fleet.get)
    throttle = _blocking(aio.Fleet.throttle)
    verify = _blocking(aio.Fleet.verify)


class App:
    def __init__(self, twin: aio.App) -> None:
        self._twin = twin
        self.name = twin.name
        self.sent = twin.sent

    def submit(
        self,
        value: Any = None,
        *,
        deadline: float | None = None,
        request_id: str | None = None,
        priority: aio.Priority = "live",
    ) -> "concurrent.futures.Future[Any]":
        """Start a `call`, which lives only as long as this connection. Cancelling the future cancels the request."""
        return _start(self._twin.call(value, deadline=deadline, request_id=request_id, priority=priority))

    def map(
        self,
        inputs: Iterable[Any] | Mapping[Any, Any],
        *,
        keyed: bool = False,
        deadline: float | None = None,
        priority: aio.Priority = "batch",
    ) -> Iterator[Result]:
        """Call the app on each input, lazily, and yield results in order of completion. A failed item stops nothing.

        A result's key is its input's position, or its key in a mapping, or with `keyed` the first of each pair.
        `inputs` is read on one other thread, so that a slow source holds up no result.
        """
        reader = concurrent.futures.ThreadPoolExecutor(1, "astraray-inputs")

        async def read() -> AsyncIterator[Any]:
            items = iter(inputs)
            while (item := await asyncio.wrap_future(reader.submit(next, items, _END))) is not _END:
                yield item

        at_hand = isinstance(inputs, Mapping | list | tuple | range | str | bytes)
        results = self._twin.map(inputs if at_hand else read(), keyed=keyed, deadline=deadline, priority=priority)
        try:
            yield from _iterate(results)
        finally:
            reader.shutdown(wait=False)

    def logs(
        self,
        *,
        follow: bool = False,
        version: int | None = None,
        cluster: str | None = None,
        request_id: str | None = None,
        since: float | None = None,
        tail: int | None = None,
    ) -> Iterator[LogLine]:
        """Yield the last `tail` lines of the app's output, oldest first, and with `follow` each new one.

        `since` is on the clock of `time.time()`. `tail` is 100 by default, or 10,000 with `since` or `request_id`.
        """
        return _iterate(
            self._twin.logs(
                follow=follow, version=version, cluster=cluster, request_id=request_id, since=since, tail=tail
            )
        )

    call = _blocking(aio.App.call)
    request = _blocking(aio.App.request)
    status = _blocking(aio.App.status)
    scale = _blocking(aio.App.scale)
    rollback = _blocking(aio.App.rollback)
    delete = _blocking(aio.App.delete)
