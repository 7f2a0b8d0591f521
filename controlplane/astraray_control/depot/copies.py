"""Keeping artifacts on more than one disk. Every server holds all that a version or a deposit names."""

import logging
from collections.abc import Sequence

import grpc

from astraray.artifacts.transfer import Sources
from astraray.channels import Channels
from astraray.errors import AstraRayError, InvalidInput, NotFound, Unavailable
from astraray_control.ledger import Ledger
from astraray_control.model.apps import Version
from astraray_control.model.deposits import Deposit
from astraray_control.model.fleet import Server
from astraray_control.presence import Presence
from astraray_proto import internal_pb2, internal_pb2_grpc

log = logging.getLogger(__name__)
_CHECK_EVERY = 30
_RETRY_AFTER = 3


class Copies:
    def __init__(self, ledger: Ledger, presence: Presence, sources: Sources, peers: Channels) -> None:
        self._ledger = ledger
        self._presence = presence
        self._sources = sources
        self._peers = peers

    def kept(self) -> set[str]:
        root = self._ledger.world.root
        return {
            *root[Deposit],
            *(artifact for version in root[Version].values() for artifact in version.artifacts()),
        }

    async def hold(self, artifacts: Sequence[str]) -> None:
        for artifact in artifacts:
            await self._sources.fetch(artifact, [server.shards for server in self._presence.others()])

    async def secure(self, artifacts: Sequence[str]) -> None:
        """Return once the artifacts are on this server's disk and, if there is another server, on a second one."""
        try:
            await self.hold(artifacts)
        except (NotFound, Unavailable) as error:
            raise InvalidInput(f"the upload is incomplete; send it again ({error})") from None
        problem = ""
        for server in self._presence.others():
            try:
                stub = internal_pb2_grpc.PeersStub(self._peers.to(server.nodes))
                await stub.Copy(internal_pb2.CopyRequest(artifacts=artifacts))
                return
            except grpc.aio.AioRpcError as failure:
                problem = f"{server.name}: {failure.details()}"
        if problem:
            raise Unavailable(f"no second server could take a copy of the artifacts ({problem})")

    async def repair(self) -> None:
        mirror = self._ledger.mirror
        pause = _CHECK_EVERY
        with mirror.watching(Version.kind, Deposit.kind, Server.kind) as changed:
            while True:
                await mirror.next(changed, pause)
                pause = _CHECK_EVERY
                for artifact in self.kept():
                    try:
                        await self.hold([artifact])
                    except (AstraRayError, OSError) as error:
                        log.warning("cannot repair this server's copy: %s", error)
                        pause = _RETRY_AFTER if self._presence.others() else pause
