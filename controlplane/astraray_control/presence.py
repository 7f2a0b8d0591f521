"""A server's leases, by which the others know that it lives: one in the root store, and one in its pool's."""

import asyncio
import contextlib
import logging

import msgspec

from astraray.errors import AstraRayError
from astraray_control.ledger import Ledger
from astraray_control.model.fleet import Seat, Server
from astraray_control.store import etcd
from astraray_control.store.commits import Store
from astraray_control.store.state import Entity
from astraray_proto import api_pb2

log = logging.getLogger(__name__)
TTL = 5


class Lease:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._renewed = False
        self.id = 0

    @property
    def healthy(self) -> bool:
        """Whether etcd answered the last renewal, and our copy of it is current."""
        return self._renewed and self._store.mirror.synced.is_set()

    async def renew(self, name: str, mark: Entity) -> None:
        client = self._store.etcd
        try:
            if not (self.id and await client.renew(self.id, TTL - 0.5)):
                lease = await client.grant(TTL)
                key = self._store.state.key(type(mark), name)
                _, revision = await client.transact([], [etcd.put(key, msgspec.json.encode(mark), lease)])
                self.id = lease
                await self._store.mirror.reach(revision)
            self._renewed = True
        except AstraRayError as error:
            if self._renewed or not self.id:
                log.warning("cannot hold this server's lease: %s", error)
            self._renewed = False

    async def keep(self, name: str, mark: Entity) -> None:
        while True:
            await asyncio.sleep(1 if self._renewed else 0.25)
            await self.renew(name, mark)

    async def give_up(self) -> None:
        with contextlib.suppress(AstraRayError, TimeoutError):
            async with asyncio.timeout(1):
                await self._store.etcd.revoke(self.id)


class Presence:
    def __init__(self, ledger: Ledger, me: Server) -> None:
        self._world = ledger.world
        self.me = me
        self.in_root, self.in_pool = Lease(ledger.root), Lease(ledger.pool)
        self._marks: dict[Lease, Entity] = {self.in_root: me, self.in_pool: Seat(me.api, me.nodes, me.shards)}

    @property
    def healthy(self) -> bool:
        return self.in_root.healthy and self.in_pool.healthy

    def others(self) -> list[Server]:
        """Of all pools."""
        return [server for server in self._world.root[Server].values() if server.name != self.me.name]

    def mates(self) -> list[Server]:
        """The other servers of this pool."""
        seats = self._world.pool[Seat].items()
        me = self.me
        return [Server(name, it.api, it.nodes, it.shards, me.pool, me.epoch) for name, it in seats if name != me.name]

    def directory(self, pool: str = "") -> list[api_pb2.Server]:
        """The servers of one pool or of all, this one first."""
        servers = (self.me, *(self.mates() if pool == self.me.pool else self.others()))
        return [
            api_pb2.Server(name=it.name, api=it.api, nodes=it.nodes, shards=it.shards, pool=it.pool)
            for it in servers
            if pool in ("", it.pool)
        ]

    async def renew(self) -> None:
        await asyncio.gather(*(lease.renew(self.me.name, mark) for lease, mark in self._marks.items()))

    async def run(self) -> None:
        await asyncio.gather(*(lease.keep(self.me.name, mark) for lease, mark in self._marks.items()))

    async def leave(self) -> None:
        """Let the others take over now, not when the leases run out."""
        await asyncio.gather(*(lease.give_up() for lease in self._marks))
