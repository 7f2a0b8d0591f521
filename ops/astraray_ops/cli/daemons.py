"""The daemons of the control plane."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import click

from astraray.errors import InvalidInput
from astraray_ops.cli import options

_PORT = click.IntRange(1, 65530)
_listen = click.option("--listen", default="127.0.0.1", show_default=True, metavar="IP", help="Where to listen.")


@click.command()
@options.state
@_listen
@click.option("--port", type=_PORT, default=7400, show_default=True, help="The API's. It takes the next four too.")
@click.option("--advertise", metavar="HOST", help="How others reach it. Default: the address that it listens on.")
@click.option("--name", help="Unique among the servers. Default: its address.")
@click.option("--keys", type=options.PATH, metavar="DIR", help="The fleet's keys. Default: made once, in its folder.")
@click.option("--etcd", multiple=True, metavar="URL,...", help="etcd's endpoints. Default: it runs its own.")
@click.option("--etcd-ca", type=options.FILE, help="With the next two: the PEM files for that etcd.")
@click.option("--etcd-cert", type=options.FILE)
@click.option("--etcd-key", type=options.FILE)
def server(
    state: Path,
    listen: str,
    port: int,
    advertise: str | None,
    name: str | None,
    keys: Path | None,
    etcd: tuple[str, ...],
    etcd_ca: Path | None,
    etcd_cert: Path | None,
    etcd_key: Path | None,
) -> None:
    """Run a control-plane server.

    It writes admin.json, node.json and gateway.json in its folder: the credentials of users, agents and gateways.

    Example: astraray server --listen 10.0.0.5
    """
    from astraray.links import join_address
    from astraray_control.keys import Keys
    from astraray_control.server import Settings, serve
    from astraray_control.store import own_etcd
    from astraray_ops.daemon import run_daemon
    from astraray_ops.etcd_access import child_etcd, client_identity

    host = advertise or listen
    if host in ("0.0.0.0", "::"):
        raise InvalidInput(f"with --listen {listen}, say how others reach this server: --advertise HOST")
    endpoints = [url.strip() for urls in etcd for url in urls.split(",") if url.strip()] or [
        own_etcd.endpoint(port + 3)
    ]

    async def start(ready: Callable[[], None]) -> None:
        secrets = Keys(keys or state / "keys")
        identity = client_identity(state, endpoints, [etcd_ca, etcd_cert, etcd_key], secrets.etcd)
        async with contextlib.AsyncExitStack() as stack:
            if not etcd:
                command = own_etcd.command(state / "etcd", secrets.etcd, port + 3, port + 4)
                await stack.enter_async_context(child_etcd(command, state / "etcd"))
            me = name or join_address(host, port)
            await serve(Settings(me, state, secrets, listen, host, port, endpoints, identity), ready)

    run_daemon("server", state, start)


@click.command()
@click.option("--credentials", type=options.FILE, required=True, help="A server's gateway.json.")
@_listen
@click.option("--port", type=_PORT, default=7480, show_default=True, help="HTTP's. gRPC has the next one.")
@click.option("--host", "hosts", multiple=True, metavar="NAME", help="A name or address for its certificate.")
@options.drain_timeout
@options.state
def gateway(
    credentials: Path, listen: str, port: int, hosts: tuple[str, ...], drain_timeout: float, state: Path
) -> None:
    """Run an HTTP and gRPC gateway.

    It speaks plain HTTP on loopback, and HTTPS anywhere else.

    Example: astraray gateway --credentials gateway.json
    """
    from astraray.credentials import Credentials
    from astraray_control.gateway.gateway import Settings, serve
    from astraray_ops.daemon import run_daemon

    settings = Settings(state, Credentials.load(credentials), listen, port, hosts, drain_timeout)
    run_daemon("gateway", state, lambda ready: serve(settings, ready))


COMMANDS = [server, gateway]
