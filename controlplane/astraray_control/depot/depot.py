"""A server's shard port, and its duties towards artifacts."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Collection
from pathlib import Path
from typing import Any

import msgspec

from astraray import folders, tls
from astraray.artifacts import transfer
from astraray.artifacts.orders import Done, Keep, Order, Throttles, check_throttle
from astraray.artifacts.peer import identity_of
from astraray.artifacts.shards import LEASE, ShardStore
from astraray.channels import Channels
from astraray.errors import AstraRayError, NotFound, PermissionDenied
from astraray.links import Link, listen
from astraray.sizes import format_size
from astraray_control.access import ADMINS, DEPLOYERS, Caller, while_good
from astraray_control.depot.collection import collect
from astraray_control.depot.copies import Copies
from astraray_control.depot.hub import Heard, Hub
from astraray_control.keys import Keys
from astraray_control.ledger import Ledger
from astraray_control.model.apps import Version
from astraray_control.model.deposits import Deposit, Deposited, DepositExpired
from astraray_control.model.throttles import Throttle, ThrottleLifted, ThrottleSet
from astraray_control.presence import Presence
from astraray_control.store.state import Change

log = logging.getLogger(__name__)
_VISITORS: "msgspec.msgpack.Decoder[Any]" = msgspec.msgpack.Decoder(transfer.Question | Order | Heard)
_GREETING_SECONDS = 15
_COLLECT_EVERY = 600


class _Part(ShardStore):
    """The store as a token for some apps has it: it may put any shard, and get only those of their artifacts."""

    def __init__(self, whole: ShardStore, artifacts: set[str]) -> None:
        super().__init__(whole.folder, durable=True)
        self._whole, self._artifacts = whole, artifacts
        self._readable = set(artifacts)

    def get(self, name: str) -> bytes:
        while name not in self._readable and self._artifacts:
            with contextlib.suppress(NotFound):
                self._readable.update(self._whole.index(self._artifacts.pop()))
        if name not in self._readable:
            raise PermissionDenied("this token may fetch only the artifacts of its own apps")
        return self._whole.get(name)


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
        context = tls.client_context(keys.fleet.pem.decode(), identity, ledger.gate.revocations)
        self.copies = Copies(ledger, presence, transfer.Sources(self.shards, context), peers)
        self.hub = Hub(presence.me.shards, self.shards, context, self._others, self._throttles)

    @contextlib.asynccontextmanager
    async def running(self, host: str, port: int) -> AsyncIterator[None]:
        context = tls.server_context(self._identity, self._ledger.gate.revocations)
        door = listen(host, port, context, _VISITORS, self._serve)
        async with self.hub.running(), door, asyncio.TaskGroup() as tasks:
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
        self.hub.tracker.forget_idle(kept)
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
                    await self._transfer(link, self._admit(token, DEPLOYERS, "send or fetch artifacts"))
                case Throttles(token, scope, rate):
                    who = self._admit(token, ADMINS, "see or set throttles")
                    who.check("")
                    await self._throttle(who.name, scope, rate)
                    link.send(Done(self._throttles()))
                case Keep(token, artifact, seconds):
                    who = self._admit(token, DEPLOYERS, "keep artifacts")
                    who.check("")
                    await self._keep(who.name, artifact, seconds)
                    link.send(Done())
                case _:
                    await self.hub.serve(link, first)

    def _admit(self, token: str, roles: Collection[str], wish: str) -> Caller:
        who = self._ledger.gate.by_token(token)
        if who.role not in roles:
            raise PermissionDenied(f"the role {who.role!r} may not {wish}")
        return who

    async def _transfer(self, link: Link[Any], who: Caller) -> None:
        shards = self.shards
        if who.apps:
            versions = [it for it in self._ledger.world.root[Version].values() if who.sees(it.app)]
            shards = _Part(shards, {artifact for version in versions for artifact in version.artifacts()})
        self._uploads.append(began := time.time())
        try:
            async with while_good(who, self._ledger.gate.revocations):
                await transfer.answer(link, shards, writer=True)
        finally:
            self._uploads.remove(began)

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
