"""`astraray server`: all of the control plane in one process. Any number of them share an etcd."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from astraray import tls
from astraray.channels import Channels
from astraray.credentials import Credentials
from astraray.errors import Unavailable
from astraray.links import join_address
from astraray_control import api
from astraray_control.access import Guard, bearer_of, by_certificate, by_token, guarded_server
from astraray_control.depot.depot import Depot
from astraray_control.keys import Keys
from astraray_control.ledger import Ledger
from astraray_control.model.fleet import Server
from astraray_control.news import Newsroom
from astraray_control.nodes.resource_server import ResourceServer
from astraray_control.peers import Peers
from astraray_control.presence import Presence
from astraray_control.scheduling.scheduler import Schedulers
from astraray_control.store.etcd import Etcd
from astraray_proto import api_pb2_grpc, internal_pb2_grpc

log = logging.getLogger(__name__)
INTERNAL_RULES = {"Attend": ("node",), "WatchNews": ("server",), "Copy": ("server",)}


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


async def serve(settings: Settings, ready: Callable[[], None] = lambda: None) -> None:
    keys, port = settings.keys, settings.port
    me = Server(settings.name, *(join_address(settings.advertise, port + offset) for offset in range(3)))
    identity = keys.fleet.issue(tls.Identity.at(settings.state / "tls"), [tls.SERVER, settings.advertise, "localhost"])
    ca = keys.fleet.pem.decode()

    ledger = Ledger(Etcd(settings.etcd, settings.etcd_identity))
    peers = Channels.to_servers([], ca, identity=identity)
    presence = Presence(ledger, me)
    news = Newsroom(presence, peers)
    depot = Depot(settings.state, keys, identity, ledger, presence, peers)
    resources = ResourceServer(ledger, presence, news, keys)

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(ledger.etcd.close)
        stack.push_async_callback(peers.close)
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        tasks.create_task(ledger.mirror.run())
        await _open(ledger, keys, me)

        guard = Guard(lambda context: by_token(ledger.world, bearer_of(context)), api.RULES)
        public = await guarded_server(guard, join_address(settings.listen, port), identity, ["astraray.v1.Fleet"])
        api_pb2_grpc.add_FleetServicer_to_server(
            api.Api(ledger, presence, news, depot.copies, depot.shards, keys), public
        )
        guard = Guard(by_certificate, INTERNAL_RULES)
        internal = await guarded_server(guard, join_address(settings.listen, port + 1), identity, [], mutual=True)
        internal_pb2_grpc.add_NodesServicer_to_server(resources, internal)
        internal_pb2_grpc.add_PeersServicer_to_server(Peers(news, depot.copies), internal)
        await stack.enter_async_context(depot.running(settings.listen, port + 2))

        await presence.renew()
        stack.push_async_callback(presence.leave)
        for duty in (presence.run, news.run, resources.record, resources.watch):
            tasks.create_task(duty())
        tasks.create_task(Schedulers(ledger, presence, news).run())
        for role, token in keys.tokens.items():
            Credentials([server.api for server in presence.directory()], ca, token).save(
                settings.state / f"{role}.json"
            )
        for server in (internal, public):
            await server.start()
            stack.push_async_callback(server.stop, None)
        log.info("%s serves at %s; its credential files are in %s", me.name, me.api, settings.state)
        ready()
        await asyncio.Future()


async def _open(ledger: Ledger, keys: Keys, me: Server) -> None:
    tries = 0
    while True:
        try:
            return await ledger.open(keys.fleet.pem, keys.tokens, me.name)
        except Unavailable as error:
            tries += 1
            if tries % 100 == 30:
                log.warning("waiting: %s", error)
            await asyncio.sleep(0.1)
