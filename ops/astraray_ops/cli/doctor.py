"""The command that checks a machine and its fleet."""

from pathlib import Path

import click

from astraray_ops.cli import options

_COLOURS = {"ok": "green", "warning": "yellow", "failure": "red"}


@click.command()
@click.option(
    "--state",
    "states",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    multiple=True,
    metavar="DIR",
    help="A daemon's folder. Default: all those in $ASTRARAY_HOME.",
)
@options.as_json
@options.fleet
def doctor(states: tuple[Path, ...], as_json: bool, fleet: str | None) -> int:
    """Check ports, clocks, certificates, disks and etcd.

    It works on a laptop, a server or a node, also while the fleet is down, and says what to do about each problem.
    It changes nothing. A failure makes it exit with 1; a warning does not.

    Example: astraray doctor --state /var/lib/astraray/agent
    """
    import asyncio

    from astraray_ops.cli.output import one_line, print_json
    from astraray_ops.doctor.rounds import examine

    found = asyncio.run(examine(fleet, [state.absolute() for state in states]))
    failures, warnings = (sum(it.level == level for it in found) for level in ("failure", "warning"))
    if as_json:
        print_json(found)
    else:
        for it in found:
            level = click.style(it.level.ljust(8), fg=_COLOURS[it.level])
            click.echo(f"{level} {it.check:<13} {one_line(it.subject)}: {one_line(it.found)}")
            if it.remedy:
                click.echo(f"{'':<22} {one_line(it.remedy)}")
        click.echo(f"{len(found)} checks: {failures} failure(s), {warnings} warning(s)")
    return int(bool(failures))


COMMANDS = [doctor]
