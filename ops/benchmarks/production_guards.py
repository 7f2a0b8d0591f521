"""Tries each door of the benchmark's own fleet with a good credential, and with each kind of bad one."""

import asyncio
import contextlib
import json
import ssl
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import msgspec

from astraray import tls
from astraray.artifacts import messages, transfer
from astraray.artifacts.shards import MAX_INDEX
from astraray.credentials import Credentials
from astraray.folders import write_private
from astraray.joining import Membership
from astraray.links import Message, dial, join_address, split_address
from astraray.manifest import HEAD
from astraray.routing.messages import Open
from astraray.routing.tickets import issue_ticket
from astraray.tokens import API_PORT, parse_token
from astraray_agent import ray_tls
from astraray_control.keys import Keys
from astraray_proto import api_pb2, api_pb2_grpc, internal_pb2
from benchmarks.harness import Results
from benchmarks.load import Endpoint, ask
from benchmarks.network import HUB
from benchmarks.production_fleet import APP, GATEWAY_PORT, ProductionFleet, member_of
from benchmarks.report import print_table
from benchmarks.workspace import BenchmarkError, until

_SECONDS = 30
_RAY_METHOD = "/ray.rpc.NodeInfoGcsService/GetAllNodeInfo"
_REVOCATION_SECONDS = 10
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAVAILABLE)
"""The last is how a failed handshake ends. The good credential shows that the door was there."""


@dataclass(frozen=True)
class Pass:
    """All that one caller has to show."""

    token: str = ""
    ticket: str = ""
    identity: tls.Identity | None = None


@dataclass(frozen=True)
class Door:
    opens_for: Callable[[Pass], Awaitable[bool]]
    good: Pass
    wrong_roles: Sequence[Pass]
    doomed: Pass
    """It is revoked between its two tries. Where it is like the good one, the first try must get in."""
    foreign: Sequence[Pass]
    takes_doomed: bool = True


async def try_doors(fleet: ProductionFleet) -> Results:
    doors, tried = await _doors(fleet), dict[str, dict[str, list[bool]]]()
    for name, door in doors.items():
        passes = {
            "good": [door.good, *[door.doomed] * door.takes_doomed],
            "none": [Pass()],
            "wrong role": door.wrong_roles,
            "another CA's": door.foreign,
        }
        tried[name] = {kind: [await door.opens_for(it) for it in them] for kind, them in passes.items()}
    await fleet.laptop.run("admin", "token", "revoke", "doomed")
    await fleet.laptop.run("admin", "certificate", "revoke", "doomed")
    for name, door in doors.items():

        async def is_shut(door: Door = door) -> bool:
            return not await door.opens_for(door.doomed)

        tried[name]["revoked"] = [await until(is_shut, _REVOCATION_SECONDS) is None]
        tried[name]["good"].append(await door.opens_for(door.good))

    header = ["Let in, of tried", *next(iter(tried.values()))]
    print_table(
        "Doors", header, ([name, *(f"{sum(it)} of {len(it)}" for it in row.values())] for name, row in tried.items())
    )
    return {
        "let_in": sum(sum(opened) for row in tried.values() for kind, opened in row.items() if kind != "good"),
        "shut_out": sum(row["good"].count(False) for row in tried.values()),
        "doors": tried,
    }


async def _doors(fleet: ProductionFleet) -> dict[str, Door]:
    folder, ca, first = fleet.space.folder / "visitors", fleet.credentials.ca, fleet.servers[0].folder / "server"
    keys, other_fleet = Keys(first / "keys"), Keys(folder / "another fleet")
    user, doomed_user = [await _user(fleet, name) for name in ("visitor", "doomed")]
    node, doomed_node = [await _node(fleet, folder, name) for name in ("visitor", "doomed")]
    joiner = Pass(parse_token(fleet.node_token).token)
    caller = Pass(fleet.caller_token)
    outsider = Pass(await fleet.token("outsider", "deployer", "--app", "another"), issue_ticket(keys.ticket, "another"))
    gateway = Pass(identity=tls.Identity.at(next(fleet.gateways[0].folder.rglob("certificate.pem")).parent))
    server, etcd_client = (Pass(identity=tls.Identity.at(first / name)) for name in ("tls", "etcd-tls"))
    etcd_member = Pass(identity=keys.etcd.issue(tls.Identity.at(folder / "etcd member"), [HUB]))  # where we call from
    foreign = [
        Pass(other_fleet.tokens["admin"], issue_ticket(other_fleet.ticket, APP), ca.issue(tls.Identity.at(at), [name]))
        for ca, at, name in (
            (other_fleet.fleet, folder / "foreign node", tls.node_identity("visitor")),
            (other_fleet.fleet, folder / "foreign server", tls.SERVER),
            (other_fleet.etcd, folder / "foreign etcd client", "astraray-server"),
        )
    ]

    def for_users(opens_for: Callable[[Pass], Awaitable[bool]], *wrong_roles: Pass) -> Door:
        return Door(opens_for, user, [joiner, node, *wrong_roles], doomed_user, foreign)

    def for_nodes(opens_for: Callable[[Pass], Awaitable[bool]]) -> Door:
        return Door(opens_for, node, [user, gateway], doomed_node, foreign)

    def for_servers(opens_for: Callable[[Pass], Awaitable[bool]], good: Pass, *wrong_roles: Pass) -> Door:
        return Door(opens_for, good, [user, node, gateway, *wrong_roles], doomed_node, foreign, takes_doomed=False)

    doors, call = dict[str, Door](), api_pb2.CallRequest(app=APP, json="null").SerializeToString()
    scale = api_pb2.ScaleRequest(command_id="doors", app=APP, min_clusters=3, max_clusters=3).SerializeToString()
    stored = json.loads(
        await fleet.servers[0].run("admin", "etcdctl", "--", "get", "--print-value-only", f"/astraray/versions/{APP}/2")
    )
    meet = messages.Meet(stored["code"], starving=True)
    for it in fleet.servers:
        api, members, shards = (join_address(it.address, API_PORT + offset) for offset in range(3))
        doors |= {
            f"{it.name}: API": for_users(partial(_call, api, ca, "/astraray.v1.Fleet/Scale", scale), caller, outsider),
            f"{it.name}: nodes' calls": for_nodes(partial(_call, members, ca, _method("Nodes", "Attend"), None)),
            f"{it.name}: servers' calls": for_servers(
                partial(_call, members, ca, _method("Peers", "CountNodes"), b""), server
            ),
            f"{it.name}: shards, for clients": for_users(partial(_offer, shards, ca), caller),
            f"{it.name}: shards, for nodes": for_nodes(partial(_meet, shards, ca, tls.SERVER, meet)),
        }
    for it in fleet.gateways:
        rpc = join_address(it.address, GATEWAY_PORT + 1)
        doors[f"{it.name}: HTTPS"] = for_users(partial(_post, fleet.endpoint(it)), outsider)
        doors[f"{it.name}: gRPC"] = for_users(partial(_call, rpc, ca, "/astraray.v1.Gateway/Call", call), outsider)
    for it in fleet.etcds:
        address, etcd_ca = join_address(it.address, 2379), keys.etcd.pem.decode()
        doors[f"{it.name}: clients"] = for_servers(
            partial(_call, address, etcd_ca, "/etcdserverpb.Maintenance/Status", b""), etcd_client
        )
        doors[f"{it.name}: members"] = for_servers(
            partial(_version, join_address(it.address, 2380), etcd_ca), etcd_member, etcd_client
        )

    nodes, said = await fleet.nodes(), await fleet.testimonies()
    for platform, (cluster, *_) in (await fleet.platforms()).items():
        head = nodes[member_of(cluster, HEAD).node]
        name = tls.node_identity(head.name)
        doors[f"{platform} agent: requests"] = for_users(
            partial(_open, head.address, ca, name, cluster.id), outsider, Pass(ticket=user.token)
        )
        doors[f"{platform} agent: shards"] = for_nodes(partial(_meet, head.address, ca, name, meet))
        own, other = (_ray_member(keys, id, folder / platform) for id in (cluster.id, "another"))
        assert own.identity
        get_id = partial(_call, said[cluster.id]["ray"], own.identity.ca.read_text(), _RAY_METHOD, b"")
        halves = [replace(own, token=""), replace(own, token=other.token), replace(own, identity=None)]
        doors[f"{platform} Ray"] = Door(
            get_id,
            own,
            [user, node, other, *halves],
            doomed_node,
            [*foreign, replace(own, identity=other.identity)],
            takes_doomed=False,
        )
    return doors


async def _user(fleet: ProductionFleet, name: str) -> Pass:
    """A deployer's token, and the ticket that a server gives its router."""
    token = await fleet.token(name, "deployer")
    async with _channel(fleet.credentials.servers[0], fleet.credentials.ca, None) as channel:
        updates = api_pb2_grpc.FleetStub(channel).WatchRoutes(metadata=_bearing(token), timeout=_SECONDS)
        await updates.write(api_pb2.RouterReport(app=APP))
        async for update in updates:
            if update.apps:
                return Pass(token, update.apps[0].ticket)
    raise BenchmarkError("a server gave no ticket")


async def _node(fleet: ProductionFleet, folder: Path, name: str) -> Pass:
    """The certificate that an agent would get."""
    token, _, servers = parse_token(fleet.node_token)
    request = api_pb2.JoinRequest(node=name, pool="default")
    member = await Membership.obtain(Credentials(servers, fleet.credentials.ca, token), folder, request)
    return Pass(identity=member.identity)


def _ray_member(keys: Keys, cluster: str, folder: Path) -> Pass:
    secret, identity = keys.cluster_secret(cluster), tls.Identity.at(folder / cluster)
    made = ray_tls.member_tls(secret, HUB)
    for path, pem in (
        (identity.ca, made.authority),
        (identity.certificate, made.certificate),
        (identity.key, made.key),
    ):
        write_private(path, pem)
    return Pass(ray_tls.token(secret), identity=identity)


def _method(service: str, name: str) -> str:
    return f"/{internal_pb2.DESCRIPTOR.services_by_name[service].full_name}/{name}"


def _bearing(token: str) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token}"),) if token else ()


def _channel(address: str, ca: str, identity: tls.Identity | None) -> grpc.aio.Channel:
    own = (identity.key.read_bytes(), identity.certificate.read_bytes()) if identity else ()
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(ca.encode(), *own), options)


async def _call(address: str, ca: str, method: str, request: bytes | None, shown: Pass) -> bool:
    """Any answer but a refusal comes from behind the door."""
    async with _channel(address, ca, shown.identity) as channel:
        requests: Any = iter([] if request is None else [request])
        call: Any = channel.stream_stream(method)(requests, metadata=_bearing(shown.token), timeout=_SECONDS)
        with contextlib.suppress(grpc.aio.AioRpcError):
            async for _ in call:
                return True
        if (code := await call.code()) is grpc.StatusCode.DEADLINE_EXCEEDED:
            raise BenchmarkError(f"{address} neither answers {method} nor refuses it")
        return code not in _REFUSALS


async def _post(endpoint: Endpoint, shown: Pass) -> bool:
    assert endpoint.tls
    context = tls.client_context(ssl.DER_cert_to_PEM_cert(endpoint.tls.get_ca_certs(True)[0]), shown.identity)
    outcome = await ask(Endpoint(endpoint.url, shown.token, context), 0)
    return not outcome.problem or outcome.wrong


async def _version(address: str, ca: str, shown: Pass) -> bool:
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        reader, writer = await asyncio.open_connection(
            *split_address(address), ssl=tls.client_context(ca, shown.identity)
        )
        with contextlib.closing(writer):
            writer.write(b"GET /version HTTP/1.0\r\n\r\n")
            return b"etcdserver" in await asyncio.wait_for(reader.read(), _SECONDS)
    return False


async def _greet(address: str, ca: str, name: str, shown: Pass, *greetings: Message) -> bool:
    """A door that refuses hangs up, or says that it refuses."""
    decoder = msgspec.msgpack.Decoder()
    with contextlib.suppress(ConnectionError):
        context = tls.client_context(ca, shown.identity)
        with contextlib.closing(await dial(address, context, name, decoder, _SECONDS)) as link:
            for greeting in greetings:
                link.send(greeting)
            answer, _ = await asyncio.wait_for(link.receive(MAX_INDEX), _SECONDS)
            return bool(answer["t"] != transfer.Refusal.__name__)
    return False


async def _offer(address: str, ca: str, shown: Pass) -> bool:
    return await _greet(address, ca, tls.SERVER, shown, transfer.Hello(shown.token), transfer.Offer([]))


async def _meet(address: str, ca: str, name: str, meet: messages.Meet, shown: Pass) -> bool:
    return await _greet(address, ca, name, shown, meet)


async def _open(address: str, ca: str, name: str, cluster: str, shown: Pass) -> bool:
    return await _greet(address, ca, name, shown, Open(cluster, shown.ticket))
