"""Running migrations on one etcd, so that a run can stop anywhere and another go on from there.

Each migration makes two passes. The first leaves the fleet's keys as they are, and notes under `PENDING` what is to
change. The second moves those notes into place, each in the transaction that deletes it. So no record is rewritten
twice, whatever keys a migration makes, and one that fails on a record has changed nothing.
"""

import itertools
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, Literal

import msgspec

from astraray.errors import AstraRayError, InvalidInput
from astraray.progress import Progress, Step
from astraray_control.store import etcd
from astraray_control.store.formats import MIGRATING, number_in, refuse_newer, work_in
from astraray_control.store.state import FORMAT_KEY, ROOT
from astraray_migrations.custody import MOST_OPERATIONS, Custody, Write, operation
from astraray_migrations.migration import Migration

__all__ = ["Migration", "Planned", "latest", "migrate", "rehearse", "upgrade"]
FIRST = 1
OWN = ROOT + "migration/"
PLACE, PENDING = OWN + "place", OWN + "pending/"
_PUT, _DELETE = b"+", b"-"
_MOST_BYTES = 2**19


class Place(msgspec.Struct, frozen=True):
    format: int
    """That of the keys, apart from what is pending."""
    stage: Literal["noting", "moving"] = "noting"

    @property
    def write(self) -> Write:
        return PLACE.encode(), msgspec.json.encode(self)


class Planned(msgspec.Struct, frozen=True):
    format: int
    summary: str
    records: int
    """How many it changes."""


class MigrationFailed(AstraRayError):
    code = "migration_failed"


def latest(migrations: Sequence[Migration]) -> int:
    assert [it.format for it in migrations] == list(range(FIRST + 1, FIRST + 1 + len(migrations))), "misnumbered"
    return FIRST + len(migrations)


async def migrate(client: etcd.Etcd, migrations: Sequence[Migration], progress: Progress) -> list[Planned]:
    """Return what was done. An etcd that needs nothing is not written to, so its servers notice nothing."""
    place, mark = await _place(client, migrations)
    if not work_in(mark.value):
        if place.format == latest(migrations):
            return []
        await rehearse(client, migrations)  # a record that cannot be migrated should stop no server
    custody = await Custody.take(client, MIGRATING, [etcd.unchanged(FORMAT_KEY, mark.mod_revision)], [place.write])
    if work_in(mark.value):  # the run that we have just fenced off may have moved on meanwhile
        place, _ = await _place(client, migrations)
    done = await _run(custody, place, migrations, progress)
    await custody.release(latest(migrations), [(PLACE.encode(), None)])
    return done


async def upgrade(custody: Custody, format: int, migrations: Sequence[Migration], progress: Progress) -> None:
    """For one who has custody already, and starts again from the beginning if it is interrupted."""
    if await _run(custody, Place(format), migrations, progress):
        await custody.write([(PLACE.encode(), None)])


async def rehearse(client: etcd.Etcd, migrations: Sequence[Migration]) -> list[Planned]:
    """Pass every record through every migration that is due, and write nothing."""
    place, _ = await _place(client, migrations)
    due, counts = migrations[place.format - FIRST :], Counter[int]()
    if place.stage == "moving":
        counts[due[0].format] = (await client.first(PENDING, 1))[1]
    async for key, value in _as_if_moved(client) if place.stage == "moving" else _records(client):
        records = {key: value}
        for migration in due[place.stage == "moving" :]:
            made = {old: _rewrite(migration, *old) for old in records.items()}
            counts[migration.format] += sum(new != dict([old]) for old, new in made.items())
            records = {key: value for new in made.values() for key, value in new.items()}
    return [Planned(it.format, it.summary, counts[it.format]) for it in due]


async def _place(client: etcd.Etcd, migrations: Sequence[Migration]) -> tuple[Place, Any]:
    mark, _ = await client.get(FORMAT_KEY)
    if not mark:
        raise InvalidInput("etcd holds no fleet, so there is nothing to migrate")
    noted = (await client.get(PLACE))[0] if work_in(mark.value) == MIGRATING else None
    place = msgspec.json.decode(noted.value, type=Place) if noted else Place(number_in(mark.value))
    refuse_newer(place.format + (place.stage == "moving"), latest(migrations))
    if place.format < FIRST:
        raise InvalidInput(f"etcd holds format {place.format}, which no release wrote")
    return place, mark


async def _run(custody: Custody, place: Place, migrations: Sequence[Migration], progress: Progress) -> list[Planned]:
    done = []
    if place.stage == "noting":  # an interrupted first pass starts again: it has changed nothing
        await custody.transact([operation(PENDING.encode(), None, PENDING[:-1].encode() + b"0")])
    for migration in migrations[place.format - FIRST :]:
        progress(Step("migrate", f"to format {migration.format}: {migration.summary}"))
        if place.stage == "noting":
            count = await _note(custody, migration)
            await custody.write([Place(place.format, "moving").write])
        else:
            count = (await custody.client.first(PENDING, 1))[1]
        await _move(custody)
        await custody.write([(place := Place(migration.format)).write])
        done.append(Planned(migration.format, migration.summary, count))
    return done


async def _records(client: etcd.Etcd) -> AsyncIterator[tuple[str, bytes]]:
    _, revision = await client.get(FORMAT_KEY)
    async for record in client.scan(ROOT, revision, skip=OWN):
        if not record.lease and record.key != FORMAT_KEY.encode():
            yield record.key.decode(errors="surrogateescape"), record.value


async def _as_if_moved(client: etcd.Etcd) -> AsyncIterator[tuple[str, bytes]]:
    touched = set()
    async for note in client.scan(PENDING, 0):
        key, value = _noted(note)
        touched.add(name := key.decode(errors="surrogateescape"))
        if value is not None:
            yield name, value
    async for record in _records(client):
        if record[0] not in touched:
            yield record


def _rewrite(migration: Migration, key: str, value: bytes) -> dict[str, bytes]:
    try:
        made = dict(migration.rewrite(key, value))
    except Exception as error:
        raise MigrationFailed(
            f"the migration to format {migration.format} cannot read {key} ({error!r}); "
            "mend or delete that key with `astraray admin etcdctl`, then run this again"
        ) from None
    assert all(it.startswith(ROOT) and not it.startswith(OWN) and it != FORMAT_KEY for it in made), made.keys()
    return made


async def _note(custody: Custody, migration: Migration) -> int:
    count, notes = 0, list[Write]()
    async for key, value in _records(custody.client):
        if (made := _rewrite(migration, key, value)) != {key: value}:
            count += 1
            notes += _notes(key, made)
        if len(notes) > 1000:
            await custody.write(dict(notes).items())
            notes = []
    await custody.write(dict(notes).items())
    return count


def _notes(key: str, made: dict[str, bytes]) -> Iterator[Write]:
    """Deletions sort first, since one record may move to where another was."""
    if key not in made:
        yield f"{PENDING}0{key}".encode(errors="surrogateescape"), _DELETE
    for new, value in made.items():
        yield f"{PENDING}1{new}".encode(errors="surrogateescape"), _PUT + value


def _noted(note: Any) -> Write:
    return note.key[len(PENDING) + 1 :], note.value[1:] if note.value.startswith(_PUT) else None


async def _move(custody: Custody) -> None:
    for half in "01":
        while notes := (await custody.client.first(f"{PENDING}{half}/", MOST_OPERATIONS // 2))[0]:
            sizes = itertools.accumulate((len(note.value) for note in notes[1:]), initial=len(notes[0].value))
            fitting = [note for note, size in zip(notes, sizes, strict=True) if size < _MOST_BYTES] or notes[:1]
            await custody.transact([op for it in fitting for op in (operation(*_noted(it)), operation(it.key, None))])
