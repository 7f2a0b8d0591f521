"""Commands for operators."""

from pathlib import Path

import click

from astraray import folders
from astraray_ops.cli import options


@click.group()
def admin() -> None:
    """Check and inspect the fleet's store."""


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


COMMANDS = [admin]
