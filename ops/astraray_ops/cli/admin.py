"""Commands for operators."""

from pathlib import Path

import click

from astraray import folders
from astraray_ops.cli import options


@click.group()
def admin() -> None:
    """Tokens, backups, migrations, etcd and throttles.

    Example: astraray admin backup fleet.backup
    """


@admin.command()
@options.as_json
@options.fleet
def verify(as_json: bool, fleet: str | None) -> int:
    """Replay every event, and compare with the state.

    Example: astraray admin verify
    """
    from astraray_ops.cli.output import print_json

    with options.connect(fleet) as connection:
        found = connection.verify()
    if as_json:
        print_json(found)
    else:
        click.echo("\n".join(found.problems) or f"ok: {found.events:,} events replay to the stored state")
    return int(bool(found.problems))


@admin.command(context_settings={"ignore_unknown_options": True})
@click.option("--state", type=options.PATH, metavar="DIR", help="A server's folder. Default: the local fleet's.")
@click.argument("arguments", metavar="-- ARGS...", nargs=-1, type=click.UNPROCESSED)
def etcdctl(state: Path | None, arguments: tuple[str, ...]) -> None:
    """Run etcdctl with the fleet's endpoints and certificates.

    Only servers hold those, so run it on a server's machine.

    Example: astraray admin etcdctl -- get --prefix /astraray/apps/
    """
    import os

    from astraray.credentials import LOCAL
    from astraray_ops.etcd_access import exec_etcdctl

    if not state and os.environ.get("ASTRARAY_FLEET", LOCAL) not in (LOCAL, ""):
        raise click.UsageError("another fleet than the local one is chosen; give --state, its server's folder")
    states = [state] if state else [folders.home() / LOCAL / "server", folders.home() / "server"]
    exec_etcdctl(states, arguments, lambda step: click.echo(step.message, err=True))


@admin.command()
@click.argument("rate", metavar="[RATE|off]", required=False)
@click.option("--pool", metavar="NAME", help="Only this pool's nodes.")
@click.option("--label", metavar="KEY=VALUE", help="Only the nodes with this label, such as rack=r7.")
@options.as_json
@options.fleet
def throttle(rate: str | None, pool: str | None, label: str | None, as_json: bool, fleet: str | None) -> None:
    """Limit the shard traffic of the fleet, a pool or a label, and list the limits.

    The limit is on the sum of what those nodes receive, and again on the sum of what they send.

    Example: astraray admin throttle 500MB/s --label rack=r7
    """
    from astraray.artifacts.orders import FLEET, parse_rate
    from astraray_ops.cli.output import print_json, print_table

    chosen = [f"{kind}:{name}" for kind, name in (("pool", pool), ("label", label)) if name is not None]
    if len(chosen) > 1:
        raise click.UsageError("give --pool or --label, not both")
    if chosen and rate is None:
        raise click.UsageError("give a rate, such as 100MB/s, or off")
    scope = "" if rate is None else next(iter(chosen), FLEET)
    limit = 0 if rate in (None, "off") else parse_rate(str(rate))
    with options.connect(fleet, scope and f"{'throttling' if limit else 'unthrottling'} {scope}") as connection:
        limits = dict(sorted(connection.throttle(scope, limit).items()))
    if as_json:
        print_json(limits)
    else:
        print_table("SCOPE LIMIT", ((name, f"{each / 1e6:,g} MB/s") for name, each in limits.items()))


COMMANDS = [admin]
