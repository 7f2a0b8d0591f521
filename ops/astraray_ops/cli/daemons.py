"""The daemons of the control plane."""

import contextlib
import gc
from collections.abc import Callable
from pathlib import Path

import click

from astraray.errors import InvalidInput
from astraray_ops.cli import joining, options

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
@click.option("--pool", default="default", show_default=True, help="The pool whose nodes it keeps.")
@click.option("--pool-etcd", multiple=True, metavar="URL,...", help="An etcd of the pool's own, with the same files.")
@click.option("--heartbeat", type=click.FloatRange(1, 300), metavar="SECONDS", help="For a new pool. Default: 1.")
@click.option(
    "--certificate-lifetime",
    callback=options.duration,
    metavar="TIME",
    help="Of the certificates that it signs, which renew themselves. Default: 10d.",
)
@options.metrics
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
    pool: str,
    pool_etcd: tuple[str, ...],
    heartbeat: float | None,
    certificate_lifetime: float | None,
    metrics: tuple[str, int] | None,
) -> None:
    """Run a control-plane server.

    It writes admin.json in its folder. With that as --fleet, `astraray admin token create` lets others in.

    Example: astraray server --listen 10.0.0.5
    """
    from astraray.links import join_address
    from astraray.manifest import check_name
    from astraray.monitor import Monitor
    from astraray_control.keys import Keys
    from astraray_control.server import Settings, serve
    from astraray_control.store import own_etcd
    from astraray_ops.daemon import run_daemon
    from astraray_ops.etcd_access import child_etcd, client_identity
    from astraray_ops.key_parcels import existing_keys

    host = advertise or listen
    if host in ("0.0.0.0", "::"):
        raise InvalidInput(f"with --listen {listen}, say how others reach this server: --advertise HOST")
    check_name("pool", pool)
    if certificate_lifetime is not None and not 10 <= certificate_lifetime <= 366 * 86400:
        raise click.BadParameter("it is from 10s to 1y", param_hint="--certificate-lifetime")
    endpoints, pool_endpoints = options.urls(etcd) or [own_etcd.endpoint(port + 3)], options.urls(pool_etcd)
    if set(pool_endpoints) & set(endpoints):
        pool_endpoints = []
    # A large pool is millions of long-lived objects, which the collector would walk again and again.
    gc.set_threshold(50_000, 20, 100)

    monitor = Monitor(metrics)

    async def start(ready: Callable[[], None]) -> None:
        # An etcd that trusts the fleet's own CA would never trust keys that are made only now.
        on_our_ca = not etcd_cert and any(url.startswith("https://") for url in options.urls(etcd))
        secrets = (existing_keys if on_our_ca else Keys)(keys or state / "keys")
        secrets.lifetime = certificate_lifetime or secrets.lifetime
        files = [etcd_ca, etcd_cert, etcd_key]
        identity = client_identity(state, endpoints, files, secrets.etcd)
        # So `astraray admin etcdctl --state DIR/pool` reaches the pool's etcd.
        pool_identity = client_identity(state / "pool", pool_endpoints or endpoints, files, secrets.etcd)
        async with contextlib.AsyncExitStack() as stack:
            if not etcd:
                command = own_etcd.command(state / "etcd", secrets.etcd, port + 3, port + 4)
                await stack.enter_async_context(child_etcd(command, state / "etcd"))
            me = name or join_address(host, port)
            await serve(
                Settings(
                    me,
                    state,
                    secrets,
                    listen,
                    host,
                    port,
                    endpoints,
                    identity,
                    pool,
                    pool_endpoints,
                    pool_identity,
                    heartbeat,
                    monitor=monitor,
                ),
                ready,
            )

    run_daemon("server", state, monitor.around(start, state))


@click.command()
@joining.options
@_listen
@click.option("--port", type=_PORT, default=7480, show_default=True, help="HTTP's. gRPC has the next one.")
@click.option("--host", "hosts", multiple=True, metavar="NAME", help="A name or address for its certificate.")
@click.option(
    "--tls-cert", type=options.FILE, help="Your own certificate chain, in PEM. It is read again as it changes."
)
@click.option("--tls-key", type=options.FILE, help="Its key.")
@options.drain_timeout
@options.state
def gateway(
    join: str | None,
    credentials: Path | None,
    listen: str,
    port: int,
    hosts: tuple[str, ...],
    tls_cert: Path | None,
    tls_key: Path | None,
    drain_timeout: float,
    state: Path,
) -> None:
    """Run an HTTP and gRPC gateway.

    It speaks HTTPS, except on loopback without --tls-cert.

    Example: astraray gateway --join TOKEN --listen 10.0.0.7 --tls-cert chain.pem --tls-key key.pem
    """
    from astraray_control.gateway.gateway import Settings, serve
    from astraray_ops.daemon import run_daemon

    if bool(tls_cert) != bool(tls_key):
        raise click.UsageError("give both --tls-cert and --tls-key, or neither")
    own = (tls_cert, tls_key) if tls_cert and tls_key else None
    settings = Settings(state, joining.credentials(join, credentials, state), listen, port, hosts, drain_timeout, own)
    run_daemon("gateway", state, lambda ready: serve(settings, ready))


@click.command()
@click.option("--credentials", type=options.FILE, help="A server's relay.json. Default: the local fleet's.")
@click.option("--nodes", type=click.IntRange(1, 2_000_000), required=True, metavar="N")
@click.option("--pool", default="default", show_default=True)
@click.option("--prefix", default="sim", show_default=True, help="The start of their names.")
@click.option("--cpus", type=options.Positive(), default=8, show_default=True)
@click.option("--memory", callback=options.size, default="32GiB", metavar="SIZE", show_default=True)
@click.option("--gpus", type=click.IntRange(0, 64), default=0, metavar="N")
@click.option("--gpu-type", default="", metavar="NAME")
@click.option("--stable/--evictable")
@options.state
def simulate(
    credentials: Path | None,
    nodes: int,
    pool: str,
    prefix: str,
    cpus: float,
    memory: int,
    gpus: int,
    gpu_type: str,
    stable: bool,
    state: Path,
) -> None:
    """Add simulated nodes, to try the control plane at scale.

    They take claims like real nodes and run nothing, so keep them away from a fleet that serves.

    Example: astraray simulate --nodes 10000
    """
    import asyncio

    from astraray import folders
    from astraray.credentials import LOCAL, Credentials
    from astraray.runtimes import this_platform
    from astraray_ops.daemon import run_daemon
    from astraray_ops.simulated import relays_for
    from astraray_proto.internal_pb2 import Machine

    hardware = Machine(platform=this_platform(), cpus=cpus, memory=memory, gpus=gpus, gpu_type=gpu_type, stable=stable)
    names = [f"{prefix}-{number:0{len(str(nodes - 1))}}" for number in range(nodes)]
    secret = Credentials.load(credentials or folders.home() / LOCAL / "server" / "relay.json")

    async def start(ready: Callable[[], None]) -> None:
        async with contextlib.AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
            relays = await relays_for(stack, secret, state, pool, names, lambda _, machine: machine.MergeFrom(hardware))
            for relay in relays:
                tasks.create_task(relay.run())
            while any(relay.unwelcomed for relay in relays):
                await asyncio.sleep(0.1)
            click.echo(f"{nodes:,} simulated nodes have joined pool {pool}; Ctrl-C ends them", err=True)
            ready()

    run_daemon("simulation", state, start)


COMMANDS = [server, gateway, simulate]
