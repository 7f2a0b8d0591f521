"""Commands that spread a control plane over machines: its keys, and an etcd cluster."""

import os
import sys
from pathlib import Path

import click

from astraray import folders
from astraray.errors import InvalidInput
from astraray_ops.cli import options

_keys_folder = click.option(
    "--state",
    "folder",
    type=options.PATH,
    metavar="DIR",
    callback=lambda _, __, path: (path or folders.home() / "server").absolute() / "keys",
    help="A server's folder. Default: the one in $ASTRARAY_HOME.",
)


@click.group()
def keys() -> None:
    """Make the fleet's keys, and pass them to another server.

    Example: astraray admin keys export | ssh server-2 astraray admin keys import
    """


@keys.command()
@_keys_folder
def create(folder: Path) -> None:
    """Make a new fleet's keys, ahead of its first server.

    Keys that are there already stay as they are.

    Example: astraray admin keys create
    """
    from astraray_control.keys import Keys
    from astraray_ops.key_parcels import fingerprint, has_keys

    verb = "kept" if has_keys(folder) else "made"
    click.echo(f"{verb} the keys of fleet {fingerprint(Keys(folder))} in {folder}")


@keys.command()
@_keys_folder
def export(folder: Path) -> None:
    """Write the keys to a pipe. Whoever reads them owns the fleet.

    Example: astraray admin keys export | ssh server-2 astraray admin keys import
    """
    from astraray_ops.key_parcels import pack

    if sys.stdout.isatty():
        raise InvalidInput("the keys are secret, so they are not shown; pipe them to `astraray admin keys import`")
    click.echo(pack(folder), nl=False)


@keys.command("import")
@_keys_folder
def import_(folder: Path) -> None:
    """Read the keys from a pipe. It never replaces other keys.

    Example: ssh server-1 astraray admin keys export | astraray admin keys import
    """
    from astraray_ops.key_parcels import LARGEST, fingerprint, unpack

    if sys.stdin.isatty():
        raise InvalidInput("pipe the output of `astraray admin keys export` to this command")
    click.echo(f"the keys of fleet {fingerprint(unpack(sys.stdin.buffer.read(LARGEST), folder))} are in {folder}")


@click.command("etcd-members")
@click.argument("addresses", metavar="HOST[:PORT]...", nargs=-1, required=True)
@click.option("--out", type=options.PATH, required=True, metavar="DIR", help="Where to write the files.")
@_keys_folder
def etcd_members(addresses: tuple[str, ...], out: Path, folder: Path) -> None:
    """Write one file for each member of an etcd cluster, with a certificate from the fleet's etcd CA.

    Name every member. Each file is secret, and goes to `astraray etcd --member` on its machine. This prints the
    value for a server's --etcd.

    Example: astraray admin etcd-members 10.0.0.1 10.0.0.2 10.0.0.3 --out members
    """
    from astraray_ops.etcd_members import issue_members
    from astraray_ops.key_parcels import existing_keys

    members = issue_members(existing_keys(folder).etcd, addresses)
    for member in members:
        member.save(path := out / f"{member.seat.name}.json")
        click.echo(f"wrote {path}", err=True)
    click.echo(",".join(member.seat.client_url for member in members))


@click.command()
@click.option("--member", "file", type=options.FILE, required=True, help="From `astraray admin etcd-members`.")
@click.option("--existing", is_flag=True, help="Join a running cluster, after `etcdctl member add`.")
@click.option("--listen", metavar="IP", help="Default: the member's address, or all addresses if that is a name.")
@options.state
@click.argument("more", metavar="[-- ETCD_FLAGS...]", nargs=-1, type=click.UNPROCESSED)
def etcd(file: Path, existing: bool, listen: str | None, state: Path, more: tuple[str, ...]) -> None:
    """Run one member of an etcd cluster, with mutual TLS.

    It becomes the etcd on PATH, or else conda-forge's.

    Example: astraray etcd --member 10.0.0.1.json
    """
    from astraray.runtimes.conda import fetch_program
    from astraray.tls import Identity
    from astraray_ops.etcd_members import Member, flags

    member = Member.load(file)
    program = fetch_program("etcd", "etcd", folders.cache(), lambda step: click.echo(step.message, err=True))
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    identity = member.save_identity(Identity.at(state / "tls"))
    os.execv(program, [str(program), *flags(member, state / "data", identity, listen, existing=existing), *more])


COMMANDS = [etcd]
ADMIN_COMMANDS = [keys, etcd_members]
