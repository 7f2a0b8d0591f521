"""How an agent or a gateway gets its certificate."""

import logging

import grpc

from astraray.certificates import new_key, public_pem, save_identity
from astraray.channels import BROKEN, Channels, error_of
from astraray.credentials import Credentials
from astraray.tls import Identity
from astraray_proto import api_pb2, api_pb2_grpc

log = logging.getLogger(__name__)


async def join(credentials: Credentials, identity: Identity, request: api_pb2.JoinRequest) -> api_pb2.JoinReply:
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
