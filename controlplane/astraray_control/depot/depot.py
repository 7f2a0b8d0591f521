"""A server's shard port, and its duties towards artifacts."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from astraray import tls
from astraray.artifacts import transfer
from astraray.artifacts.shards import ShardStore
from astraray.channels import Channels
from astraray.errors import PermissionDenied
from astraray.links import Link, listen
from astraray_control.access import by_token
from astraray_control.depot.copies import Copies
from astraray_control.keys import Keys
from astraray_control.ledger import Ledger
from astraray_control.presence import Presence


class Depot:
    def __init__(
        self, state: Path, keys: Keys, identity: tls.Identity, ledger: Ledger, presence: Presence, peers: Channels
    ) -> None:
        self._identity = identity
        self._ledger = ledger
        self.shards = ShardStore(state / "shards", durable=True)
        sources = transfer.Sources(self.shards, tls.client_context(keys.fleet.pem.decode(), identity))
        self.copies = Copies(ledger, presence, sources, peers)

    @contextlib.asynccontextmanager
    async def running(self, host: str, port: int) -> AsyncIterator[None]:
        context = tls.server_context(self._identity)
        async with listen(host, port, context, transfer.QUESTIONS, self._serve), asyncio.TaskGroup() as tasks:
            repairing = tasks.create_task(self.copies.repair())
            yield
            repairing.cancel()

    async def _serve(self, link: Link[transfer.Question]) -> None:
        def may_put(hello: transfer.Hello) -> bool:
            if link.peer_certificate():
                return False
            if by_token(self._ledger.world, hello.token).role != "admin":
                raise PermissionDenied("this token may not send or fetch artifacts")
            return True

        await transfer.serve(link, self.shards, may_put)
