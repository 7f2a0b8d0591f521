"""`astraray gateway`: routers for every app, behind HTTP and gRPC."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from astraray import tls, values, vitals
from astraray.credentials import Credentials
from astraray.joining import Membership
from astraray.links import join_address
from astraray.routing.tables import Routers
from astraray.tracing import spans
from astraray_control.access import guarded_server
from astraray_control.gateway.calls import Calls
from astraray_control.gateway.http import Routes
from astraray_control.gateway.http_server import Patience, serve_http
from astraray_control.gateway.own_certificate import Https, OwnCertificate
from astraray_control.gateway.rpc import Gateway
from astraray_proto import api_pb2_grpc
from astraray_proto.api_pb2 import JoinRequest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    state: Path
    credentials: Credentials
    listen: str
    port: int
    """HTTP's. gRPC has the next one."""
    hosts: Sequence[str]
    drain_timeout: float
    own_certificate: tuple[Path, Path] | None = None
    """The operator's chain and key, in place of the fleet's."""


async def serve(settings: Settings, ready: Callable[[], None] = lambda: None) -> None:
    """After SIGTERM it takes no new connection, and returns once its requests have their answers."""
    values.keep_buffers()
    credentials, listen = settings.credentials, settings.listen
    hosts = [*settings.hosts, listen, "localhost", "127.0.0.1"]
    own = settings.own_certificate and OwnCertificate(*settings.own_certificate, settings.state / "own-tls")
    member = await Membership.obtain(credentials, settings.state, JoinRequest(hosts=hosts))
    channels, shown = member.channels(), own.identity if own else member.identity
    unreachable = f"no server answers at {', '.join(credentials.servers)}"
    routers = Routers(channels, credentials.ca, member.identity.ca.with_name("routes"), unreachable)
    calls = Calls(routers)
    calls.metrics.sources.append(lambda: vitals.certificates(shown))
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(channels.close)
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        stack.push_async_callback(asyncio.to_thread, spans.flush)
        for duty in (routers.run(), member.keep_renewing(channels), *([own.follow()] if own else [])):
            stack.callback(tasks.create_task(duty).cancel)
        await routers.loaded.wait()

        service, address = Gateway(calls), join_address(listen, settings.port + 1)
        rpc = await guarded_server(service.guard, address, shown, ["astraray.v1.Gateway"], limit=values.MAX_JSON)
        api_pb2_grpc.add_GatewayServicer_to_server(service, rpc)
        await rpc.start()
        stack.push_async_callback(rpc.stop, None)

        context = None if tls.is_loopback(listen) and not own else Https(shown).context
        http = await stack.enter_async_context(serve_http(Routes(calls), listen, settings.port, context, Patience()))
        url = f"{'https' if context else 'http'}://{join_address(listen, settings.port)}"
        log.info("serving %s, and gRPC at %s", url, address)

        leave = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, leave.set)
        ready()
        await leave.wait()
        calls.leaving = True
        http.leave()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(settings.drain_timeout):
                await rpc.stop(settings.drain_timeout)
                await http.drain()
