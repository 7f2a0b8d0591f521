"""The public gRPC API: a thin shell around `commands`, `status` and `routes`."""

import asyncio
import contextlib
import functools
import heapq
import itertools
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from astraray.certificates import public_pem
from astraray.errors import AstraRayError, InvalidInput, NotFound, PermissionDenied, Unavailable
from astraray.manifest import Manifest, check_name, parse_manifest, suggest
from astraray.models.addresses import Address
from astraray.routing.tickets import BUILDERS, Bearer, issue_ticket
from astraray.tokens import JOINERS
from astraray_control import audit, commands, fitting, history
from astraray_control.access import ADMINS, CALLERS, DEPLOYERS, Context, caller, filtered
from astraray_control.depot.depot import Depot
from astraray_control.keys import Keys
from astraray_control.ledger import Ledger
from astraray_control.model.apps import App, Model, Runtime, Version, app_topic
from astraray_control.model.clusters import Cluster
from astraray_control.model.fleet import Server, Token
from astraray_control.model.nodes import app_of
from astraray_control.news import Newsroom
from astraray_control.peers import PAGE
from astraray_control.pools import Pools
from astraray_control.presence import Presence
from astraray_control.registrar import certify
from astraray_control.routes import TableBuilder
from astraray_control.scheduling.scheduler import Schedulers
from astraray_control.status import CLUSTERS_SHOWN, app_status
from astraray_control.store.commits import Step
from astraray_control.vault.service import check_secrets
from astraray_proto import api_pb2 as pb
from astraray_proto import api_pb2_grpc
from astraray_proto.internal_pb2 import DrainFor, FitRequest

RULES = {
    "Describe": filtered(CALLERS),
    "GetApp": CALLERS,
    "ListApps": filtered(CALLERS),
    "WatchRoutes": filtered((*CALLERS, "gateway")),
    **dict.fromkeys(["CheckManifest", "PutArtifact", "FindModel", "Deploy", "ListEvents"], filtered(DEPLOYERS)),
    **dict.fromkeys(["Rollback", "Scale", "Delete"], DEPLOYERS),
    **dict.fromkeys(["ListNodes", "CountNodes"], filtered(DEPLOYERS)),
    **dict.fromkeys(["Drain", "Verify"], ADMINS),
    "Join": JOINERS,
}
_NODE_STATES = ("ready", "suspect", "draining", "lost")


@dataclass
class Api(api_pb2_grpc.FleetServicer):
    _ledger: Ledger
    _presence: Presence
    _news: Newsroom
    _pools: Pools
    _schedulers: Schedulers
    _depot: Depot
    _keys: Keys

    def __post_init__(self) -> None:
        self._world = self._ledger.world

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.Description:
        tried, lost = self._schedulers.tried, self._schedulers.lost
        return pb.Description(servers=self._presence.directory(), claims_tried=tried, claims_lost=lost)

    async def CheckManifest(self, request: pb.CheckManifestRequest, context: Context) -> pb.CheckManifestReply:
        await check_secrets(self._ledger, manifest := _parsed(request.manifest))
        reply = await self._fit(manifest, request.platform, {})
        reply.ticket = self._ticket(BUILDERS) if reply.builders else ""
        return reply

    def _ticket(self, app: str) -> str:
        who = caller.get()
        return issue_ticket(self._keys.ticket, app, Bearer(who.grant, who.expires))

    async def _fit(self, manifest: Manifest, preferred: str, platforms: Mapping[str, str]) -> pb.CheckManifestReply:
        allowed = fitting.pools_for(manifest, self._pools.names())
        request = FitRequest(manifest=msgspec.json.encode(manifest), preferred=preferred, platforms=platforms)
        return fitting.settle_fit(manifest, preferred, allowed, await self._pools.ask("Fit", request))

    async def FindModel(self, request: pb.FindModelRequest, context: Context) -> pb.Model:
        versions = (version for version in self._world.root[Version].values() if caller.get().sees(version.app))
        models = (model for version in versions for model in version.models.values())
        found = next((model for model in models if model.pin and model.pin == request.pin), None)
        return pb.Model(artifact=found.artifact, pin=found.pin, size=found.size) if found else pb.Model()

    async def PutArtifact(self, parts: AsyncIterator[pb.ArtifactPart], context: Context) -> pb.Artifact:
        writer = self._depot.shards.writer()
        async for part in parts:
            await asyncio.to_thread(writer.write, part.data)
        return pb.Artifact(id=await asyncio.to_thread(writer.finish))

    async def Deploy(self, request: pb.DeployRequest, context: Context) -> pb.Accepted:
        manifest = _parsed(request.manifest)
        if set(request.runtimes) != set(manifest.variants()) or set(request.models) != set(manifest.models):
            raise InvalidInput(
                'give one runtime for each of the manifest\'s shapes (or for ""), and each of its models'
            )
        told = ((shape, request.runtimes[shape]) for shape in manifest.variants())
        runtimes = {shape: Runtime(it.artifact, it.python[:40], it.ray[:40], it.platform[:40]) for shape, it in told}
        models = {name: Model(it.artifact, it.pin[:2000], it.size) for name, it in sorted(request.models.items())}
        await check_secrets(self._ledger, manifest)
        await self._fit(manifest, "", {shape: runtime.platform for shape, runtime in runtimes.items()})
        await self._depot.copies.secure(Version("", 0, manifest, request.code, runtimes, models).artifacts())
        decide = functools.partial(
            commands.deploy, self._world, manifest, request.code, runtimes, models, trusted=not caller.get().apps
        )
        return await self._command(manifest.name, request.command_id, decide)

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
        replies = list((await self._pools.ask("Drain", DrainFor(drain=request, by=caller.get().name))).values())
        # The pool that knows the node answers. Failing that, one that could not look matters most.
        reply = min(replies, key=lambda reply: (isinstance(reply, AstraRayError), isinstance(reply, NotFound)))
        if isinstance(reply, AstraRayError):
            raise reply
        assert isinstance(reply, pb.Node)
        return reply

    async def GetApp(self, request: pb.GetAppRequest, context: Context) -> pb.AppStatus:
        await self._freshen(request.app)
        status = self._status(commands.find_app(self._world, request.app))
        if not request.brief:
            up = [share.pool for share in status.pools if share.up or share.pool == self._presence.me.pool]
            clusters = [
                it for reply in _answers(await self._pools.ask("GetClusters", request, up)) for it in reply.clusters
            ]
            shown = heapq.nsmallest(CLUSTERS_SHOWN, clusters, key=lambda cluster: cluster.state == "ready")
            status.clusters.extend(sorted(shown, key=lambda it: (-it.version, [m.node for m in it.members[:1]], it.id)))
        return status

    async def _freshen(self, app: str) -> None:
        """See other servers' writes. Without etcd, the last state that we saw is still the truth."""
        if self._presence.in_root.healthy:
            with contextlib.suppress(Unavailable):
                await self._ledger.root.refresh(App, app[:256])

    def _status(self, app: App) -> pb.AppStatus:
        version = self._world.version(app.name, app.version)
        return app_status(app, version, self._news.pools(app), self._news.demand(app.name))

    async def ListApps(self, request: pb.ListRequest, context: Context) -> pb.AppList:
        apps = self._world.root[App]
        seen = (name for name in caller.get().apps or apps if name > request.after and name in apps)
        names = heapq.nsmallest(min(request.limit or PAGE, PAGE), seen)
        return pb.AppList(apps=[self._status(apps[name]) for name in names])

    async def ListNodes(self, request: pb.ListRequest, context: Context) -> pb.NodeList:
        pools = self._pools.names()
        if request.pool and request.pool not in pools:
            raise NotFound(f"there is no pool {request.pool[:60]!r}{suggest(request.pool, pools)}")
        if request.state not in ("", *_NODE_STATES):
            raise InvalidInput(f"a node's state is one of {', '.join(_NODE_STATES)}, not {request.state[:40]!r}")
        replies = await self._pools.ask("ListNodes", request, [request.pool] if request.pool else pools)
        nodes = (node for reply in _answers(replies, needed=bool(request.pool)) for node in reply.nodes)
        page = pb.NodeList(nodes=heapq.nsmallest(min(request.limit or PAGE, PAGE), nodes, key=lambda node: node.name))
        if (who := caller.get()).apps:
            for node in page.nodes:
                node.claims[:] = [claim for claim in node.claims if who.sees(app_of(claim))]
        return page

    async def CountNodes(self, request: pb.CountNodesRequest, context: Context) -> pb.NodeTotals:
        counted = pb.NodeTotals()
        for pool, reply in (await self._pools.ask("CountNodes", request)).items():
            unknown = [pb.NodeTotal(pool=pool, state="unknown")]
            counted.totals.extend(unknown if isinstance(reply, AstraRayError) else reply.totals)
        return counted

    async def ListEvents(self, request: pb.ListEventsRequest, context: Context) -> pb.EventList:
        if request.app:
            check_name("app name", request.app)
            caller.get().check(request.app)
        request.limit, cursors = min(request.limit or 100, PAGE), history.cursors_in(request.page)
        named, stores = request.app, defaultdict[str, list[pb.Event]](list)
        for app in [named] if named else caller.get().apps or [""]:
            request.app = app
            root = await history.latest_events(self._ledger.root, request.app, request.limit, cursors.get(""))
            pools = [reply.events for reply in _answers(await self._pools.ask("ListEvents", request, timeout=20))]
            for event in itertools.chain(root, *pools):
                stores[event.pool].append(event)
        newest_first = (
            sorted(it, key=lambda event: (event.revision, event.key), reverse=True) for it in stores.values()
        )
        page = history.merge(newest_first, request.limit, cursors)
        if named and not page.events and not request.page:
            commands.find_app(self._world, named)
        return page

    async def Verify(self, request: pb.VerifyRequest, context: Context) -> pb.Verification:
        whole = await audit.verify(self._ledger.etcd, "~none")
        for pool, reply in (await self._pools.ask("Verify", request, timeout=3600)).items():
            if isinstance(reply, AstraRayError):
                reply = pb.Verification(problems=[f"pool {pool} was not checked: {reply}"])
            whole.events, whole.keys = whole.events + reply.events, whole.keys + reply.keys
            whole.problems[:] = list(dict.fromkeys([*whole.problems, *reply.problems]))[: audit.MAX_PROBLEMS]
        return whole

    async def Join(self, request: pb.JoinRequest, context: Context) -> pb.JoinReply:
        if not (servers := self._presence.directory(request.pool)):
            pools = self._pools.names()
            hint = suggest(request.pool, pools) or f"; the pools are {', '.join(pools)}"
            raise (Unavailable if request.pool in pools else NotFound)(
                f"no server keeps the pool {request.pool[:60]!r}{hint}"
            )
        certificate = await certify(self._ledger, self._keys, request)
        return pb.JoinReply(certificate=certificate, ticket_key=public_pem(self._keys.ticket), servers=servers)

    async def WatchRoutes(
        self, reports: AsyncIterator[pb.RouterReport], context: Context
    ) -> AsyncIterator[pb.RouteUpdate]:
        first = await anext(reports, None)
        if first is None:
            return
        if first.app:
            caller.get().check(first.app)
            await self._freshen(first.app)
            commands.find_app(self._world, first.app)
        elif caller.get().role != "gateway":
            raise PermissionDenied("only a gateway may watch all apps")
        builder = TableBuilder(first, self._ticket, member=bool(context.peer_identities()))
        topics = [app_topic(first.app)] if first.app else [App.kind, Cluster.kind, Token.kind]
        mirror, waiting = self._ledger.mirror, self._news.waiting

        async def listen() -> None:
            waiting[builder] = _own(first)
            async for report in reports:
                waiting[builder] = _own(report)

        listening = asyncio.create_task(listen())
        try:
            with mirror.watching(Server.kind, *topics) as changed:
                while True:
                    changed.clear()
                    start = time.monotonic()
                    update = builder.update(self._world, mirror.revision, self._pools.positions())
                    cost = time.monotonic() - start
                    if update:
                        yield update
                    await asyncio.sleep(20 * cost)  # a huge app's churn takes at most a twentieth of our time
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(5):
                            await changed.wait()
                    # What we last knew is worth having, but another server may know more.
                    if not self._presence.in_pool.healthy and not changed.is_set() and self._presence.others():
                        raise Unavailable("this server has lost etcd, so its routes may be out of date")
        finally:
            listening.cancel()
            waiting.pop(builder, None)


def _own(report: pb.RouterReport) -> dict[str, int]:
    """Waiting requests make an app grow, so a router may count only those of its own apps."""
    return {app: count for app, count in report.waiting.items() if caller.get().sees(app)}


def _parsed(text: str) -> Manifest:
    manifest = parse_manifest(text)
    caller.get().check(manifest.name)
    for name, model in manifest.models.items():
        Address(name, model, {})  # it refuses a source that holds a credential, which would be stored
    return manifest


def _answers(replies: Mapping[str, Any], *, needed: bool = False) -> list[Any]:
    """A pool that is away hides nothing of the others."""
    for reply in replies.values():
        if isinstance(reply, AstraRayError) and (needed or not isinstance(reply, Unavailable)):
            raise reply
    return [reply for reply in replies.values() if not isinstance(reply, AstraRayError)]
