"""The public gRPC API: a thin shell around `commands`, `status` and `routes`."""

import asyncio
import contextlib
import functools
import heapq
import re
import time
from collections.abc import AsyncIterator, Callable, Iterable

from astraray import tls
from astraray.artifacts.shards import ShardStore
from astraray.certificates import load_public_key, public_pem
from astraray.errors import InvalidInput, PermissionDenied, Unavailable
from astraray.manifest import check_name, parse_manifest
from astraray.routing.tickets import issue_ticket
from astraray_control import commands, history
from astraray_control.access import Context, caller
from astraray_control.depot.copies import Copies
from astraray_control.keys import Keys
from astraray_control.ledger import Ledger
from astraray_control.model.apps import App, Runtime, app_topic
from astraray_control.model.clusters import Cluster
from astraray_control.model.fleet import Server, Token
from astraray_control.model.nodes import Node
from astraray_control.news import Newsroom
from astraray_control.presence import Presence
from astraray_control.routes import TICKET_RENEWAL, TableBuilder
from astraray_control.scheduling.placement import check_fit
from astraray_control.scheduling.plan import Scene
from astraray_control.status import app_status, node_status
from astraray_control.store.commits import Step
from astraray_proto import api_pb2 as pb
from astraray_proto import api_pb2_grpc

_FOR_ADMINS = """Describe CheckManifest PutArtifact Deploy Rollback Scale Delete Drain GetApp ListApps ListNodes
    ListEvents Verify"""
RULES = {
    **dict.fromkeys(_FOR_ADMINS.split(), ("admin",)),
    "Join": ("node", "gateway"),
    "WatchRoutes": ("admin", "gateway"),
}
_PAGE = 1000
_HOST = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?(\.[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?){0,7}")


class Api(api_pb2_grpc.FleetServicer):
    def __init__(
        self, ledger: Ledger, presence: Presence, news: Newsroom, copies: Copies, shards: ShardStore, keys: Keys
    ) -> None:
        self._ledger = ledger
        self._world = ledger.world
        self._presence = presence
        self._news = news
        self._copies = copies
        self._shards = shards
        self._keys = keys

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.Description:
        return pb.Description(servers=self._presence.directory())

    async def CheckManifest(self, request: pb.CheckManifestRequest, context: Context) -> pb.CheckManifestReply:
        check_fit(self._world.pool[Node].values(), parse_manifest(request.manifest), request.platform)
        return pb.CheckManifestReply()

    async def PutArtifact(self, parts: AsyncIterator[pb.ArtifactPart], context: Context) -> pb.Artifact:
        writer = self._shards.writer()
        async for part in parts:
            await asyncio.to_thread(writer.write, part.data)
        return pb.Artifact(id=await asyncio.to_thread(writer.finish))

    async def Deploy(self, request: pb.DeployRequest, context: Context) -> pb.Accepted:
        manifest, told = parse_manifest(request.manifest), request.runtimes[""]
        runtime = Runtime(told.artifact, told.python[:40], told.ray[:40], told.platform[:40])
        check_fit(self._world.pool[Node].values(), manifest, runtime.platform)
        await self._copies.secure([request.code, runtime.artifact])
        return await self._command(
            manifest.name,
            request.command_id,
            lambda id: commands.deploy(self._world, manifest, request.code, runtime, id),
        )

    async def Rollback(self, request: pb.RollbackRequest, context: Context) -> pb.Accepted:
        decide = functools.partial(commands.rollback, self._world, request.app)
        return await self._command(request.app, request.command_id, decide)

    async def Scale(self, request: pb.ScaleRequest, context: Context) -> pb.Accepted:
        low = request.min_clusters if request.HasField("min_clusters") else None
        high = request.max_clusters if request.HasField("max_clusters") else None
        decide = functools.partial(commands.scale, self._world, request.app, low, high, request.workers)
        return await self._command(request.app, request.command_id, decide)

    async def Delete(self, request: pb.DeleteRequest, context: Context) -> pb.Accepted:
        decide = functools.partial(commands.delete, self._world, request.app)
        return await self._command(request.app, request.command_id, decide)

    async def _command(self, name: str, id: str, decide: Callable[[str], Step]) -> pb.Accepted:
        check_name("app name", name)
        if len(id) > 64:
            raise InvalidInput("a command id may be at most 64 characters long")

        def app() -> App:
            return self._world.root[App].get(name) or App(name)

        await self._ledger.root.refresh(App, name)
        await self._ledger.root.execute(lambda: [] if id in dict(app().commands) else decide(id), caller.get().name)
        return pb.Accepted(version=dict(app().commands).get(id, app().version))

    async def Drain(self, request: pb.DrainRequest, context: Context) -> pb.Node:
        name = request.node[:256]
        await self._ledger.pool.refresh(Node, name)
        await self._ledger.pool.execute(lambda: commands.drain(self._world, name, not request.undo), caller.get().name)
        return node_status(self._world.pool[Node][name], self._world.pool.pool, self._news.silent())

    async def GetApp(self, request: pb.GetAppRequest, context: Context) -> pb.AppStatus:
        await self._freshen(request.app)
        app = commands.find_app(self._world, request.app)
        return app_status(self._scene(app), self._news.demand(app.name), self._news.claims())

    async def _freshen(self, app: str) -> None:
        """See other servers' writes. Without etcd, the last state that we saw is still the truth."""
        if self._presence.healthy:
            with contextlib.suppress(Unavailable):
                await self._ledger.root.refresh(App, app[:256])

    def _scene(self, app: App) -> Scene:
        return Scene(self._world, app, self._news.silent(), time.time())

    async def ListApps(self, request: pb.ListRequest, context: Context) -> pb.AppList:
        apps = self._world.root[App]
        return pb.AppList(
            apps=[app_status(self._scene(apps[name]), self._news.demand(name), None) for name in _page(apps, request)]
        )

    async def ListNodes(self, request: pb.ListRequest, context: Context) -> pb.NodeList:
        pool, silent = self._world.pool, self._news.silent()
        return pb.NodeList(
            nodes=[node_status(pool[Node][name], pool.pool, silent) for name in _page(pool[Node], request)]
        )

    async def ListEvents(self, request: pb.ListEventsRequest, context: Context) -> pb.EventList:
        if request.app:
            check_name("app name", request.app)
        limit = min(request.limit or 100, _PAGE)
        events = await history.list_events(self._ledger.etcd, request.app, limit, request.before)
        if request.app and not events and not request.before:
            commands.find_app(self._world, request.app)
        return pb.EventList(events=events)

    async def Verify(self, request: pb.VerifyRequest, context: Context) -> pb.Verification:
        return await history.verify(self._ledger.etcd)

    async def Join(self, request: pb.JoinRequest, context: Context) -> pb.JoinReply:
        if (caller.get().role == "node") != bool(request.node):
            raise PermissionDenied("an agent joins with node.json, and a gateway with gateway.json")
        if request.node and not _HOST.fullmatch(request.node):
            raise InvalidInput(f"node name {request.node[:80]!r} must be like a host name: a-z, 0-9, '-' and '.'")
        for host in request.hosts:
            if not re.fullmatch(r"[A-Za-z0-9.:-]{1,253}", host) or host.lower().rstrip(".").endswith(".astraray"):
                raise InvalidInput(f"{host[:80]!r} cannot be a gateway's host")
        names = [tls.node_identity(request.node)] if request.node else [tls.GATEWAY, *request.hosts]
        return pb.JoinReply(
            certificate=self._keys.fleet.sign(load_public_key(request.public_key), names),
            ticket_key=public_pem(self._keys.ticket),
            servers=self._presence.directory(),
        )

    async def WatchRoutes(
        self, reports: AsyncIterator[pb.RouterReport], context: Context
    ) -> AsyncIterator[pb.RouteUpdate]:
        first = await anext(reports, None)
        if first is None:
            return
        if first.app:
            await self._freshen(first.app)
            commands.find_app(self._world, first.app)
        elif caller.get().role != "gateway":
            raise PermissionDenied("only a gateway may watch all apps")
        builder = TableBuilder(first.app, first.subset, first.seed, functools.partial(issue_ticket, self._keys.ticket))
        topics = [app_topic(first.app)] if first.app else [App.kind, Cluster.kind, Token.kind]
        mirror, waiting = self._ledger.mirror, self._news.waiting
        if not mirror.synced.is_set():
            raise Unavailable("this server has lost etcd, so its routes may be out of date")

        async def listen() -> None:
            waiting[builder] = first.waiting
            async for report in reports:
                waiting[builder] = report.waiting

        listening = asyncio.create_task(listen())
        try:
            with mirror.watching(Server.kind, *topics) as changed:
                while True:
                    await mirror.next(changed, TICKET_RENEWAL / 4)
                    start = time.monotonic()
                    update = builder.update(self._world, mirror.revision)
                    cost = time.monotonic() - start
                    if update:
                        yield update
                    await asyncio.sleep(10 * cost)  # a huge app's churn takes at most a tenth of our time
        finally:
            listening.cancel()
            waiting.pop(builder, None)


def _page(names: Iterable[str], request: pb.ListRequest) -> list[str]:
    return heapq.nsmallest(min(request.limit or _PAGE, _PAGE), (name for name in names if name > request.after))
