"""A server's hold on the root store and its pool's: their mirrored state, and the means to change it."""

import asyncio
import hashlib
import time
from collections.abc import Mapping

from astraray.credentials import token_hash
from astraray.errors import InvalidInput
from astraray_control.gate import Gate
from astraray_control.model.fleet import (
    DEFAULT_POOL,
    Origin,
    Pool,
    PoolCreated,
    Role,
    Server,
    StoreCreated,
    TokenCreated,
)
from astraray_control.model.stores import ORIGIN, POOL_ORIGIN, World
from astraray_control.store import etcd
from astraray_control.store.commits import Store
from astraray_control.store.formats import check_format
from astraray_control.store.mirror import Mirror
from astraray_control.store.state import FORMAT, FORMAT_KEY, Change


class Ledger:
    def __init__(self, client: etcd.Etcd, pool: str = DEFAULT_POOL, pool_client: etcd.Etcd | None = None) -> None:
        self.etcd = client
        self.world = world = World(pool)
        self.gate = Gate(world)
        self.mirror = Mirror(client, [world.root] if pool_client else [world.root, world.pool])
        self.root = Store(client, self.mirror, world.root)
        pool_mirror = Mirror(pool_client, [world.pool], self.mirror) if pool_client else self.mirror
        self.pool = Store(pool_client or client, pool_mirror, world.pool)

    async def follow(self) -> None:
        await asyncio.gather(*(mirror.run() for mirror in {self.mirror, self.pool.mirror}))

    async def close(self) -> None:
        for client in {self.etcd, self.pool.etcd}:
            await client.close()

    async def open(self, ca: bytes, tokens: Mapping[Role, str], by: str, heartbeat: float | None = None) -> None:
        """Found the fleet and the pool, or check that those which are there are ours. `follow` must be running."""
        fingerprint, world = hashlib.sha256(ca).hexdigest(), self.world
        # Agents that outlived a wiped etcd must take its new revisions as newer, hence the clock.
        epoch = int(time.time() * 1000)
        founding = [Change(ORIGIN, StoreCreated(epoch, fingerprint), "the fleet was founded")]
        founding += [
            Change(role, TokenCreated(role, role, token_hash(token)), "the fleet was founded")
            for role, token in tokens.items()
        ]
        await self._open(self.root, founding, by, marked=True)
        _check_ca(world.root[Origin][ORIGIN], fingerprint)
        peer = next((server for server in world.root[Server].values() if server.pool == world.pool.pool), None)
        await self.pool.refresh(Pool, POOL_ORIGIN)
        if peer and peer.name != by and peer.epoch != (world.origin.epoch if world.pool[Pool] else 0):
            raise InvalidInput(f"{peer.name} keeps the pool {peer.pool} in another etcd; give this server the same one")
        founding = [Change(POOL_ORIGIN, PoolCreated(epoch, fingerprint, heartbeat or 1), "the pool was founded")]
        await self._open(self.pool, founding, by, marked=self.pool.etcd is not self.etcd)
        _check_ca(world.origin, fingerprint)
        if heartbeat not in (None, world.origin.heartbeat):
            raise InvalidInput(f"the pool was founded with --heartbeat {world.origin.heartbeat:g}, which cannot change")

    async def _open(self, store: Store, founding: list[Change], by: str, *, marked: bool) -> None:
        """A `marked` store is the first on its etcd, and so writes the format."""
        kind, id = founding[0].event.entity, founding[0].id
        format = str(FORMAT).encode()
        if found := (await store.etcd.get(FORMAT_KEY))[0]:
            check_format(found.value)
        if not (await store.etcd.get(store.state.key(kind, id)))[0]:
            await store.found(founding, by, {FORMAT_KEY: format} if marked else {})
        for key in (FORMAT_KEY, store.state.key(kind, id)):
            if not (record := (await store.etcd.get(key))[0]):
                raise InvalidInput(f"etcd holds a fleet's keys but no {key}; restore it")
            store.mirror.marks[record.key] = format if key == FORMAT_KEY else record.value
            await store.mirror.reach(record.mod_revision, timeout=600)


def _check_ca(origin: Origin | Pool, fingerprint: str) -> None:
    if origin.ca != fingerprint:
        raise InvalidInput("etcd holds a fleet with another CA; give this server a copy of that fleet's keys folder")
