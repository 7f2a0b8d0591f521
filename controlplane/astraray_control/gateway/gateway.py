"""`astraray gateway`: routers for every app, behind HTTP and gRPC."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from astraray import tls, values
from astraray.channels import Channels
from astraray.credentials import Credentials
from astraray.joining import Membership
from astraray.links import join_address
from astraray.routing.tables import Routers
from astraray_control.access import guarded_server
from astraray_control.gateway.calls import Calls
from astraray_control.gateway.http import Routes
from astraray_control.gateway.http_server import Patience, serve_http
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


async def serve(settings: Settings, ready: Callable[[], None] = lambda: None) -> None:
    """After SIGTERM it takes no new connection, and returns once its requests have their answers."""
    values.keep_buffers()
    credentials, listen = settings.credentials, settings.listen
    hosts = [*settings.hosts, listen, "localhost", "127.0.0.1"]
    member = await Membership.obtain(credentials, settings.state, JoinRequest(hosts=hosts))
    channels = Channels.to_servers(credentials.servers, credentials.ca, token=credentials.token)
    unreachable = f"no server answers at {', '.join(credentials.servers)}"
    routers = Routers(channels, credentials.ca, member.identity.ca.with_name("routes"), unreachable)
    calls = Calls(routers)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(channels.close)
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        stack.callback(tasks.create_task(routers.run()).cancel)
        await routers.loaded.wait()

        service, address = Gateway(calls), join_address(listen, settings.port + 1)
        rpc = await guarded_server(
            service.guard, address, member.identity, ["astraray.v1.Gateway"], limit=values.MAX_JSON
        )
        api_pb2_grpc.add_GatewayServicer_to_server(service, rpc)
        await rpc.start()
        stack.push_async_callback(rpc.stop, None)

        context = None if tls.is_loopback(listen) else tls.server_context(member.identity)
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
