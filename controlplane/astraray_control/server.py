"""`astraray server`: the API, and the control plane of one pool. Any number of them share an etcd."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from astraray import tls, vitals
from astraray.channels import Channels
from astraray.credentials import Credentials
from astraray.errors import Unavailable
from astraray.links import join_address
from astraray.monitor import Monitor
from astraray_control import api, checkup, registrar
from astraray_control.access import Guard, guarded_server
from astraray_control.depot.depot import Depot
from astraray_control.janitor import Janitor, Retention
from astraray_control.keys import Keys
from astraray_control.ledger import Ledger
from astraray_control.logs import service as logs
from astraray_control.metrics.figures import ServerFigures
from astraray_control.model.fleet import DEFAULT_POOL, Server
from astraray_control.news import Newsroom
from astraray_control.nodes.resource_server import ResourceServer
from astraray_control.peers import Peers
from astraray_control.pools import Pools
from astraray_control.presence import Presence
from astraray_control.providers import service as providers
from astraray_control.scheduling.scheduler import Schedulers
from astraray_control.scheduling.steward import Steward
from astraray_control.store.etcd import Etcd
from astraray_control.tenure import Tenure
from astraray_control.trends import service as trends
from astraray_control.vault import service as vault
from astraray_proto import (
    api_pb2_grpc,
    checkup_pb2_grpc,
    internal_pb2_grpc,
    providers_pb2_grpc,
    secrets_pb2_grpc,
    trends_pb2_grpc,
)

log = logging.getLogger(__name__)
_SERVICES = [f"astraray.v1.{name}" for name in ("Fleet", "Access", "Secrets", "Logs", "Trends", "Providers", "Checkup")]
_FOR_SERVERS = "WatchNews WatchPool Copy Fit GetClusters GetReports ListNodes CountNodes ListEvents Verify Drain"
RULES = {
    method: roles
    for part in (api, registrar, vault, logs, trends, providers, checkup)
    for method, roles in part.RULES.items()
}
INTERNAL_RULES = {
    "Attend": ("node",),
    "Relay": ("relay",),
    **dict.fromkeys(_FOR_SERVERS.split(), ("server",)),
    **{
        method: roles for part in (registrar, logs, providers, checkup) for method, roles in part.INTERNAL_RULES.items()
    },
}


@dataclass(frozen=True)
class Settings:
    name: str
    state: Path
    keys: Keys
    listen: str
    advertise: str
    port: int
    """The API's. Agents use the next one, and shards the one after."""
    etcd: Sequence[str]
    etcd_identity: tls.Identity | None
    pool: str = DEFAULT_POOL
    pool_etcd: Sequence[str] = ()
    """Where the pool's store is, if not with the root store."""
    pool_etcd_identity: tls.Identity | None = None
    heartbeat: float | None = None
    retention: Retention = field(default_factory=Retention)
    monitor: Monitor = field(default_factory=Monitor)


async def serve(settings: Settings, ready: Callable[[], None] = lambda: None) -> None:
    await Tenure(settings.state).keep(functools.partial(_serve_one_store, settings, ready))


async def _serve_one_store(settings: Settings, ready: Callable[[], None], tenure: Tenure) -> None:
    keys, port, ca = settings.keys, settings.port, settings.keys.fleet.pem.decode()
    identity = registrar.server_identity(keys, settings.state / "tls", [settings.advertise, "localhost"])
    pool_etcd = Etcd(settings.pool_etcd, settings.pool_etcd_identity) if settings.pool_etcd else None
    ledger = Ledger(Etcd(settings.etcd, settings.etcd_identity), settings.pool, pool_etcd)
    etcds = [(settings.etcd, settings.etcd_identity), (settings.pool_etcd, settings.pool_etcd_identity)]
    channels, monitor = Channels.to_servers([], ca, identity=identity), settings.monitor
    monitor.obstacle, monitor.sources = lambda: "it has not opened etcd", []
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(ledger.close)
        stack.push_async_callback(channels.close)
        await tenure.await_stores(ledger)
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        tasks.create_task(ledger.follow())
        await _open(ledger, settings)
        tenure.begin(ledger)

        at = [join_address(settings.advertise, port + offset) for offset in range(3)]
        epoch = ledger.world.origin.epoch
        me = Server(settings.name, at[0], at[1], at[2], settings.pool, epoch, tuple(settings.pool_etcd))
        presence = Presence(ledger, me)
        news = Newsroom(ledger, presence, channels)
        depot = Depot(settings.state, keys, identity, ledger, presence, channels)
        resources = ResourceServer(ledger, presence, news, keys)
        peers = Peers(ledger, presence, news, resources, depot.copies, channels)
        pools = Pools(ledger, presence, peers, channels)
        schedulers = Schedulers(ledger, presence, news)
        fleet = api.Api(ledger, presence, news, pools, schedulers, depot, keys)
        members = registrar.Registrar(ledger, presence, keys, identity)
        keeping = logs.Logs(settings.state / "logs", ledger, presence, channels)
        providing = providers.Providers(ledger, presence, news, peers.offers)
        if monitor.address:
            etcd_members = {url: files for urls, files in etcds for url in urls}
            figures = ServerFigures(ledger.world, presence, news, schedulers, depot.hub, etcd_members)
            tasks.create_task(figures.run())
            monitor.sources += [
                figures,
                lambda: vitals.certificates(identity, settings.etcd_identity),
                lambda: vitals.disks({"state": settings.state}),
            ]

        gate = ledger.gate
        guard = Guard(gate.by_bearer, RULES, gate.revocations)
        public = await guarded_server(guard, join_address(settings.listen, port), identity, _SERVICES)
        guard = Guard(gate.by_certificate, INTERNAL_RULES, gate.revocations)
        internal = await guarded_server(guard, join_address(settings.listen, port + 1), identity, [], mutual=True)
        api_pb2_grpc.add_FleetServicer_to_server(fleet, public)
        secrets_pb2_grpc.add_SecretsServicer_to_server(vault.Vault(ledger, news, keys), public)
        trends_pb2_grpc.add_TrendsServicer_to_server(trends.TrendService(ledger.world, news.trends), public)
        providers_pb2_grpc.add_ProvidersServicer_to_server(providing, public)
        internal_pb2_grpc.add_NodesServicer_to_server(resources, internal)
        internal_pb2_grpc.add_PeersServicer_to_server(peers, internal)
        providers_pb2_grpc.add_SparesServicer_to_server(providing, internal)
        members.attach(public, internal, fleet)
        keeping.attach(public, internal)
        await stack.enter_async_context(depot.running(settings.listen, port + 2))

        await presence.renew()
        stack.push_async_callback(presence.leave)
        steward, janitor = Steward(ledger, presence, news), Janitor(ledger, me.name, settings.retention)
        for part in (presence, news, pools, schedulers, steward, janitor, members, keeping):
            tasks.create_task(part.run())
        for duty in (resources.record, resources.watch):
            tasks.create_task(duty())
        for role, token in keys.tokens.items():
            Credentials([server.api for server in presence.directory()], ca, token).save(
                settings.state / f"{role}.json"
            )
        for server in (internal, public):
            checkup_pb2_grpc.add_CheckupServicer_to_server(checkup.Checkup(presence, settings.state, etcds), server)
            await server.start()
            stack.push_async_callback(server.stop, None)
        monitor.obstacle = lambda: "" if presence.healthy else "etcd does not answer"
        log.info("%s serves at %s; its credential files are in %s", me.name, me.api, settings.state)
        ready()
        await asyncio.Future()


async def _open(ledger: Ledger, settings: Settings) -> None:
    keys, tries = settings.keys, 0
    while True:
        try:
            return await ledger.open(keys.fleet.pem, keys.tokens, settings.name, settings.heartbeat)
        except Unavailable as error:
            tries += 1
            if tries % 100 == 30:
                log.warning("waiting: %s", error)
            await asyncio.sleep(0.1)
