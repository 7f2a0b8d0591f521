"""Putting a checked backup in place.

The root store's format key says `restoring` from the first change to the last. So servers stay out in between, and a
run that was interrupted is known for one, and may be repeated.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from astraray.errors import InvalidInput
from astraray.folders import write_private
from astraray.progress import Progress, Step
from astraray_control.model.fleet import Origin, Pool, PoolRestored, StoreRestored
from astraray_control.model.stores import ORIGIN, POOL_ORIGIN
from astraray_control.store.drafts import now, writes
from astraray_control.store.etcd import Etcd
from astraray_control.store.formats import RESTORING, refuse_newer, work_in
from astraray_control.store.state import FORMAT_KEY, ROOT, Change, Draft, State
from astraray_migrations.custody import Custody, Write
from astraray_migrations.migrating import Migration, latest, upgrade
from astraray_migrations.numbered import MIGRATIONS
from astraray_ops.backups.archive import Header, Record
from astraray_ops.backups.staging import Stage
from astraray_ops.etcd_reach import Reached, Site
from astraray_ops.key_parcels import has_keys

_IN_ORDER = 500
"""`astraray events` orders by revision, so this many of the latest transactions each get one of their own again."""


class _Epoch(msgspec.Struct):
    epoch: int


def check_fit(stage: Stage, site: Site, migrations: Sequence[Migration] = MIGRATIONS) -> None:
    for source in stage.header.etcds:
        refuse_newer(source.format, latest(migrations), "the backup")
    if has_keys(site.keys) and (ca := site.keys / "ca.pem").exists() and ca.read_bytes() != stage.keys.fleet.pem:
        raise InvalidInput(
            f"{site.keys} holds the keys of another fleet than the backup's; stop that fleet, and move "
            f"{site.state.parent if site.local else site.state} away"
        )


def places(header: Header, given: Mapping[str, Sequence[str]]) -> list[Sequence[str]]:
    """Where the pools' own etcds go. Never where they were, unasked: a rehearsal must not reach the real fleet."""
    found = []
    for source in header.etcds[1:]:
        if not (named := [given[pool] for pool in source.pools if pool in given]):
            raise InvalidInput(
                f"the pool {source.pools[0]} has an etcd of its own; say where it is now, as in "
                f"--pool-etcd {source.pools[0]}={','.join(source.endpoints)}"
            )
        found.append(named[0])
    if stray := given.keys() - {pool for source in header.etcds[1:] for pool in source.pools}:
        raise InvalidInput(f"the backup has no pool {min(stray)} with an etcd of its own")
    return found


async def restore(
    stage: Stage,
    site: Site,
    etcds: Sequence[Reached],
    replace: bool,
    progress: Progress,
    migrations: Sequence[Migration] = MIGRATIONS,
) -> int:
    """`etcds` match the backup's. Return the new epoch."""
    endpoints = [url for reached in etcds for url in set(reached.endpoints)]
    if len(set(endpoints)) < len(endpoints):
        raise InvalidInput("the backup's etcds cannot be restored into one; give each its own")
    if not replace:
        await _refuse_to_overwrite(etcds)
    progress(Step("restore", f"putting the keys and the artifacts in {site.state}"))
    _install_shards(stage, site)
    install_keys(stage, site)
    epoch = max([int(time.time() * 1000), _noted_epoch(site) + 1, *[await _epoch_in(it) + 1 for it in etcds]])
    held = [await Custody.take(reached.client, RESTORING) for reached in etcds]
    for number, (custody, source) in enumerate(zip(held, stage.header.etcds, strict=True)):
        progress(Step("restore", f"writing etcd at {', '.join(etcds[number].endpoints)}"))
        await custody.clear()
        for group in _transactions(stage.records(number), stage.start_of_last(number, _IN_ORDER)):
            await custody.write(group)
        await upgrade(custody, source.format, migrations, progress)
        epoch = max(epoch, await _epoch_in(etcds[number]) + 1)
    write_private(site.state / "epoch", b"%d\n" % epoch)
    why = f"the backup of {stage.header.made} was restored"
    await _record(held[0], State([Origin]), [Change(ORIGIN, StoreRestored(epoch), why)])
    for custody, source in zip(held, stage.header.etcds, strict=True):
        for pool in source.pools:
            await _record(custody, State([Pool], pool), [Change(POOL_ORIGIN, PoolRestored(epoch), why)])
    for custody in reversed(held):
        await custody.release(latest(migrations))
    return epoch


async def _refuse_to_overwrite(etcds: Sequence[Reached]) -> None:
    for reached in etcds:
        found, _ = await reached.client.get(FORMAT_KEY)
        if found and work_in(found.value) == RESTORING:
            if reached is etcds[0]:
                return  # the run that this one repeats has asked already
        elif (await reached.client.first(ROOT, 1))[1]:
            raise InvalidInput(
                f"etcd at {', '.join(reached.endpoints)} holds a fleet; to discard its state for the backup's, "
                "give --replace. Nothing was changed"
            )


def _install_shards(stage: Stage, site: Site) -> None:
    for path, _ in stage.shards.files():
        target = site.shards / path.relative_to(stage.shards.folder)
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            path.replace(target)
        except OSError:  # the shards have a disk of their own
            write_private(target, path.read_bytes())


def install_keys(stage: Stage, site: Site) -> None:
    """With the CA's certificate first, a folder that is half there is known to be this fleet's."""
    for path in sorted(stage.keys_folder.iterdir(), key=lambda path: path.name != "ca.pem"):
        _install_key(path.read_bytes(), site.keys / path.name)


def _install_key(content: bytes, target: Path) -> None:
    if target.exists():
        if (present := target.read_bytes()) == content:
            return
        write_private(target.parent.with_name(f"{target.parent.name}-replaced") / target.name, present)
    write_private(target, content)


def _noted_epoch(site: Site) -> int:
    """Nodes may have seen the last restore's, and the clock may have gone back since."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        return int((site.state / "epoch").read_text())
    return 0


async def _epoch_in(reached: Reached) -> int:
    epochs = [0]
    for kind in (Origin, Pool):
        async for record in reached.client.scan(f"{ROOT}{kind.kind}/", 0):
            with contextlib.suppress(msgspec.DecodeError):
                epochs.append(msgspec.json.decode(record.value, type=_Epoch).epoch)
    return max(epochs)


def _transactions(records: Iterable[Record], apart_from: int) -> Iterator[list[Write]]:
    group: list[Write] = []
    last = 0
    for record in records:
        if len(group) == 1024 or (group and last != record.revision > apart_from):
            yield group
            group = []
        group.append((record.key, record.value))
        last = record.revision
    yield group


async def _record(custody: Custody, state: State, step: Sequence[Change]) -> None:
    """Commit as a server would, without a mirror of the whole store."""
    client: Etcd = custody.client
    for id, event, _ in step:
        if found := (await client.get(state.key(event.entity, id)))[0]:
            state.set(event.entity, id, msgspec.json.decode(found.value, type=event.entity), found.mod_revision)
    draft = Draft(state)
    draft.add(step)
    await custody.commit(writes(state, draft, {}, now(), "restore"))
