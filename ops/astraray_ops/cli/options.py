"""Options that several commands share."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from astraray import folders
from astraray_ops.cli import completing

if TYPE_CHECKING:
    from astraray import Fleet

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}


class Positive(click.ParamType):  # type: ignore[type-arg]
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = click.FLOAT.convert(value, param, ctx)
        if not 0 < number < math.inf:
            self.fail(f"{value} is not a positive number", param, ctx)
        return number


def size(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    from astraray.sizes import parse_size

    return parse_size(text) if text else None


def duration(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    """In seconds, or 0 for `never`."""
    if text is None:
        return None
    if text.strip().lower() == "never":
        return 0
    found = re.fullmatch(r"(\d{1,12}(?:\.\d{1,6})?) ?([smhdwy])", text.strip().lower(), re.ASCII)
    if not found or not float(found[1]):
        raise click.BadParameter(f"{text[:40]!r} is neither a time, such as 90s, 30m, 24h or 90d, nor `never`")
    return float(found[1]) * _UNITS[found[2]]


def urls(given: Iterable[str]) -> list[str]:
    return [url.strip() for text in given for url in text.split(",") if url.strip()]


def _address(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    host, colon, port = text.strip().rpartition(":")
    if not (colon and port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 2**16):
        raise click.BadParameter(f"{text!r} is not HOST:PORT, such as 127.0.0.1:7490, or :7490 for every address")
    return host.strip("[]"), int(port)


PATH = click.Path(path_type=Path)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

app = click.argument("app", shell_complete=completing.apps)
any_app = click.argument("app", required=False, shell_complete=completing.apps)
fleet = click.option(
    "--fleet",
    metavar="NAME|FILE",
    shell_complete=completing.fleets,
    help="A saved fleet, or a credentials file. Default: $ASTRARAY_FLEET, else the local one.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
wait = click.option("--wait/--no-wait", default=True, help="Whether to wait until it has taken effect.")
timeout = click.option("--timeout", type=Positive(), default=3600, metavar="SECONDS", help="How long to wait.")
deadline = click.option("--deadline", type=Positive(), metavar="SECONDS", help="Default: the manifest's.")
data = click.option("--data", metavar="JSON", help="The value to send.")
cpus = click.option("--cpus", type=Positive(), help="CPUs that a node offers. Default: the machine's.")
memory = click.option("--memory", callback=size, metavar="SIZE", help="Memory that a node offers, such as 8GiB.")
gpus = click.option("--gpus", type=click.IntRange(0, 64), metavar="N", help="GPUs that a node offers.")
state = click.option(
    "--state",
    type=PATH,
    metavar="DIR",
    callback=lambda context, _, path: (path or folders.home() / context.command.name).absolute(),
    help="Its own folder. Default: one in $ASTRARAY_HOME.",
)
metrics = click.option(
    "--metrics",
    callback=_address,
    metavar="HOST:PORT",
    help="Serve /metrics, /healthz and /readyz here, on plain HTTP.",
)
drain_timeout = click.option(
    "--drain-timeout",
    type=Positive(),
    default=25,
    show_default=True,
    metavar="SECONDS",
    help="How long requests may go on after SIGTERM.",
)


def connect(name: str | None, change: str = "") -> "Fleet":
    """A command that changes something says first which fleet it is about to change."""
    import astraray

    connection = astraray.connect(name)
    if change:
        click.echo(f"{change} on fleet {connection.name} ({', '.join(connection.servers)})", err=True)
    return connection
