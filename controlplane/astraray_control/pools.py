"""How a server reaches the other pools: it asks one server of each, and follows their ready clusters."""

import asyncio
import random
from typing import Any

import grpc
from google.protobuf.message import Message

from astraray.channels import BROKEN, Channels, error_of, honour_cancellation
from astraray.errors import AstraRayError, Unavailable
from astraray_control.indexes.listings import Place
from astraray_control.ledger import Ledger
from astraray_control.model.apps import App, app_topic
from astraray_control.model.clusters import Cluster
from astraray_control.model.fleet import Server
from astraray_control.model.nodes import app_of
from astraray_control.peers import Peers
from astraray_control.presence import Presence
from astraray_control.routes import Position
from astraray_proto.internal_pb2 import PoolRoutes, WatchPoolRequest
from astraray_proto.internal_pb2_grpc import PeersStub


class Pools:
    def __init__(self, ledger: Ledger, presence: Presence, own: Peers, peers: Channels) -> None:
        self._ledger = ledger
        self._presence = presence
        self._own = own
        self._peers = peers
        self._positions: dict[str, Position] = {}

    def names(self) -> list[str]:
        """Those that have a server, or clusters to look after."""
        apps = self._ledger.world.root[App].values()
        busy = {pool for app in apps for pool, part in app.allotments.items() if part.clusters}
        return sorted({self._presence.me.pool, *(server.pool for server in self._presence.others()), *busy})

    def positions(self) -> dict[str, Position]:
        """How far our knowledge of each pool's routes goes."""
        own = self._ledger.world.origin.epoch, self._ledger.pool.mirror.revision
        return {**self._positions, self._presence.me.pool: own}

    async def ask(
        self, method: str, request: Message, pools: list[str] | None = None, timeout: float = 5
    ) -> dict[str, Any]:
        """Return each pool's reply, or else its error."""
        pools = self.names() if pools is None else pools
        replies = await asyncio.gather(*(self._ask(pool, method, request, timeout) for pool in pools))
        return dict(zip(pools, replies, strict=True))

    async def _ask(self, pool: str, method: str, request: Message, timeout: float) -> Any:
        if pool == self._presence.me.pool:
            try:
                return await getattr(self._own, method)(request, None)
            except AstraRayError as error:
                return error
        unreachable = f"no server of pool {pool} answers"
        for address in self._addresses(pool):
            try:
                return await getattr(PeersStub(self._peers.to(address)), method)(request, timeout=timeout)
            except grpc.aio.AioRpcError as failure:
                if failure.code() not in BROKEN:
                    return error_of(failure, unreachable)
        return Unavailable(unreachable)

    def _addresses(self, pool: str) -> list[str]:
        addresses = [server.nodes for server in self._presence.others() if server.pool == pool]
        return random.sample(addresses, len(addresses))

    async def run(self) -> None:
        mirror, followed = self._ledger.mirror, {self._presence.me.pool}
        async with asyncio.TaskGroup() as tasks:
            with mirror.watching(Server.kind) as changed:
                while True:
                    await mirror.next(changed)
                    for pool in {server.pool for server in self._presence.others()} - followed:
                        followed.add(pool)
                        tasks.create_task(self._follow(pool))

    async def _follow(self, pool: str) -> None:
        """What we know of a pool stays while its servers are away, since its clusters go on serving."""
        while True:
            for address in self._addresses(pool):
                call = PeersStub(self._peers.to(address)).WatchPool(WatchPoolRequest())
                try:
                    async for routes in call:
                        if (routes.epoch, routes.revision) < self._positions.get(pool, (0, 0)):
                            break
                        self._take(pool, routes)
                except grpc.aio.AioRpcError:
                    honour_cancellation()
                finally:
                    call.cancel()
            await asyncio.sleep(1)

    def _take(self, pool: str, routes: PoolRoutes) -> None:
        listings, added = self._ledger.world.listings, {route.cluster for route in routes.added}
        removed = set(listings.in_pool(pool)) - added if routes.whole else set(routes.removed)
        for cluster in removed:
            listings.remove(cluster)
        for route in routes.added:
            listings.add(route.cluster, Place(route.node, route.address, pool))
        self._positions[pool] = routes.epoch, routes.revision
        topics = {app_topic(app_of(cluster)) for cluster in added | removed}
        self._ledger.mirror.wake([Cluster.kind, *topics, *[Server.kind] * routes.whole])
