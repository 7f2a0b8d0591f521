"""Commands that change and show apps."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from astraray_ops.cli import options

if TYPE_CHECKING:
    from astraray import AppStatus

_ROWS = 40


@click.command()
@click.argument("folder", metavar="DIR", type=options.PATH)
@click.option("--check/--no-check", default=True, help="Whether to import the entry point here first.")
@options.wait
@options.timeout
@options.fleet
def deploy(folder: Path, check: bool, wait: bool, timeout: float, fleet: str | None) -> None:
    """Deploy an app's folder, and wait until it serves.

    Example: astraray deploy examples/hello
    """
    from astraray_ops.cli.output import stages

    with options.connect(fleet, f"deploying {folder}") as connection:
        with stages() as progress:
            app = connection.deploy(folder, wait=wait, check=check, timeout=timeout, progress=progress)
        click.echo(_summary(app.status()))


@click.command()
@options.app
@click.option("--clusters", type=int, metavar="N", help="A fixed number of clusters.")
@click.option("--min", "low", type=int, metavar="N", help="The fewest clusters, when following the load.")
@click.option("--max", "high", type=int, metavar="N", help="The most clusters, when following the load.")
@click.option("--workers", multiple=True, metavar="GROUP=N", help="Workers of one group in each cluster.")
@options.wait
@options.timeout
@options.fleet
def scale(
    app: str,
    clusters: int | None,
    low: int | None,
    high: int | None,
    workers: tuple[str, ...],
    wait: bool,
    timeout: float,
    fleet: str | None,
) -> None:
    """Resize an app, until its manifest's own figures change.

    Example: astraray scale ocr --min 1 --max 20
    """
    from astraray_ops.cli.output import stages

    counts = {}
    for word in workers:
        group, _, count = word.partition("=")
        if not count.isdecimal():
            raise click.BadParameter(f"{word!r} is not GROUP=N, such as recognize=4", param_hint="--workers")
        counts[group] = int(count)
    with options.connect(fleet, f"scaling {app}") as connection, stages() as progress:
        status = connection.app(app).scale(
            clusters, min_clusters=low, max_clusters=high, workers=counts, wait=wait, timeout=timeout, progress=progress
        )
    click.echo(_summary(status))


@click.command()
@options.app
@options.wait
@options.timeout
@options.fleet
def rollback(app: str, wait: bool, timeout: float, fleet: str | None) -> None:
    """Go back to the version that served before.

    Example: astraray rollback ocr
    """
    from astraray_ops.cli.output import stages

    with options.connect(fleet, f"rolling {app} back") as connection, stages() as progress:
        status = connection.app(app).rollback(wait=wait, timeout=timeout, progress=progress)
    click.echo(_summary(status))


@click.command()
@options.app
@options.wait
@options.timeout
@options.fleet
def delete(app: str, wait: bool, timeout: float, fleet: str | None) -> None:
    """Remove an app, once its requests have finished.

    Example: astraray delete ocr
    """
    with options.connect(fleet, f"deleting {app}") as connection:
        connection.app(app).delete(wait=wait, timeout=timeout)
    click.echo(f"{app} is {'deleted' if wait else 'being deleted'}")


@click.command()
@options.any_app
@options.as_json
@options.fleet
def status(app: str | None, as_json: bool, fleet: str | None) -> None:
    """Show all apps, or one app's clusters.

    Example: astraray status ocr
    """
    from astraray_ops.cli.output import print_json, print_table

    with options.connect(fleet) as connection:
        found = connection.app(app).status() if app else connection.apps()
    if as_json:
        print_json(found)
    elif not isinstance(found, list):
        _describe(found)
    elif found:
        rows = ([a.name, a.state, a.version, f"{a.ready}/{a.wanted}", _note(a)] for a in found)
        print_table("APP STATE VERSION CLUSTERS NOTE", rows)
    else:
        click.echo("no apps; deploy one with `astraray deploy DIR`")


@click.command()
@options.any_app
@click.option("--limit", type=click.IntRange(1, 100_000), default=100, metavar="N", help="How many of the latest.")
@options.as_json
@options.fleet
def events(app: str | None, limit: int, as_json: bool, fleet: str | None) -> None:
    """Show what happened, and why.

    Example: astraray events ocr --limit 20
    """
    from astraray_ops.cli.output import print_json, print_table

    with options.connect(fleet) as connection:
        found = connection.events(app, limit=limit)
    if as_json:
        print_json(found)
    else:
        print_table("UTC EVENT OF BY WHY", ([e.at[:19].replace("T", " "), e.type, e.id, e.by, e.why] for e in found))


def _summary(app: "AppStatus") -> str:
    line = f"{app.name} is {app.state}: version {app.version}, {app.ready:,} of {app.wanted:,} clusters ready"
    return line + (f"; waiting: {app.waiting}" if app.waiting else "")


def _note(app: "AppStatus") -> str:
    return "; ".join(filter(None, [app.waiting, app.failure.strip().rpartition("\n")[2][:200]]))


def _describe(app: "AppStatus") -> None:
    from astraray_ops.cli.output import one_line, print_table

    click.echo(_summary(app))
    if app.version:
        bounds = f"{app.min_clusters} to {app.max_clusters} clusters" * (app.min_clusters != app.max_clusters)
        workers = [f"{count} {group} worker(s) each" for group, count in app.workers.items()]
        click.echo(", ".join(filter(None, [f"Python {app.python}", f"Ray {app.ray}", bounds, *workers])))
    if len(app.pools) > 1:
        click.echo()
        shares = (
            [it.pool, f"{it.wanted:,}", f"{it.ready:,}", f"{it.starting:,}", "up" if it.up else "away"]
            for it in app.pools
        )
        print_table("POOL WANTED READY STARTING SERVERS", shares)
    rows: list[list[object]] = []
    shown = 0
    for cluster in sorted(app.clusters, key=lambda it: it.state == "ready" and len(app.clusters) > _ROWS):
        if len(rows) >= _ROWS:
            break
        shown += 1
        own = [cluster.id, cluster.version, cluster.state, cluster.running, cluster.queued, f"{cluster.weight:.3g}"]
        about = [cluster.shape and f"shape {cluster.shape}", cluster.tier * (cluster.tier != "cheap"), *cluster.engines]
        for at, member in enumerate(cluster.members[:_ROWS]):
            note = ": ".join(filter(None, [member.state * (member.state != "ready"), member.detail]))
            notes = ", ".join(filter(None, [note] if at else [note, *about]))
            rows.append([*([""] * len(own) if at else own), member.group, member.node, notes])
    if rows:
        click.echo()
        print_table("CLUSTER VERSION STATE RUNNING QUEUED WEIGHT MEMBER NODE NOTE", rows)
    if (hidden := max(len(app.clusters), sum(it.ready + it.starting for it in app.pools)) - shown) > 0 and rows:
        click.echo(f"and {hidden:,} more")
    if app.failure:
        click.echo(f"\nVersion {app.failed_version} failed:" if app.failed_version else "\nLast failure:")
        click.echo("\n".join(f"  {one_line(line)}" for line in app.failure.splitlines()))


COMMANDS = [deploy, scale, rollback, delete, status, events]
