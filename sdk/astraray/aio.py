"""The SDK for asyncio: `async with astraray.aio.connect() as fleet`."""

import asyncio
import contextlib
import hashlib
import os
import uuid
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from msgspec.structs import replace

from astraray import deploying, folders, logs, secrets, values
from astraray.artifacts import direct
from astraray.control import Control
from astraray.errors import DeadlineExceeded, InvalidInput, NotFound
from astraray.logs import LogLine
from astraray.manifest import MAX_CLUSTERS, check_name
from astraray.mapping import map_items
from astraray.progress import Progress, silent
from astraray.replies import Reply, Result
from astraray.routing.router import Router, request_id_from
from astraray.routing.tables import SUBSET, Routers
from astraray.secrets import Secret
from astraray.tracing import headers
from astraray.views import AppStatus, Event, Node, NodeTotal, Verification, view
from astraray_proto import api_pb2 as pb

__all__ = ["App", "Fleet", "connect"]

Priority = Literal["live", "batch"]
WAIT = 3600.0
_CANCELS = 4


def connect(fleet: str | os.PathLike[str] | None = None, *, subset: int = SUBSET) -> "Fleet":
    """Connect to a saved fleet, or by a credentials file. The default is `$ASTRARAY_FLEET`, or else the local fleet.

    Of an app with more than `subset` clusters, this process uses a random `subset`.
    """
    return Fleet(fleet, subset=subset)


class Fleet:
    def __init__(self, fleet: str | os.PathLike[str] | None = None, *, subset: int = SUBSET) -> None:
        self._control = Control(fleet)
        self._saved_routes = folders.home() / "routes"
        self._subset = subset
        self._feeds: dict[str, tuple[Routers, asyncio.Task[None]]] = {}
        self._closed = False
        self.name = self._control.name
        self.servers = self._control.credentials.servers

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Hang up. Requests that are still running are cancelled."""
        self._closed = True
        for app in list(self._feeds):
            await self._drop(app)
        await self._control.channels.close()

    def app(self, name: str) -> "App":
        """Return a handle. Whether the app exists shows when it is first used."""
        check_name("app name", name)
        return App(self, name)

    async def deploy(
        self,
        folder: str | os.PathLike[str],
        *,
        wait: bool = True,
        check: bool = True,
        timeout: float = WAIT,
        progress: Progress = silent,
    ) -> "App":
        """Deploy an app's folder, and return when that version serves. `check` first imports the entry point here."""
        bundle = await deploying.prepare_for(self._control, Path(folder), check, progress)
        return await self._launch(bundle, wait, timeout, progress)

    async def _launch(self, bundle: deploying.Bundle, wait: bool, timeout: float, progress: Progress) -> "App":
        app = self.app(bundle.manifest.name)
        version, app.sent = await deploying.submit(self._control, bundle, progress)
        if wait:
            await deploying.settle(self._control, app.name, version, timeout, progress)
        await self._forget_if_unknown(app.name)
        return app

    async def apps(self) -> list[AppStatus]:
        return [view(app, AppStatus) async for app in self._pages("ListApps", "apps", pb.ListRequest())]

    async def nodes(self, *, pool: str = "", state: str = "", after: str = "", limit: int | None = None) -> list[Node]:
        """Return the nodes in order of name, or a page of them. Those of a pool whose servers are away are missing."""
        request = pb.ListRequest(pool=pool, state=state, after=after)
        return [view(node, Node) async for node in self._pages("ListNodes", "nodes", request, limit)]

    async def node_totals(self) -> list[NodeTotal]:
        """Count the nodes by pool and state. It is as quick for a million as for three."""
        return [
            view(total, NodeTotal) for total in (await self._control.ask("CountNodes", pb.CountNodesRequest())).totals
        ]

    async def events(self, app: str | None = None, *, limit: int = 100) -> list[Event]:
        """Return the latest events, oldest first."""
        found: list[Event] = []
        request = pb.ListEventsRequest(app=app or "")
        while len(found) < limit and (request.page or not request.limit):
            request.limit = min(limit - len(found), 1000)
            page = await self._control.ask("ListEvents", request)
            found[:0], request.page = [view(event, Event) for event in page.events], page.earlier
        return found

    async def drain(self, node: str, *, undo: bool = False, wait: bool = True, timeout: float = WAIT) -> Node:
        """Take a node out of use until its agent restarts, and wait until its requests have finished."""
        request = pb.DrainRequest(node=node, undo=undo)
        async with _within(timeout, f"{node} still runs requests"):
            while True:
                state = view(await self._control.ask("Drain", request), Node)
                if undo or not wait or not state.claims:
                    return state
                await asyncio.sleep(0.1)

    async def set_secret(
        self,
        name: str,
        value: str,
        *,
        app: str = "",
        rollout: bool = True,
        wait: bool = True,
        timeout: float = WAIT,
        progress: Progress = silent,
    ) -> dict[str, int]:
        """Store one app's secret, or a shared one. Return the apps that use it, each with the version that has it."""
        versions = await secrets.store(self._control, name, value, app, rollout)
        if wait:
            await secrets.settle(self._control, versions, timeout, progress)
        return versions

    async def secrets(self) -> list[Secret]:
        """Return all about the secrets but their values."""
        return await secrets.listed(self._control)

    async def delete_secret(self, name: str, *, app: str = "") -> None:
        """Remove a secret that no app uses, with its earlier values."""
        await secrets.delete(self._control, name, app)

    async def put(self, path: str | os.PathLike[str], *, keep_days: float = 30, progress: Progress = silent) -> str:
        """Store a file or a folder in the fleet, and return its id."""
        return await direct.put(self._control, Path(path), keep_days, progress)

    async def get(self, artifact: str, path: str | os.PathLike[str], *, progress: Progress = silent) -> Path:
        """Write what was `put` to a path that does not exist yet."""
        return await direct.get(self._control, artifact, Path(path), progress)

    async def throttle(self, scope: str = "", rate: int = 0) -> dict[str, int]:
        """Limit the shard traffic of "fleet", "pool:NAME" or "label:KEY=VALUE", and return all the limits.

        `rate` is in bytes a second, and 0 lifts the limit.
        """
        return await direct.throttles(self._control, scope, rate)

    async def verify(self) -> Verification:
        """Replay every event, and compare the result with the stored state."""
        return view(await self._control.ask("Verify", pb.VerifyRequest(), timeout=WAIT), Verification)

    async def _pages(
        self, method: str, field: str, request: pb.ListRequest, limit: int | None = None
    ) -> AsyncIterator[Any]:
        while limit is None or limit > 0:
            request.limit = min(limit or 1000, 1000)
            page = getattr(await self._control.ask(method, request), field)
            for item in page:
                yield item
            if len(page) < request.limit:
                return
            request.after, limit = page[-1].name, limit and limit - len(page)

    async def _router(self, app: str) -> Router:
        if self._closed:
            raise InvalidInput("this connection to the fleet is closed")
        await self._forget_if_unknown(app)
        if app not in self._feeds:
            control = self._control
            fleet = hashlib.sha256(control.credentials.ca.encode()).hexdigest()[:16]
            saved = self._saved_routes / fleet / app
            routers = Routers(control.channels, control.credentials.ca, saved, control.unreachable, app, self._subset)
            self._feeds[app] = routers, asyncio.create_task(routers.run())
        routers = self._feeds[app][0]
        await routers.loaded.wait()
        return routers.router(app)

    async def _forget_if_unknown(self, app: str) -> None:
        """Ask afresh about an app that wasn't there: it may have been deployed a moment ago."""
        if (feed := self._feeds.get(app)) and feed[0].loaded.is_set() and app not in feed[0].table.apps:
            await self._drop(app)

    async def _drop(self, app: str) -> None:
        _, task = self._feeds.pop(app)
        for _ in range(_CANCELS):  # gRPC can swallow one, and hanging up must never hang
            task.cancel()
            if (await asyncio.wait([task], timeout=0.5))[0]:
                return


class App:
    def __init__(self, fleet: Fleet, name: str) -> None:
        self._fleet = fleet
        self._control = fleet._control
        self.name = name
        self.sent: dict[str, int] = {}
        """After a deploy: how many bytes of "code" and of "runtime" the fleet lacked."""

    async def call(
        self,
        value: Any = None,
        *,
        deadline: float | None = None,
        request_id: str | None = None,
        priority: Priority = "live",
    ) -> Any:
        """Send one value and return the app's. `deadline` is in seconds from now."""
        return (await self.request(value, deadline=deadline, request_id=request_id, priority=priority)).value

    async def request(
        self,
        value: Any = None,
        *,
        deadline: float | None = None,
        request_id: str | None = None,
        priority: Priority = "live",
        traceparent: str = "",
        tracestate: str = "",
    ) -> Reply:
        """Like `call`, but also tell the content type, the request's id, its cluster, its attempts and its times.

        The W3C trace context is by default that of the current OpenTelemetry span, if there is one.
        """
        context = headers.parse(traceparent, tracestate) if traceparent else None
        return await self._send(values.pack(value), deadline, request_id, priority, context)

    def submit(
        self,
        value: Any = None,
        *,
        deadline: float | None = None,
        request_id: str | None = None,
        priority: Priority = "live",
    ) -> "asyncio.Task[Any]":
        """Start a `call`. Cancelling the task cancels the request."""
        return asyncio.create_task(self.call(value, deadline=deadline, request_id=request_id, priority=priority))

    async def map(
        self,
        inputs: Iterable[Any] | AsyncIterable[Any] | Mapping[Any, Any],
        *,
        keyed: bool = False,
        deadline: float | None = None,
        priority: Priority = "batch",
    ) -> AsyncGenerator[Result]:
        """Call the app on each input, lazily, and yield results in order of completion. A failed item stops nothing.

        A result's key is its input's position, or its key in a mapping, or with `keyed` the first of each pair.
        """
        router = await self._fleet._router(self.name)

        async def send(body: bytes) -> Reply:
            return await self._send(body, deadline, None, priority)

        async with contextlib.aclosing(map_items(_items(inputs, keyed), send, lambda: router.chooser.slots)) as results:
            async for result in results:
                yield result

    async def status(self) -> AppStatus:
        return view(await self._control.ask("GetApp", pb.GetAppRequest(app=self.name)), AppStatus)

    def logs(
        self,
        *,
        follow: bool = False,
        version: int | None = None,
        cluster: str | None = None,
        request_id: str | None = None,
        since: float | None = None,
        tail: int | None = None,
    ) -> AsyncGenerator[LogLine]:
        """Yield the last `tail` lines of the app's output, oldest first, and with `follow` each new one.

        `since` is on the clock of `time.time()`. `tail` is 100 by default, or 10,000 with `since` or `request_id`.
        """
        return logs.read(self._control, logs.query(self.name, version, cluster, request_id, since, tail), follow)

    async def scale(
        self,
        clusters: int | None = None,
        *,
        min_clusters: int | None = None,
        max_clusters: int | None = None,
        workers: Mapping[str, int] | None = None,
        wait: bool = True,
        timeout: float = WAIT,
        progress: Progress = silent,
    ) -> AppStatus:
        """Set the number of clusters or its bounds, and of workers in each. It holds until the manifest's changes."""
        if clusters is not None and (min_clusters, max_clusters) != (None, None):
            raise InvalidInput("give either a number of clusters, or a minimum and a maximum")
        low, high = (min_clusters, max_clusters) if clusters is None else (clusters, clusters)
        figures = [figure for figure in (low, high, *(workers or {}).values()) if figure is not None]
        if not figures or not all(0 <= figure <= MAX_CLUSTERS for figure in figures):
            raise InvalidInput(f"give a number of clusters or workers, from 0 to {MAX_CLUSTERS:,}")
        request = pb.ScaleRequest(min_clusters=low, max_clusters=high, workers=workers)
        return await self._change("Scale", request, wait, timeout, progress)

    async def rollback(self, *, wait: bool = True, timeout: float = WAIT, progress: Progress = silent) -> AppStatus:
        """Go back to the version that served before this one."""
        return await self._change("Rollback", pb.RollbackRequest(), wait, timeout, progress)

    async def delete(self, *, wait: bool = True, timeout: float = WAIT) -> None:
        """Remove the app and its versions, once its running requests have finished."""
        await self._control.ask("Delete", pb.DeleteRequest(command_id=uuid.uuid4().hex, app=self.name))
        with contextlib.suppress(NotFound):
            async with _within(timeout, f"{self.name} still runs requests"):
                while wait and (await self.status()).state == "deleting":
                    await asyncio.sleep(0.1)

    async def _change(
        self, method: str, request: pb.ScaleRequest | pb.RollbackRequest, wait: bool, timeout: float, progress: Progress
    ) -> AppStatus:
        request.command_id, request.app = uuid.uuid4().hex, self.name
        accepted = await self._control.ask(method, request)
        if not wait:
            return await self.status()
        return await deploying.settle(self._control, self.name, accepted.version, timeout, progress)

    async def _send(
        self,
        body: bytes,
        deadline: float | None,
        request_id: str | None,
        priority: str,
        context: headers.TraceContext | None = None,
    ) -> Reply:
        id = request_id_from(request_id)
        router = await self._fleet._router(self.name)
        reply = await router.call(body, id, deadline, priority, context or headers.ambient())
        return replace(reply, value=values.unpack(reply.value))


async def _items(inputs: Iterable[Any] | AsyncIterable[Any], keyed: bool) -> AsyncIterator[tuple[Any, Any]]:
    if isinstance(inputs, str | bytes):
        raise InvalidInput("map takes many inputs; for one, use call")
    if isinstance(inputs, Mapping):
        inputs, keyed = inputs.items(), True
    pair: Callable[[int, Any], tuple[Any, Any]] = (lambda _, item: item) if keyed else (lambda at, item: (at, item))
    if isinstance(inputs, AsyncIterable):
        at = 0
        async for item in inputs:
            yield pair(at, item)
            at += 1
    else:
        for at, item in enumerate(inputs):
            yield pair(at, item)


@contextlib.asynccontextmanager
async def _within(timeout: float, state: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(timeout):
            yield
    except TimeoutError:
        raise DeadlineExceeded(f"{state} after {timeout:g} s") from None
