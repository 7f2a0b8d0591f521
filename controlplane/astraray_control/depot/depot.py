"""A server's shard port, and its duties towards artifacts."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import msgspec

from astraray import folders, tls
from astraray.artifacts import transfer
from astraray.artifacts.orders import Done, Keep, Order, Throttles, check_throttle
from astraray.artifacts.peer import identity_of
from astraray.artifacts.shards import LEASE, ShardStore
from astraray.channels import Channels
from astraray.errors import AstraRayError, PermissionDenied
from astraray.links import Link, listen
from astraray.sizes import format_size
from astraray_control.access import by_token
from astraray_control.depot.collection import collect
from astraray_control.depot.copies import Copies
from astraray_control.depot.hub import Heard, Hub
from astraray_control.keys import Keys
from astraray_control.ledger import Ledger
from astraray_control.model.deposits import Deposit, Deposited, DepositExpired
from astraray_control.model.throttles import Throttle, ThrottleLifted, ThrottleSet
from astraray_control.presence import Presence
from astraray_control.store.state import Change

log = logging.getLogger(__name__)
_VISITORS: "msgspec.msgpack.Decoder[Any]" = msgspec.msgpack.Decoder(transfer.Question | Order | Heard)
_GREETING_SECONDS = 15
_COLLECT_EVERY = 600


class Depot:
    def __init__(
        self, state: Path, keys: Keys, identity: tls.Identity, ledger: Ledger, presence: Presence, peers: Channels
    ) -> None:
        self._identity = identity
        self._ledger = ledger
        self._presence = presence
        self._uploads: list[float] = []
        """When each of the open uploads began."""
        self.shards = ShardStore(state / "shards", durable=True)
        context = tls.client_context(keys.fleet.pem.decode(), identity)
        self.copies = Copies(ledger, presence, transfer.Sources(self.shards, context), peers)
        self._hub = Hub(presence.me.shards, self.shards, context, self._others, self._throttles)

    @contextlib.asynccontextmanager
    async def running(self, host: str, port: int) -> AsyncIterator[None]:
        door = listen(host, port, tls.server_context(self._identity), _VISITORS, self._serve)
        async with self._hub.running(), door, asyncio.TaskGroup() as tasks:
            duties = [tasks.create_task(self.copies.repair()), tasks.create_task(self._keep_collecting())]
            yield
            for duty in duties:
                duty.cancel()

    async def collect(self, now: float) -> None:
        """End the deposits that have run out, and free what nothing names."""
        root = self._ledger.world.root
        ended = [deposit.artifact for deposit in root[Deposit].values() if deposit.until <= now]
        # One that is renewed meanwhile must not be ended, so each is decided afresh.
        for artifact in ended:

            def expire(artifact: str = artifact) -> list[Change]:
                due = artifact in root[Deposit] and root[Deposit][artifact].until <= now
                return [Change(artifact, DepositExpired(), "its time ran out")] if due else []

            await self._ledger.root.execute(expire, self._presence.me.name)
        kept = self.copies.kept()
        self._hub.tracker.forget_idle(kept)
        if freed := await asyncio.to_thread(collect, self.shards, kept, min([now, *self._uploads])):
            log.info("collected %s of artifacts that nothing names", format_size(freed))

    async def _keep_collecting(self) -> None:
        if self.shards.folder.resolve() == (folders.cache() / "shards").resolve():
            return  # `astraray run` lends its server the client's cache
        # A server that was started on an empty etcd by mistake must leave time to notice.
        await asyncio.sleep(LEASE)
        while True:
            try:
                if self._presence.healthy and self._ledger.mirror.synced.is_set():
                    await self.collect(time.time())
            except (AstraRayError, OSError) as error:
                log.warning("cannot collect artifacts: %s", error)
            await asyncio.sleep(_COLLECT_EVERY)

    def _others(self) -> list[str]:
        return [server.shards for server in self._presence.others()]

    def _throttles(self) -> dict[str, int]:
        return {scope: throttle.rate for scope, throttle in self._ledger.world.root[Throttle].items()}

    async def _serve(self, link: Link[Any]) -> None:
        async with transfer.refusing(link):
            async with asyncio.timeout(_GREETING_SECONDS):
                first, _ = await link.receive()
            match first:
                case transfer.Hello() if identity_of(link) == tls.SERVER:
                    await transfer.answer(link, self.shards, writer=False)
                case transfer.Hello(token):
                    self._admin(token)
                    self._uploads.append(began := time.time())
                    try:
                        await transfer.answer(link, self.shards, writer=True)
                    finally:
                        self._uploads.remove(began)
                case Throttles(token, scope, rate):
                    await self._throttle(self._admin(token), scope, rate)
                    link.send(Done(self._throttles()))
                case Keep(token, artifact, seconds):
                    await self._keep(self._admin(token), artifact, seconds)
                    link.send(Done())
                case _:
                    await self._hub.serve(link, first)

    def _admin(self, token: str) -> str:
        caller = by_token(self._ledger.world, token)
        if caller.role != "admin":
            raise PermissionDenied("only an admin's token may send or fetch artifacts, or see and set throttles")
        return caller.name

    async def _throttle(self, by: str, scope: str, rate: int) -> None:
        def decide() -> list[Change]:
            if self._throttles().get(scope, 0) == rate:
                return []
            if rate:
                return [Change(scope, ThrottleSet(scope, rate), f"shards may move at {rate / 1e6:g} MB/s")]
            return [Change(scope, ThrottleLifted(), "the throttle was lifted")]

        if scope:
            check_throttle(scope, rate)
            await self._ledger.root.refresh(Throttle, scope)
            await self._ledger.root.execute(decide, by)

    async def _keep(self, by: str, artifact: str, seconds: int) -> None:
        await self.copies.secure([artifact])
        change = Change(artifact, Deposited(artifact, int(time.time()) + seconds), "it was put")
        await self._ledger.root.execute(lambda: [change], by)
