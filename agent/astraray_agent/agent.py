"""`astraray agent`: joins a fleet, and runs what is claimed on this node until it is told to leave."""

import asyncio
import contextlib
import logging
import secrets
import signal
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from astraray import folders, tls
from astraray.artifacts.crossing import Contexts
from astraray.artifacts.messages import Attend
from astraray.artifacts.node_peer import NodePeer
from astraray.artifacts.pacing import Pace
from astraray.certificates import load_public_key
from astraray.credentials import Credentials
from astraray.errors import InvalidInput
from astraray.joining import Membership
from astraray.links import join_address, listen, split_address
from astraray.manifest import Resources
from astraray.monitor import Monitor
from astraray.routing.tickets import Tickets
from astraray.runtimes import this_platform
from astraray_agent.attendance import Attendance
from astraray_agent.bandwidth import Bandwidth
from astraray_agent.cache import Cache
from astraray_agent.claims import VISITORS, Claims, prune
from astraray_agent.gpus import Gpus
from astraray_agent.hardware import Allowance
from astraray_agent.logs.shipping import Shipper
from astraray_agent.metrics import agent_figures
from astraray_agent.processes import sweep
from astraray_agent.roles import Site, until
from astraray_agent.state_files import drained_file
from astraray_agent.supplies import Supplies
from astraray_agent.warming import keep_warm
from astraray_proto.api_pb2 import JoinRequest
from astraray_proto.internal_pb2 import Machine, Report, Wanted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sharing:
    """What shards may take of this node. `None` leaves a figure to be found out."""

    cache_limit: int | None
    bandwidth: int | None
    bandwidth_share: float
    cpu_share: float


@dataclass(frozen=True)
class Settings:
    name: str
    state: Path
    credentials: Credentials
    capacity: Resources
    gpus: Gpus
    pool: str
    labels: Mapping[str, str]
    stable: bool
    builder: bool
    address: str | None
    port: int
    drain_timeout: float
    sharing: Sharing
    allowance: Allowance
    warm: bool = False
    monitor: Monitor = field(default_factory=Monitor)


async def serve(settings: Settings, ready: Callable[[], None] = lambda: None) -> None:
    """SIGTERM drains the node and returns. SIGUSR1 only drains it. SIGINT returns without waiting for requests."""
    state, capacity = settings.state, settings.capacity
    drained_file(state).unlink(missing_ok=True)
    await asyncio.to_thread(sweep, state / "ledger")
    await asyncio.to_thread(prune, list(state.glob("claims/*")))
    member = await Membership.obtain(settings.credentials, state, JoinRequest(node=settings.name, pool=settings.pool))
    address = _own_address(settings.address, member.servers[0].nodes)

    identity, revocations = member.identity, member.revocations
    context = tls.client_context(settings.credentials.ca, identity, revocations)
    contexts, sharing = Contexts(context, tls.server_context(identity, revocations)), settings.sharing
    cache = Cache(folders.cache(), sharing.cache_limit)
    peer = NodePeer(settings.name, cache.store, Pace(sharing.cpu_share * capacity.cpus), contexts)
    peer.tracking.use(server.shards for server in member.servers)
    bandwidth = Bandwidth(peer, sharing.bandwidth, sharing.bandwidth_share)
    supplies = Supplies(peer, cache, bandwidth.tried)
    channels, machine = member.channels(), _describe(settings)
    attendance = Attendance(channels, machine, revocations)

    def report() -> Report:
        if not attendance.connected:  # the tracker may have restarted with its server
            peer.tracking.report_again()
        return claims.report()

    def obey(wanted: Wanted) -> None:
        peer.tracking.use(server.shards for server in wanted.servers)
        claims.want(wanted.assignments)
        member.remember(wanted.servers)
        ready()

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(channels.close)
        shipper = await stack.enter_async_context(Shipper(channels).running())
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        site = Site(
            settings.name,
            address,
            state,
            supplies,
            settings.gpus,
            settings.builder,
            context,
            attendance.changed,
            allowance=settings.allowance,
            ship=shipper.ship,
        )
        claims = Claims(site, peer, Tickets(load_public_key(member.ticket_key), revocations), tasks)
        settings.monitor.sources.append(lambda: agent_figures(claims, attendance, peer, identity, state))
        settings.monitor.obstacle = lambda: "it is draining" * claims.draining
        door = listen(address, settings.port, contexts.server, VISITORS, claims.receive)
        machine.address = join_address(address, await stack.enter_async_context(door))
        log.info("%s offers %s at %s", settings.name, capacity, machine.address)
        await stack.enter_async_context(peer.attending(Attend(machine.address, settings.pool, dict(settings.labels))))
        duties = [
            tasks.create_task(attendance.run(report, obey)),
            tasks.create_task(member.keep_renewing(channels)),
            tasks.create_task(supplies.run()),
            tasks.create_task(bandwidth.run(address, state / "bandwidth.json", context)),
        ]
        if settings.warm:
            duties.append(tasks.create_task(keep_warm(channels, supplies)))
        await _await_signals(claims, settings)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await until(lambda: claims.released or not attendance.connected)
        for duty in duties:
            duty.cancel()


def _describe(settings: Settings) -> Machine:
    held = sorted(folders.cache().glob("unpacked/*/.complete"), key=lambda mark: mark.stat().st_mtime)
    return Machine(
        pool=settings.pool,
        boot=secrets.token_hex(8),
        platform=this_platform(),
        cpus=settings.capacity.cpus,
        memory=settings.capacity.memory,
        gpus=len(settings.gpus.ids),
        gpu_type=settings.gpus.type,
        gpu_speed=settings.gpus.speed,
        gpu_memory=settings.gpus.memory,
        labels=settings.labels,
        stable=settings.stable,
        builder=settings.builder,
        runtimes=[mark.parent.name for mark in held[-8:]],
    )


async def _await_signals(claims: Claims, settings: Settings) -> None:
    loop = asyncio.get_running_loop()
    drain, leave = asyncio.Event(), asyncio.Event()

    def on_signal(number: signal.Signals) -> None:
        seconds = 0 if number == signal.SIGINT else settings.drain_timeout
        log.info("%s: draining, for at most %g s", number.name, seconds)
        claims.drain()
        loop.call_later(seconds, claims.kill_all)
        drain.set()
        if number != signal.SIGUSR1:
            leave.set()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        loop.add_signal_handler(number, on_signal, number)
    await drain.wait()
    await until(lambda: claims.idle)
    drained_file(settings.state).touch()
    await leave.wait()


def _own_address(given: str | None, server: str) -> str:
    """Return the IP address that was given, or else the one from which this machine reaches a server."""
    host, port = (given, 0) if given else split_address(server)
    try:
        family, kind, _, _, target = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
        if given and target[0] in ("0.0.0.0", "::"):
            raise InvalidInput("--address must be the one address at which others reach this node")
        if given:
            return str(target[0])
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # this only looks up the route
            return str(probe.getsockname()[0])
    except OSError as error:
        raise InvalidInput(f"cannot find this node's address from {host!r} ({error}); give --address IP") from None
