"""How an agent, a gateway or a relay gets its certificate, and keeps it fresh."""

import asyncio
import contextlib
import hashlib
import logging
import random
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import grpc
import msgspec
from google.protobuf.message import DecodeError

from astraray.certificates import Term, key_pem, load_key, new_key, public_pem, renew_identity
from astraray.channels import BROKEN, Channels, error_of
from astraray.credentials import Credentials, token_hash
from astraray.errors import AstraRayError, Overloaded, Unauthenticated
from astraray.folders import write_private
from astraray.grants import Revocations
from astraray.tls import Identity
from astraray_proto import access_pb2, access_pb2_grpc, api_pb2, api_pb2_grpc

log = logging.getLogger(__name__)
_KEPT_SERVERS = 32
_LONGEST_PAUSE = 60


class _Terms(msgspec.Struct):
    """What it last joined with."""

    pool: str
    hosts: list[str]
    servers: list[str]
    token: str
    """Its hash."""


class Membership:
    """What joining gave. It is kept on disk, so that a restart needs neither a server nor a token."""

    def __init__(self, credentials: Credentials, state: Path, request: api_pb2.JoinRequest) -> None:
        # Another fleet or name needs another key. Nothing else does, since a node's name is bound to its key.
        self._folder = state / "tls" / hashlib.sha256(f"{credentials.ca}{request.node}".encode()).hexdigest()[:16]
        self._credentials, self._request = credentials, request
        self._reply = api_pb2.JoinReply()
        self.identity = Identity.at(self._folder)
        self.revocations = Revocations()

    @property
    def ticket_key(self) -> bytes:
        return self._reply.ticket_key

    @property
    def servers(self) -> Sequence[api_pb2.Server]:
        return self._reply.servers

    @classmethod
    async def obtain(cls, credentials: Credentials, state: Path, request: api_pb2.JoinRequest) -> "Membership":
        member = cls(credentials, state, request)
        old, new = member._load(), member._terms()
        if not old or (old.pool, old.hosts) != (new.pool, new.hosts):
            await member._join()
        elif Term.of(member.identity).end <= time.time():
            await member._join_after_expiry()
        elif old.servers != new.servers and credentials.token:
            try:
                await member._join()
            except Unauthenticated as error:
                log.warning("going on with the servers that it knew, since %s", error)
        elif old.token != new.token and credentials.token:
            with contextlib.suppress(grpc.aio.AioRpcError):
                try:
                    await member._renew()
                except Unauthenticated:  # it was revoked, and has been given a new token
                    await member._join()
        return member

    def channels(self, addresses: Iterable[str] = ()) -> Channels:
        """To the servers' port for members."""
        addresses = list(addresses) or [server.nodes for server in self.servers]
        return Channels.to_servers(addresses, self._credentials.ca, identity=self.identity)

    def remember(self, servers: Sequence[api_pb2.Server]) -> None:
        if new := [server for server in servers if server not in self.servers]:
            replaced = {server.name for server in new}
            kept = [server for server in self.servers if server.name not in replaced][:_KEPT_SERVERS]
            self._reply = api_pb2.JoinReply(ticket_key=self.ticket_key, servers=[*new, *kept])
            with contextlib.suppress(OSError):  # a full disk must not stop the node
                write_private(self._folder / "membership", self._reply.SerializeToString(), durable=False)

    async def keep_renewing(self, channels: Channels) -> None:
        """Ask the servers that `channels` has learnt of.

        Raises once the certificate is revoked, or has expired and the token is no good either.
        """
        said = ""
        while True:
            term = Term.of(self.identity)
            # Short naps, because a machine's timers stand still while it is suspended.
            await asyncio.sleep(min(term.length / 30, _LONGEST_PAUSE) * random.uniform(0.5, 1))
            try:
                if time.time() >= term.end:
                    await self._join_after_expiry()
                elif time.time() >= term.renewal:
                    await self._renew(channels.addresses)
                    log.info("renewed the certificate")
                said = ""
            except (grpc.aio.AioRpcError, OSError) as failure:
                problem = failure if isinstance(failure, OSError) else error_of(failure, "no server answers")
                if str(problem) != said:
                    hours = (term.end - time.time()) / 3600
                    log.warning("cannot renew the certificate, which lasts %.0f h more: %s", hours, problem)
                said = str(problem)

    def _terms(self) -> _Terms:
        credentials, request = self._credentials, self._request
        return _Terms(request.pool, list(request.hosts), sorted(credentials.servers), token_hash(credentials.token))

    def _load(self) -> _Terms | None:
        with contextlib.suppress(FileNotFoundError, DecodeError, msgspec.DecodeError, ValueError):
            self._reply = api_pb2.JoinReply.FromString((self._folder / "membership").read_bytes())
            if self.servers and Term.of(self.identity):
                return msgspec.json.decode((self._folder / "terms.json").read_bytes(), type=_Terms)
        return None

    async def _renew(self, addresses: Iterable[str] = ()) -> None:
        request, channels = access_pb2.RenewRequest(), self.channels(addresses)
        try:
            reply = await channels.call(lambda channel: access_pb2_grpc.MembersStub(channel).Renew(request, timeout=5))
        except grpc.aio.AioRpcError as failure:
            if failure.code() is grpc.StatusCode.UNAUTHENTICATED:
                raise error_of(failure, "") from None
            raise
        finally:
            await channels.close()
        renew_identity(self.identity, reply.certificate)

    async def _join_after_expiry(self) -> None:
        try:
            await self._join()
        except Unauthenticated as error:
            raise Unauthenticated(f"its certificate has expired, and {error}") from None

    async def _join(self) -> None:
        """Wait for a server to certify our key, which never leaves this machine."""
        credentials, identity = self._credentials, self.identity
        if not credentials.token:
            raise Unauthenticated("it needs a join token: give --join TOKEN")
        # The key is saved first: if the reply is lost, it is the key that shows the name to be ours.
        if not identity.key.exists():
            write_private(identity.key, key_pem(new_key()))
        self._request.public_key = public_pem(load_key(identity.key.read_bytes()))
        channels = Channels.to_servers(credentials.servers, credentials.ca, token=credentials.token)
        channels.learn(server.api for server in self.servers)
        try:
            while not (reply := await self._try_joining(channels)):
                await asyncio.sleep(random.uniform(0.1, 1))
        finally:
            await channels.close()
        write_private(identity.ca, credentials.ca.encode())
        renew_identity(identity, reply.certificate)
        self._reply = reply
        write_private(self._folder / "membership", reply.SerializeToString())
        write_private(self._folder / "terms.json", msgspec.json.encode(self._terms()))

    async def _try_joining(self, channels: Channels) -> api_pb2.JoinReply | None:
        try:
            reply: api_pb2.JoinReply = await channels.call(
                lambda channel: api_pb2_grpc.FleetStub(channel).Join(self._request, timeout=10), patience=5
            )
        except grpc.aio.AioRpcError as failure:
            error: AstraRayError = error_of(failure, f"no server answers at {', '.join(self._credentials.servers)}")
            if failure.code() not in BROKEN and not isinstance(error, Overloaded):
                raise error from None
            log.warning("cannot join yet: %s", error)
            return None
        return reply
