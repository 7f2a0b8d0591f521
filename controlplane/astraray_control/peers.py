"""What a server answers for its pool: to the other servers, and to its own API."""

import asyncio
import contextlib
import heapq
import time
from collections.abc import AsyncIterator, Collection, Iterable

import grpc
import msgspec

from astraray.channels import Channels
from astraray.links import TICK
from astraray.manifest import Manifest
from astraray_control import audit, commands, history, status
from astraray_control.access import Context
from astraray_control.depot.copies import Copies
from astraray_control.ledger import Ledger
from astraray_control.model.apps import App
from astraray_control.model.nodes import Node
from astraray_control.news import Newsroom
from astraray_control.nodes.resource_server import ResourceServer
from astraray_control.presence import Presence
from astraray_control.providers.offers import Offers
from astraray_control.scheduling.scene import Scene
from astraray_proto import api_pb2 as pb
from astraray_proto import internal_pb2 as internal
from astraray_proto import internal_pb2_grpc

PAGE = 1000


class Peers(internal_pb2_grpc.PeersServicer):
    def __init__(
        self, ledger: Ledger, presence: Presence, news: Newsroom, nodes: ResourceServer, copies: Copies, peers: Channels
    ) -> None:
        self._ledger, self._world = ledger, ledger.world
        self._presence, self._news, self._nodes, self._copies, self._peers = presence, news, nodes, copies, peers
        self.offers = Offers()

    async def WatchNews(self, request: internal.WatchNewsRequest, context: Context) -> AsyncIterator[internal.News]:
        async for news in self._news.tell(request):
            yield news

    async def WatchPool(
        self, request: internal.WatchPoolRequest, context: Context
    ) -> AsyncIterator[internal.PoolRoutes]:
        listings, mirror = self._world.listings, self._ledger.pool.mirror
        changed, whole = set(listings.in_pool(self._world.pool.pool)), True
        listings.followers.append(follower := lambda cluster: changed.add(cluster))
        try:
            # Followers who are sent away come back for the whole list, which an overloaded server can least afford.
            while whole or self._presence.in_pool.healthy or self._news.all_mates_are_ailing():
                if changed or whole:
                    routes = internal.PoolRoutes(epoch=self._world.origin.epoch, revision=mirror.revision, whole=whole)
                    for cluster in changed:
                        if place := listings.place(cluster):
                            routes.added.add(cluster=cluster, node=place.node, address=place.address)
                        else:
                            routes.removed.append(cluster)
                    changed.clear()
                    whole = False
                    yield routes
                    await asyncio.sleep(min(len(routes.added) / 50, 1))  # a flood is cheaper in large messages
                await asyncio.sleep(TICK / 4)
        finally:
            listings.followers.remove(follower)

    async def Copy(self, request: internal.CopyRequest, context: Context) -> internal.CopyReply:
        await self._copies.hold(request.artifacts)
        return internal.CopyReply()

    async def Fit(self, request: internal.FitRequest, context: Context) -> internal.FitReply:
        vacancies, silent, reply = self._world.vacancies, self._news.silent(), internal.FitReply()
        platforms = {shelf.platform for shelf in vacancies.shelves()} | self.offers.platforms()
        ours = sorted(platforms - {request.preferred})
        for shape, manifest in msgspec.json.decode(request.manifest, type=Manifest).variants().items():
            choices = [request.platforms[shape]] if shape in request.platforms else [request.preferred, *ours]
            problems = {platform: self.offers.misfit(vacancies, manifest, platform) for platform in choices}
            if fitting := [platform for platform, problem in problems.items() if not problem]:
                reply.platforms[shape] = fitting[0]
            else:
                present = [platform for platform in choices if platform in platforms]
                reply.problems[shape] = problems[(present or choices)[0]]
        for node in (vacancies.nodes[name] for name in vacancies.builders if name not in silent):
            if not node.draining:
                reply.builders[node.machine.platform].CopyFrom(pb.Route(node=node.name, address=node.machine.address))
        return reply

    async def GetClusters(self, request: pb.GetAppRequest, context: Context) -> pb.AppStatus:
        def scene() -> Scene:
            app = self._world.root[App].get(request.app) or App(request.app)
            return Scene(self._world, app, self._news.silent(), time.time())

        before = scene()
        nodes = {claim.node for cluster in status.clusters_shown(before) for claim in before.members(cluster.id)}
        reports = {claim.claim: claim for report in (await self._reports(nodes)).values() for claim in report.claims}
        now = scene()
        return pb.AppStatus(clusters=[status.cluster_status(now, it, reports) for it in status.clusters_shown(now)])

    async def GetReports(self, request: internal.ReportsRequest, context: Context) -> internal.RelayedReports:
        return internal.RelayedReports(reports=self._nodes.reports(request.nodes))

    async def _reports(self, nodes: Collection[str]) -> dict[str, internal.Report]:
        reports = self._nodes.reports(nodes)

        async def ask(address: str) -> None:
            with contextlib.suppress(grpc.aio.AioRpcError):
                stub = internal_pb2_grpc.PeersStub(self._peers.to(address))
                reports.update((await stub.GetReports(request, timeout=1)).reports)

        if (request := internal.ReportsRequest(nodes=set(nodes) - reports.keys())).nodes:
            await asyncio.gather(*(ask(server.nodes) for server in self._presence.mates()))
        return reports

    async def ListNodes(self, request: pb.ListRequest, context: Context) -> pb.NodeList:
        pool, silent = self._world.pool, self._news.silent()
        nodes, after = pool[Node], request.after
        names: Iterable[str] = [name for name in nodes if name > after]
        if request.state:
            names = (name for name in names if status.node_state(nodes[name], silent) == request.state)
        page = [nodes[name] for name in heapq.nsmallest(min(request.limit or PAGE, PAGE), names)]
        reports = await self._reports([node.name for node in page if node.machine.capacity.gpus])
        now = time.time()
        return pb.NodeList(nodes=[status.node_status(it, pool.pool, silent, now, reports.get(it.name)) for it in page])

    async def CountNodes(self, request: pb.CountNodesRequest, context: Context) -> pb.NodeTotals:
        return pb.NodeTotals(totals=status.node_totals(self._world, self._news.silent()))

    async def ListEvents(self, request: pb.ListEventsRequest, context: Context) -> pb.EventList:
        before = history.cursors_in(request.page).get(self._world.pool.pool)
        return pb.EventList(events=await history.latest_events(self._ledger.pool, request.app, request.limit, before))

    async def Verify(self, request: pb.VerifyRequest, context: Context) -> pb.Verification:
        return await audit.verify(self._ledger.pool.etcd, self._world.pool.pool, root=False)

    async def Drain(self, request: internal.DrainFor, context: Context) -> pb.Node:
        name, store = request.drain.node[:256], self._ledger.pool
        await store.refresh(Node, name)
        await store.execute(lambda: commands.drain(self._world, name, not request.drain.undo), request.by)
        return status.node_status(store.state[Node][name], store.state.pool, self._news.silent(), time.time())
