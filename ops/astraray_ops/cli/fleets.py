"""Commands for the local fleet, and for nodes."""

import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from astraray import folders
from astraray.errors import DeadlineExceeded, InvalidInput
from astraray_ops.cli import completing, options

if TYPE_CHECKING:
    from astraray import Node

_ROWS = 50


@click.command()
@click.option("--nodes", type=click.IntRange(0, 64), metavar="N", help="How many nodes. Default: as before, or 2.")
@options.cpus
@options.memory
@options.gpus
@options.as_json
def up(nodes: int | None, cpus: float | None, memory: int | None, gpus: int | None, as_json: bool) -> None:
    """Start a local fleet in the background.

    It starts whatever of the fleet is not running. New sizes drain and restart the nodes.

    Example: astraray up --nodes 3 --cpus 2
    """
    from astraray_ops.cli.output import print_json, print_table, stages
    from astraray_ops.local_fleet import LocalFleet

    with stages() as progress:
        fleet = LocalFleet(progress).up(nodes, cpus, memory, gpus)
    click.echo(f"fleet local is up, with its state in {folders.home()}", err=True)
    if as_json:
        print_json(fleet)
        return
    print_table("NAME ROLE PID", ([part["name"], part["role"], part["pid"]] for part in fleet["processes"]))
    click.echo(f"\nHTTP gateway: {fleet['http']} (`astraray up --json` prints its token)")


@click.command()
def down() -> None:
    """Stop the local fleet, and keep its state.

    Example: astraray down
    """
    from astraray.progress import silent
    from astraray_ops.local_fleet import LocalFleet

    stopped = LocalFleet(silent).down()
    click.echo(f"fleet local in {folders.home()} {'is down' if stopped else 'was not running'}", err=True)


@click.command()
@click.option("--pool", default="", help="Only this pool's.")
@click.option("--state", type=click.Choice(["ready", "suspect", "draining", "lost"], case_sensitive=False))
@click.option("--after", default="", metavar="NODE", help="Start after this name.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help=f"Default: {_ROWS}, or all with --json.")
@options.as_json
@options.fleet
def nodes(pool: str, state: str | None, after: str, limit: int | None, as_json: bool, fleet: str | None) -> None:
    """Show the nodes, and how much of each is claimed.

    A large fleet gets totals by pool and state, and one page of nodes.

    Example: astraray nodes --state suspect
    """
    from astraray_ops.cli.output import print_json, print_table

    with options.connect(fleet) as connection:
        limit = limit or (None if as_json else _ROWS)
        found = connection.nodes(pool=pool, state=state or "", after=after, limit=limit)
        totals = [total for total in connection.node_totals() if pool in ("", total.pool)]
    for total in totals:
        if total.state == "unknown":
            click.echo(f"warning: no server of pool {total.pool} answers, so its nodes are missing", err=True)
    if as_json:
        print_json(found)
        return
    if len(found) == limit or len({total.pool for total in totals}) > 1:
        rows = (
            [it.pool, it.state, f"{it.nodes:,}", _of(it.claimed_cpus, it.cpus), _of(it.claimed_gpus, it.gpus)]
            for it in totals
        )
        print_table("POOL STATE NODES CPUS GPUS", rows)
        click.echo()
    print_table("NODE POOL STATE ADDRESS CPUS MEMORY GPUS CLAIMS NOTE", map(_row, found))
    if len(found) == limit:
        click.echo(f"\nfor the next page, add --after {found[-1].name}")


def _of(part: float, whole: float) -> str:
    return f"{round(part, 2):,.10g}/{round(whole, 2):,.10g}"


def _row(node: "Node") -> list[object]:
    from astraray.sizes import format_size

    gpus = f"{node.gpu_type or 'GPUs'} at {node.gpu_utilization:.0%}, speed {node.gpu_speed:g}" * bool(node.gpus)
    marks = [mark for mark in ("stable", "builder", "avoided") if getattr(node, mark)]
    labels = [f"{name}={value}" for name, value in sorted(node.labels.items())]
    return [
        *(node.name, node.pool, node.state, node.address, _of(node.claimed_cpus, node.cpus)),
        f"{format_size(node.claimed_memory)}/{format_size(node.memory)}",
        *(_of(node.claimed_gpus, node.gpus), len(node.claims), ", ".join(filter(None, [gpus, *marks, *labels]))),
    ]


@click.command()
@click.argument("node", required=False, shell_complete=completing.nodes)
@click.option("--undo", is_flag=True, help="Put a NODE that was drained by name back in use.")
@click.option("--state", type=options.PATH, metavar="DIR", help="Without a NODE: the agent's state folder.")
@options.wait
@options.timeout
@options.fleet
def drain(node: str | None, undo: bool, state: Path | None, wait: bool, timeout: float, fleet: str | None) -> None:
    """Take a node out of use, and wait for its requests.

    Without a NODE it drains this machine's agent, which needs no credentials and no server: use that in a PreStop
    hook. The node stays drained until its agent restarts.

    Example: astraray drain node-2
    """
    if node:
        with options.connect(fleet, f"{'undraining' if undo else 'draining'} {node}") as connection:
            connection.drain(node, undo=undo, wait=wait, timeout=timeout)
    elif undo:
        raise click.UsageError("--undo needs a NODE")
    else:
        _drain_here(state or folders.home() / "agent", timeout if wait else None)
    click.echo(f"{node or 'this node'} is {'in use' if undo else 'drained' if wait else 'draining'}")


def _drain_here(state: Path, timeout: float | None) -> None:
    from astraray_agent.state_files import drained_file
    from astraray_ops.pidfile import pid_file

    agent = pid_file(state)
    if not agent.signal(signal.SIGUSR1):
        raise InvalidInput(f"no agent runs in {state}; give its --state, or a NODE from `astraray nodes`")
    click.echo(f"draining the agent in {state}", err=True)
    start = time.monotonic()
    while timeout and agent.holder() and not drained_file(state).exists():
        if time.monotonic() > start + timeout:
            raise DeadlineExceeded(f"this node still runs requests after {timeout:g} s")
        time.sleep(0.05)


COMMANDS = [up, down, nodes, drain]
