"""A router's copy of the routing table, kept current from a server and saved for when there is none."""

import asyncio
import contextlib
import logging
import random
import secrets
from pathlib import Path

import grpc
from google.protobuf.message import DecodeError

from astraray import tls
from astraray.channels import Channels, error_of, honour_cancellation
from astraray.errors import AstraRayError, NotFound, PermissionDenied, Unauthenticated, Unavailable
from astraray.folders import write_private
from astraray.links import TICK, Link, dial
from astraray.manifest import suggest
from astraray.routing.messages import FROM_AGENT, FromAgent
from astraray.routing.router import Router
from astraray_proto import api_pb2_grpc
from astraray_proto.api_pb2 import AppRoutes, Callers, Position, Route, RouterReport, RouteUpdate

log = logging.getLogger(__name__)
SUBSET = 512


class Table:
    def __init__(self) -> None:
        self.apps: dict[str, AppRoutes] = {}
        self.callers: dict[str, tuple[tuple[str, ...], float]] = {}
        """By a token's hash: the apps that it is limited to, if any, and when it expires, or 0."""
        self.servers: list[str] = []
        self.position = (0, 0)
        self.pools: dict[str, Position] = {}

    def apply(self, update: RouteUpdate) -> set[str] | None:
        """Return the apps that changed, or None if the update is older than the table and was ignored."""
        if (update.epoch, update.revision) < self.position:
            return None
        self.position = update.epoch, update.revision
        self.servers = list(update.servers)
        if update.HasField("callers"):
            self.callers = {hash: (tuple(it.apps), it.expires) for hash, it in update.callers.tokens.items()}
        changed = set(self.apps if update.whole else update.removed_apps)
        dropped = {app: self.apps.pop(app, AppRoutes()) for app in changed}
        for pool, position in update.pools.items():
            self.pools[pool] = Position(epoch=position.epoch, revision=position.revision)
        for change in update.apps:
            removed = set(change.removed)
            before = list(self.apps.get(change.app, AppRoutes()).added)
            # Of a pool that this server knows less about than we do, we keep what we have.
            before += (route for route in dropped.get(change.app, AppRoutes()).added if route.pool not in update.pools)
            routes = self.apps[change.app] = AppRoutes()
            routes.CopyFrom(change)
            routes.ClearField("removed")
            routes.added.extend(route for route in before if route.cluster not in removed)
        return changed | {change.app for change in update.apps}

    def whole(self) -> RouteUpdate:
        epoch, revision = self.position
        apps = self.apps.values()
        callers = {hash: Callers.Terms(apps=only, expires=end) for hash, (only, end) in self.callers.items()}
        return RouteUpdate(
            epoch=epoch,
            revision=revision,
            whole=True,
            apps=apps,
            callers=Callers(tokens=callers),
            servers=self.servers,
            pools=self.pools,
        )


class Routers:
    """The routers of one app, or of all if `app` is empty, and the stream that feeds them."""

    def __init__(
        self, channels: Channels, ca: str, saved: Path, unreachable: str, app: str = "", subset: int = SUBSET
    ) -> None:
        self.table = Table()
        self.loaded = asyncio.Event()
        """Set once a server has answered, or none has and the saved table has been tried."""
        self._channels = channels
        self._context = tls.client_context(ca)
        self._saved = saved
        self._unreachable = unreachable
        self._hello = RouterReport(app=app, subset=subset, seed=secrets.token_hex(8))
        self._routers: dict[str, Router] = {}
        self._problem: AstraRayError | None = Unavailable(unreachable)
        self._unsaved = asyncio.Event()
        self._tasks = asyncio.TaskGroup()

    def router(self, app: str) -> Router:
        if app not in self.table.apps:
            if self._problem:
                raise AstraRayError.from_dict(self._problem.to_dict())
            raise NotFound(f"there is no app {app[:60]!r}{suggest(app, list(self.table.apps))}")
        if app not in self._routers:
            self._routers[app] = Router(app, self._dial)
            self._tell(app)
            self._tasks.create_task(self._routers[app].run())
        return self._routers[app]

    async def run(self) -> None:
        """A gateway's raises if the fleet refuses it."""
        async with self._tasks:
            self._tasks.create_task(self._keep_saving())
            untried = len(self._channels.addresses)
            while True:
                channel = self._channels.current
                try:
                    await self._watch(channel)
                except grpc.aio.AioRpcError as failure:
                    honour_cancellation()
                    if failure.code() is grpc.StatusCode.INTERNAL and "from Core" in (failure.details() or ""):
                        await asyncio.sleep(0.01)
                        continue  # our write raced with the call's end, and gRPC lost the status
                    error = error_of(failure, self._unreachable)
                    if isinstance(error, NotFound):  # it was deleted while we were away
                        self._take(
                            RouteUpdate(epoch=self.table.position[0], revision=self.table.position[1], whole=True)
                        )
                    if isinstance(error, Unauthenticated | PermissionDenied):
                        self._shut_out(error)
                    if self._problem:
                        self._problem = error
                    untried = untried - 1 if isinstance(error, Unavailable) else 0
                self._channels.failed(channel)
                if untried <= 0:
                    if not self.loaded.is_set() and isinstance(self._problem, Unavailable):
                        self._load()
                    self.loaded.set()
                    await asyncio.sleep(random.uniform(0.1, 0.4))

    async def _watch(self, channel: grpc.aio.Channel) -> None:
        call = api_pb2_grpc.FleetStub(channel).WatchRoutes()
        reporting = asyncio.create_task(self._report(call))
        try:
            async for update in call:
                self._problem = None
                if not self._take(update):
                    return
                self.loaded.set()
                self._unsaved.set()
        finally:
            call.cancel()
            reporting.cancel()

    async def _report(self, call: "grpc.aio.StreamStreamCall[RouterReport, RouteUpdate]") -> None:
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            hello = RouterReport(pools=self.table.pools)
            hello.MergeFrom(self._hello)
            await call.write(hello)
            told: dict[str, int] = {}
            while True:
                waiting = {app: count for app, router in self._routers.items() if (count := router.take_waiting())}
                if waiting != told:
                    await call.write(RouterReport(waiting=waiting))
                    told = waiting
                await asyncio.sleep(TICK)

    def _take(self, update: RouteUpdate) -> bool:
        changed = self.table.apply(update)
        self._channels.learn(self.table.servers)
        for app in self._routers.keys() & (changed or ()):
            self._tell(app)
        return changed is not None

    def _tell(self, app: str) -> None:
        # A client should hear that no fleet is running. A gateway may merely have started before its servers.
        self._routers[app].unconfirmed = self._unreachable if self._problem and self._hello.app else ""
        self._routers[app].follow(self.table.apps.get(app))

    def _shut_out(self, error: AstraRayError) -> None:
        """Our tickets are void too, so requests are told why, not left to wait for a cluster."""
        if not self._hello.app:
            raise error
        self.table, self._problem = Table(), error
        self._unsaved.clear()
        with contextlib.suppress(OSError):
            self._saved.unlink()
        for router in self._routers.values():
            router.follow(AppRoutes(closed=str(error)), type(error))

    def _load(self) -> None:
        with contextlib.suppress(OSError, DecodeError):
            self._take(RouteUpdate.FromString(self._saved.read_bytes()))

    async def _keep_saving(self) -> None:
        while True:
            await self._unsaved.wait()
            self._unsaved.clear()
            try:
                await asyncio.to_thread(write_private, self._saved, self.table.whole().SerializeToString())
            except OSError as error:
                log.warning("cannot save the routing table in %s: %s", self._saved, error)
            await asyncio.sleep(TICK)

    async def _dial(self, route: Route) -> Link[FromAgent]:
        return await dial(route.address, self._context, tls.node_identity(route.node), FROM_AGENT)
