"""How an agent or a gateway gets its certificate."""

import contextlib
import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

import grpc
from google.protobuf.message import DecodeError

from astraray.certificates import new_key, public_pem, save_identity
from astraray.channels import BROKEN, Channels, error_of
from astraray.credentials import Credentials
from astraray.folders import write_private
from astraray.tls import Identity
from astraray_proto import api_pb2, api_pb2_grpc

log = logging.getLogger(__name__)
_KEPT_SERVERS = 32


class Membership:
    """What joining gave. It is kept on disk, so that a restart needs no server."""

    def __init__(self, identity: Identity, reply: api_pb2.JoinReply, file: Path) -> None:
        self.identity = identity
        self.ticket_key = reply.ticket_key
        self.servers = reply.servers
        self._file = file

    @classmethod
    async def obtain(cls, credentials: Credentials, state: Path, request: api_pb2.JoinRequest) -> "Membership":
        # Another fleet, address or name needs another certificate.
        terms = repr((credentials.ca, sorted(credentials.servers), request.node, request.pool, list(request.hosts)))
        folder = state / "tls" / hashlib.sha256(terms.encode()).hexdigest()[:16]
        identity, file = Identity.at(folder), folder / "membership"
        with contextlib.suppress(FileNotFoundError, DecodeError):
            if (saved := api_pb2.JoinReply.FromString(file.read_bytes())).servers:
                return cls(identity, saved, file)
        reply = await _join(credentials, identity, request)
        write_private(file, reply.SerializeToString())
        return cls(identity, reply, file)

    def remember(self, servers: Sequence[api_pb2.Server]) -> None:
        if new := [server for server in servers if server not in self.servers]:
            replaced = {server.name for server in new}
            kept = [server for server in self.servers if server.name not in replaced][:_KEPT_SERVERS]
            reply = api_pb2.JoinReply(ticket_key=self.ticket_key, servers=[*new, *kept])
            self.servers = reply.servers
            with contextlib.suppress(OSError):  # a full disk must not stop the node
                write_private(self._file, reply.SerializeToString(), durable=False)


async def _join(credentials: Credentials, identity: Identity, request: api_pb2.JoinRequest) -> api_pb2.JoinReply:
    """Make a key, which never leaves this machine, and wait for a server to certify it."""
    key = new_key()
    request.public_key = public_pem(key)
    channels = Channels.to_servers(credentials.servers, credentials.ca, token=credentials.token)
    try:
        while True:
            try:
                reply: api_pb2.JoinReply = await channels.call(
                    lambda channel: api_pb2_grpc.FleetStub(channel).Join(request, timeout=10), patience=5
                )
            except grpc.aio.AioRpcError as failure:
                error = error_of(failure, f"no server answers at {', '.join(credentials.servers)}")
                if failure.code() not in BROKEN:
                    raise error from None
                log.warning("cannot join yet: %s", error)
            else:
                save_identity(identity, credentials.ca.encode(), reply.certificate, key)
                return reply
    finally:
        await channels.close()
