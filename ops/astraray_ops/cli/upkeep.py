"""Commands that work on etcd itself, from a server's machine: backup, restore and migrate."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from astraray.errors import InvalidInput
from astraray_ops.cli import options

if TYPE_CHECKING:
    from astraray.progress import Step
    from astraray_ops.backups.archive import Totals
    from astraray_ops.etcd_reach import Site

Pools = dict[str, list[str]]


def _pools(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> Pools:
    pools = {name.strip(): options.urls([urls]) for name, _, urls in (text.partition("=") for text in given)}
    if not all(pools) or not all(pools.values()):
        raise click.BadParameter("write POOL=URL, or POOL=URL,URL,URL")
    return pools


def _on_site(command: Callable[..., Any]) -> Callable[..., Any]:
    @click.option("--state", type=options.PATH, metavar="DIR", help="A server's folder. Default: the local fleet's.")
    @click.option("--keys", type=options.PATH, metavar="DIR", help="As for the server.")
    @click.option("--etcd", multiple=True, metavar="URL,...", help="Default: the etcd that the server last used.")
    @click.option("--etcd-ca", type=options.FILE, help="With the next two: as for the server.")
    @click.option("--etcd-cert", type=options.FILE)
    @click.option("--etcd-key", type=options.FILE)
    @click.option("--pool-etcd", multiple=True, callback=_pools, metavar="POOL=URL,...", help="A pool's own etcd.")
    @options.as_json
    @functools.wraps(command)
    def on_site(state: Path | None, keys: Path | None, etcd: tuple[str, ...], **rest: Any) -> Any:
        from astraray_ops.etcd_reach import Site

        files = [rest.pop(name) for name in ("etcd_ca", "etcd_cert", "etcd_key")]
        site = Site.choose(state, keys, options.urls(etcd), files)
        try:
            return command(site, **rest)
        finally:
            site.hand_back()

    return on_site


_without_pool = click.option("--without-pool", multiple=True, metavar="POOL", help="Leave out a pool's own etcd.")


def _say(step: "Step") -> None:
    click.echo(step.message, err=True)


def _describe(totals: "Totals") -> str:
    from astraray.sizes import format_size

    return f"{totals.keys:,} keys and {format_size(totals.shard_bytes)} of artifacts (pools: {', '.join(totals.pools)})"


@contextlib.contextmanager
def _creating(path: Path) -> Iterator[IO[bytes]]:
    """The file appears whole or not at all, so a failed backup never takes the place of a good one."""
    import os
    import tempfile

    if str(path) == "-":
        if sys.stdout.isatty():
            raise InvalidInput("a backup is not for a terminal; pipe it, or name a file")
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise InvalidInput(f"cannot write {path}; name a file in a folder that exists, or - for standard output")
    handle, partial = tempfile.mkstemp(dir=path.parent, prefix=".partial-")
    try:
        with os.fdopen(handle, "wb") as file:
            yield file
            file.flush()
            os.fsync(handle)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)


@click.command()
@click.argument("file", type=click.Path(allow_dash=True, path_type=Path))
@click.option("--artifacts/--no-artifacts", default=True, help="Whether to include code, runtimes and models.")
@_without_pool
@_on_site
def backup(
    site: "Site", file: Path, artifacts: bool, without_pool: tuple[str, ...], pool_etcd: Pools, as_json: bool
) -> None:
    """Write the fleet's state, keys and artifacts to one file, or with - to a pipe.

    Run it on a server's machine; the fleet may be running or not. Whoever reads the file owns the fleet.

    Example: astraray admin backup fleet.backup
    """
    import asyncio

    from astraray.artifacts.shards import ShardStore
    from astraray_ops.backups.saving import save
    from astraray_ops.cli.output import print_json
    from astraray_ops.etcd_reach import reaching

    if (piped := str(file) == "-") and as_json:
        raise click.UsageError("the backup and --json cannot share standard output")
    authority = site.existing_keys().etcd

    async def run(out: IO[bytes]) -> "Totals":
        async with reaching(site, authority, _say) as reach:
            etcds = await reach.all(pool_etcd, without_pool)
            return await save(out, etcds, site.keys, ShardStore(site.shards) if artifacts else None, _say)

    with _creating(file) as out:
        totals = asyncio.run(run(out))
    if as_json:
        print_json(totals)
    else:
        click.echo(f"backed up {_describe(totals)}", err=piped)


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option("--replace", is_flag=True, help="Discard the state that etcd holds now.")
@click.option("--check", is_flag=True, help="Only check that the file is whole, and say what it holds.")
@click.option("--keys-only", is_flag=True, help="Only put the keys in place, to make a new etcd cluster with them.")
@_on_site
def restore(
    site: "Site", file: IO[bytes], replace: bool, check: bool, keys_only: bool, pool_etcd: Pools, as_json: bool
) -> None:
    """Bring back a fleet from a backup file, or with - from a pipe.

    Run it on one server's machine. Running servers, agents and gateways follow. If it is interrupted, run it again.

    Example: astraray admin restore fleet.backup
    """
    import asyncio

    import msgspec

    from astraray_ops.backups.restoring import check_fit, install_keys, places
    from astraray_ops.backups.restoring import restore as put_back
    from astraray_ops.backups.staging import Stage, checked, staged
    from astraray_ops.cli.output import print_json
    from astraray_ops.etcd_reach import reaching

    async def run(stage: Stage) -> tuple[int, bool]:
        check_fit(stage, site)
        others = places(stage.header, pool_etcd)
        async with reaching(site, stage.keys.etcd, _say) as reach:
            etcds = [await reach.root(create=True), *map(reach.at, others)]
            return await put_back(stage, site, etcds, replace, _say), reach.started

    if file.isatty():
        raise InvalidInput("name a backup file, or pipe one to this command")
    more: dict[str, int]
    if check:
        totals, more, said = checked(file), {}, "the backup is whole: made at {made}, with {what}"
    elif keys_only:
        with staged(file, site.state, keep_shards=False) as stage:
            check_fit(stage, site)
            install_keys(stage, site)
        totals, more, said = stage.totals, {}, "restored only the keys of the backup of {made}"
    else:
        click.echo(f"restoring {'the local fleet' if site.local else f'the fleet of {site.state}'}", err=True)
        with staged(file, site.state) as stage:
            totals, (epoch, idle) = stage.totals, asyncio.run(run(stage))
        start = "run `astraray up`" if site.local else "start the server"
        more, said = {"epoch": epoch}, "restored {what} as of {made}" + (f"; {start}" if idle else "")
    if as_json:
        print_json(msgspec.structs.asdict(totals) | more)
    else:
        click.echo(said.format(made=totals.made, what=_describe(totals)))


@click.command()
@click.option("--dry-run", is_flag=True, help="Try every record, say what would change, and write nothing.")
@_without_pool
@_on_site
def migrate(site: "Site", dry_run: bool, without_pool: tuple[str, ...], pool_etcd: Pools, as_json: bool) -> None:
    """Bring the stored state to this release's format.

    Run it on a server's machine. Apps keep serving meanwhile. If it is interrupted, run it again.

    Example: astraray admin migrate --dry-run
    """
    import asyncio

    from astraray_migrations import migrating, numbered
    from astraray_ops.cli.output import print_json
    from astraray_ops.etcd_reach import reaching

    authority, migrations = site.existing_keys().etcd, numbered.MIGRATIONS

    async def run() -> dict[str, list[migrating.Planned]]:
        async with reaching(site, authority, _say) as reach:
            etcds = {",".join(it.endpoints): it.client for it in await reach.all(pool_etcd, without_pool)}
            plans = {where: await migrating.rehearse(client, migrations) for where, client in etcds.items()}
            for where in () if dry_run else reversed(etcds):
                plans[where] = await migrating.migrate(etcds[where], migrations, _say)
            return plans

    plans, format = asyncio.run(run()), migrating.latest(migrations)
    if as_json:
        steps = [{"etcd": where, "migrations": planned} for where, planned in plans.items()]
        return print_json({"format": format, "dry_run": dry_run, "etcds": steps})
    for where, planned in plans.items():
        for it in planned:
            verb = "would change" if dry_run else "changed"
            click.echo(f"{where}: format {it.format} {verb} {it.records:,} records: {it.summary}")
    if not (dry_run and any(plans.values())):
        click.echo(f"the state is in format {format}" + ("" if any(plans.values()) else "; nothing to do"))
    return None


ADMIN_COMMANDS = [backup, restore, migrate]
