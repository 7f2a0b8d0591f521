"""The daemon of a node."""

import re
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from astraray.errors import InvalidInput
from astraray_agent.labels import check_labels
from astraray_ops.cli import joining, options

F = TypeVar("F", bound=Callable[..., Any])


def _labels(context: click.Context, parameter: click.Parameter, words: tuple[str, ...]) -> dict[str, str]:
    labels = dict(word.partition("=")[::2] for word in words)
    try:
        check_labels(labels)
    except InvalidInput as error:
        raise click.BadParameter(str(error)) from None
    return labels


def _rate(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    from astraray.artifacts.orders import LEAST_RATE, parse_rate

    if text and parse_rate(text) < LEAST_RATE:
        raise click.BadParameter(f"{text} is less than 100kB/s")
    return parse_rate(text) if text else None


def _part(context: click.Context, parameter: click.Parameter, text: str) -> float:
    found = re.fullmatch(r"(\d*\.?\d+) ?(%?)", text, re.ASCII)
    if not found or not 0.01 <= (part := float(found[1]) / (100 if found[2] else 1)) <= 1:
        raise click.BadParameter(f"{text} is not from 1% to 100%, or from 0.01 to 1")
    return part


def _share(name: str, default: float, of: str) -> Callable[[F], F]:
    def check(context: click.Context, parameter: click.Parameter, share: float) -> float:
        if not 0.01 <= share <= 1:
            raise click.BadParameter(f"{share:g} is not from 0.01 to 1")
        return share

    words = f"The part of its {of} that transfers may use."
    return click.option(name, type=float, default=default, show_default=True, callback=check, help=words)


@click.command()
@joining.options
@click.option("--name", help="The node's name. Default: this machine's.")
@click.option("--address", metavar="IP", help="Where others reach it. Default: its address towards the servers.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="For requests and shards. Default: any free one."
)
@click.option("--pool", default="default", show_default=True, help="The pool to join.")
@click.option("--label", "labels", multiple=True, callback=_labels, metavar="KEY=VALUE", help="Such as zone=a.")
@click.option("--stable/--evictable", help="Whether it is expected to stay. Default: evictable.")
@click.option("--builder", is_flag=True, help="Build runtimes for clients on other platforms.")
@click.option("--share", default="100%", callback=_part, help="The part of the CPUs and memory for apps, such as 50%.")
@click.option(
    "--priority",
    type=click.Choice(["low", "normal"], case_sensitive=False),
    default="low",
    show_default=True,
    help="Of apps, for CPU, disk and memory, beside the machine's other work.",
)
@click.option("--warm", is_flag=True, help="Fetch and unpack the apps' runtimes before they are needed.")
@options.cpus
@options.memory
@options.gpus
@click.option("--gpu-type", metavar="NAME", help="Default: what the driver says.")
@click.option("--gpu-speed", type=options.Positive(), help="Relative to other GPUs. Default: by its type.")
@click.option("--cache-limit", callback=options.size, metavar="SIZE", help="Default: half of the cache's disk.")
@click.option("--bandwidth", callback=_rate, metavar="RATE", help="Such as 10Gbit/s. Default: it is measured.")
@_share("--bandwidth-share", 0.7, "bandwidth")
@_share("--cpu-share", 0.25, "CPUs")
@options.drain_timeout
@options.metrics
@options.state
def agent(
    join: str | None,
    credentials: Path | None,
    name: str | None,
    address: str | None,
    port: int,
    pool: str,
    labels: dict[str, str],
    stable: bool,
    builder: bool,
    share: float,
    priority: str,
    warm: bool,
    cpus: float | None,
    memory: int | None,
    gpus: int | None,
    gpu_type: str | None,
    gpu_speed: float | None,
    cache_limit: int | None,
    bandwidth: int | None,
    bandwidth_share: float,
    cpu_share: float,
    drain_timeout: float,
    metrics: tuple[str, int] | None,
    state: Path,
) -> None:
    """Make this machine a node.

    SIGTERM drains it and exits. SIGINT exits at once.

    Example: astraray agent --join TOKEN --label zone=a
    """
    from astraray.manifest import Resources
    from astraray.monitor import Monitor
    from astraray_agent.agent import Settings, Sharing, serve
    from astraray_agent.gpus import find_gpus
    from astraray_agent.hardware import Allowance, cores_for, detect, share_of
    from astraray_ops.daemon import run_daemon

    machine, found = share_of(detect(), share), find_gpus(gpus, gpu_type, gpu_speed)
    settings = Settings(
        name=name or socket.gethostname().lower().replace("_", "-"),
        state=state,
        credentials=joining.credentials(join, credentials, state),
        capacity=Resources(cpus or machine.cpus, memory or machine.memory, len(found.ids)),
        gpus=found,
        pool=pool,
        labels=labels,
        stable=stable,
        builder=builder,
        warm=warm,
        address=address,
        port=port,
        drain_timeout=drain_timeout,
        sharing=Sharing(cache_limit, bandwidth, bandwidth_share, cpu_share),
        allowance=Allowance(priority == "low", cores_for(share)),
        monitor=Monitor(metrics),
    )
    run_daemon("agent", state, settings.monitor.around(lambda ready: serve(settings, ready), state))


COMMANDS = [agent]
