"""The services for tokens and certificates: a thin shell around `granting`."""

import asyncio
import contextlib
import heapq
import itertools
import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import grpc

from astraray import tls
from astraray.certificates import (
    Term,
    certified,
    key_id,
    key_pem,
    load_public_key,
    new_key,
    renew_identity,
)
from astraray.errors import AstraRayError, InvalidInput, PermissionDenied, Unauthenticated
from astraray.folders import write_private
from astraray.grants import Grant
from astraray.tokens import DAEMONS, JOINERS
from astraray_control import granting
from astraray_control.access import ADMINS, CALLERS, Context, caller, filtered
from astraray_control.gate import certificate_of
from astraray_control.keys import Keys
from astraray_control.ledger import Ledger
from astraray_control.model.fleet import Member, Seat, Token
from astraray_control.nodes.transitions import check_node_name
from astraray_control.presence import Presence
from astraray_control.store.state import Step
from astraray_proto import access_pb2 as pb
from astraray_proto import access_pb2_grpc, api_pb2, api_pb2_grpc

log = logging.getLogger(__name__)
SERVICE = "astraray.v1.Access"
RULES = {
    "WhoAmI": filtered((*CALLERS, *DAEMONS)),
    "CreateToken": (*ADMINS, "provider"),
    **dict.fromkeys(["ListTokens", "RevokeToken", "ListCertificates", "RevokeCertificate"], ADMINS),
}
INTERNAL_RULES = {
    "Renew": JOINERS,
    "WatchRoutes": ("gateway",),
    "CreateToken": ("server",),  # the way back in for an operator who has a server's folder and no token
}
_PAGE = 1000
_MOST_HOSTS = 64
_SWEEP_EVERY = 60
_AT_ONCE = 2000


def server_identity(keys: Keys, folder: Path, hosts: Sequence[str]) -> tls.Identity:
    identity, key = tls.Identity.at(folder), new_key()
    write_private(identity.ca, keys.fleet.pem)
    write_private(identity.key, key_pem(key))
    renew_identity(identity, _for_server(keys, keys.fleet.sign(key.public_key(), [tls.SERVER, *hosts], keys.lifetime)))
    return identity


def _for_server(keys: Keys, certificate: bytes) -> bytes:
    """A server shows the CA's certificate too, which is how the holder of a pin gets it."""
    return certificate + keys.fleet.pem


async def certify(ledger: Ledger, keys: Keys, request: api_pb2.JoinRequest) -> bytes:
    """Admit the caller, who has a join token."""
    who, world = caller.get(), ledger.world
    if (who.role == "node") != bool(request.node) or (request.hosts and who.role != "gateway"):
        raise PermissionDenied(f"this is a {who.role}'s join token; agents, gateways and relays each need their own")
    if request.node:
        check_node_name(request.node)
    if len(request.hosts) > _MOST_HOSTS:
        raise InvalidInput(f"a gateway's certificate names at most {_MOST_HOSTS} hosts")
    for host in request.hosts:
        if not re.fullmatch(r"[A-Za-z0-9.:-]{1,253}", host) or host.lower().rstrip(".").endswith(".astraray"):
            raise InvalidInput(f"{host[:80]!r} cannot be a gateway's host")
    public_key = load_public_key(request.public_key)
    key = key_id(public_key)
    name = request.node or f"{who.role}-{key[:12]}"
    subject, pool = f"{name}.{who.role}", (request.pool or world.pool.pool) if request.node else ""

    def decide() -> Step:
        if not (token := world.root[Token].get(who.name)):
            raise Unauthenticated("this token was revoked")
        return granting.join(world, token, name, pool, key, time.time())

    await ledger.root.refresh(Member, subject)
    await ledger.root.execute(decide, who.name)
    if not (member := world.root[Member].get(subject)) or member.key != key:
        raise PermissionDenied(f"the name {name} was taken away as it joined")
    first = tls.node_identity(name) if request.node else tls.RELAY if who.role == "relay" else tls.GATEWAY
    names = [first, Grant(subject, member.grant).certified_name, *request.hosts]
    return keys.fleet.sign(public_key, names, keys.lifetime)


@dataclass
class Registrar(access_pb2_grpc.AccessServicer, access_pb2_grpc.MembersServicer):
    _ledger: Ledger
    _presence: Presence
    _keys: Keys
    _identity: tls.Identity

    def __post_init__(self) -> None:
        self._world, self._gate = self._ledger.world, self._ledger.gate

    def attach(self, public: grpc.aio.Server, internal: grpc.aio.Server, fleet: api_pb2_grpc.FleetServicer) -> None:
        """The port for certificates gets two of the API's methods as well."""
        access_pb2_grpc.add_AccessServicer_to_server(self, public)
        access_pb2_grpc.add_MembersServicer_to_server(self, internal)
        watch = grpc.stream_stream_rpc_method_handler(
            fleet.WatchRoutes, api_pb2.RouterReport.FromString, api_pb2.RouteUpdate.SerializeToString
        )
        create = grpc.unary_unary_rpc_method_handler(
            self.CreateToken, pb.CreateTokenRequest.FromString, pb.CreatedToken.SerializeToString
        )
        internal.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler("astraray.v1.Fleet", {"WatchRoutes": watch}),
                grpc.method_handlers_generic_handler(SERVICE, {"CreateToken": create}),
            ]
        )

    async def WhoAmI(self, request: pb.WhoAmIRequest, context: Context) -> pb.Token:
        who = caller.get()
        return pb.Token(name=who.name, role=who.role, apps=who.apps, expires=who.expires)

    async def CreateToken(self, request: pb.CreateTokenRequest, context: Context) -> pb.CreatedToken:
        who, now = caller.get(), time.time()
        token = granting.token_from(request, who, now)
        await self._ledger.root.refresh(Token, token.name)
        await self._ledger.root.execute(
            lambda: granting.create_token(self._world, self._gate.tokens, token, now), who.name
        )
        servers = [server.api for server in self._presence.directory()]
        return pb.CreatedToken(token=_listed(token.apply(None)), servers=servers)

    async def ListTokens(self, request: pb.PageRequest, context: Context) -> pb.TokenList:
        tokens = self._world.root[Token]
        names = heapq.nsmallest(_PAGE, (name for name in tokens if name > request.after))
        return pb.TokenList(tokens=[_listed(tokens[name]) for name in names])

    async def RevokeToken(self, request: pb.RevokeTokenRequest, context: Context) -> pb.RevokedToken:
        name, by, root = request.name[:100], caller.get().name, self._ledger.root
        await root.refresh(Token, name)
        await root.execute(lambda: granting.revoke_token(self._world, name, time.time()), by)
        await root.commit(granting.made_by(self._world, name), by)
        return pb.RevokedToken(members=sum(member.token == name for member in self._world.root[Member].values()))

    async def ListCertificates(self, request: pb.PageRequest, context: Context) -> pb.CertificateList:
        members, page = self._world.root[Member], pb.CertificateList()
        for id in heapq.nsmallest(_PAGE, (id for id in members if id > request.after)):
            it = members[id]
            page.certificates.add(
                id=id, name=it.name, role=it.role, pool=it.pool, joined=it.grant / 1e3, token=it.token
            )
        return page

    async def RevokeCertificate(self, request: pb.RevokeCertificateRequest, context: Context) -> pb.RevokedCertificate:
        check_node_name(name := request.name)
        for role in JOINERS:
            await self._ledger.root.refresh(Member, f"{name}.{role}")
        member = granting.find_member(self._world, name)
        await self._ledger.root.execute(
            lambda: granting.revoke_member(self._world, name, time.time(), unlisted=request.unlisted),
            caller.get().name,
        )
        token = member and self._world.root[Token].get(member.token)
        good = token and token.role in JOINERS and not 0 < token.expires <= time.time()
        return pb.RevokedCertificate(token=token.name if token and good else "")

    async def Renew(self, request: pb.RenewRequest, context: Context) -> pb.Renewal:
        """It needs no etcd. A node's renewal writes nothing, since its pool's store says whether it lives."""
        who = caller.get()
        if not who.grant.subject:
            raise PermissionDenied("only a certificate that was got by joining can be renewed")
        if who.role != "node":
            self._gate.sight(who, context)
        return pb.Renewal(certificate=self._keys.fleet.sign(*certified(certificate_of(context)), self._keys.lifetime))

    async def run(self) -> None:
        await asyncio.gather(self._keep_renewing(), self._keep_relisting(), self._keep_sweeping())

    async def _keep_renewing(self) -> None:
        keys, identity = self._keys, self._identity
        while True:
            await asyncio.sleep(min(keys.lifetime / 30, 60))
            try:
                if time.time() >= Term.of(identity).renewal:
                    renewed = keys.fleet.sign(*certified(identity.certificate.read_bytes()), keys.lifetime)
                    renew_identity(identity, _for_server(keys, renewed))
            except OSError as error:
                log.warning("cannot renew this server's certificate: %s", error)

    async def _keep_relisting(self) -> None:
        gate, root = self._gate, self._ledger.root
        while True:
            await self._ledger.mirror.next(gate.sighted)
            seen = dict(gate.sightings)
            with contextlib.suppress(AstraRayError):
                steps = [granting.relist(self._world, subject, event) for subject, event in seen.items()]
                lost = {step[0].id for step in await root.commit(steps, self._presence.me.name)}
                for subject in seen.keys() - lost:
                    del gate.sightings[subject]
            if gate.sightings:
                gate.sighted.set()
                await asyncio.sleep(1)

    async def _keep_sweeping(self) -> None:
        """Each pool's first server does it. Of two that remove the same thing, one loses."""
        me = self._presence.me.name
        while True:
            await asyncio.sleep(_SWEEP_EVERY)
            if self._presence.healthy and me == min(self._world.pool[Seat], default=""):
                steps = granting.lapses(self._world, time.time(), self._keys.lifetime)
                with contextlib.suppress(AstraRayError):
                    await self._ledger.root.commit(list(itertools.islice(steps, _AT_ONCE)), f"janitor@{me}")


def _listed(it: Token) -> pb.Token:
    return pb.Token(name=it.name, role=it.role, apps=it.apps, expires=it.expires, node=it.node, provider=it.provider)
