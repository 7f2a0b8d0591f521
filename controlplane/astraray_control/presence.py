"""A server's lease, by which the others know that it lives."""

import asyncio
import contextlib
import logging

import msgspec

from astraray.errors import AstraRayError
from astraray_control.ledger import Ledger
from astraray_control.model.fleet import Server
from astraray_control.store import etcd
from astraray_proto import api_pb2

log = logging.getLogger(__name__)
TTL = 5


class Presence:
    def __init__(self, ledger: Ledger, me: Server) -> None:
        self._ledger = ledger
        self.me = me
        self.lease = 0
        self.healthy = False
        """Whether etcd answered the last renewal."""

    def others(self) -> list[Server]:
        return [server for server in self._ledger.world.root[Server].values() if server.name != self.me.name]

    def directory(self) -> list[api_pb2.Server]:
        return [
            api_pb2.Server(name=server.name, api=server.api, nodes=server.nodes, shards=server.shards)
            for server in (self.me, *self.others())
        ]

    async def renew(self) -> None:
        client = self._ledger.etcd
        try:
            if not (self.lease and await client.renew(self.lease)):
                lease = await client.grant(TTL)
                key = self._ledger.world.root.key(Server, self.me.name)
                _, revision = await client.transact([], [etcd.put(key, msgspec.json.encode(self.me), lease)])
                self.lease = lease
                await self._ledger.mirror.reach(revision)
            self.healthy = True
        except AstraRayError as error:
            if self.healthy or not self.lease:
                log.warning("cannot hold this server's lease: %s", error)
            self.healthy = False

    async def run(self) -> None:
        while True:
            await asyncio.sleep(1 if self.healthy else 0.25)
            await self.renew()

    async def leave(self) -> None:
        """Let the others take over now, not when the lease runs out."""
        with contextlib.suppress(AstraRayError, TimeoutError):
            async with asyncio.timeout(1):
                await self._ledger.etcd.revoke(self.lease)
