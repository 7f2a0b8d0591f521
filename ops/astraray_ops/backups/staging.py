"""A backup, unpacked and checked in a private folder, before anything of the fleet is touched."""

import contextlib
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import filelock
import msgspec

from astraray.artifacts.shards import ShardStore, is_name, name_of
from astraray.credentials import LOCAL
from astraray.errors import InvalidInput
from astraray.folders import write_private
from astraray_control.keys import Keys
from astraray_control.store.state import FORMAT_KEY, ROOT
from astraray_ops.backups.archive import HEADER, LAYOUT, Header, Record, Totals, damaged, members
from astraray_ops.key_parcels import has_keys

_KEY_FILE = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
_PAGE = msgspec.msgpack.Decoder(list[Record])


class _Layout(msgspec.Struct):
    layout: int
    release: str


class Stage:
    def __init__(self, folder: Path, file: IO[bytes], *, keep_shards: bool = True) -> None:
        self._keep_shards = keep_shards
        self.keys_folder, self.shards = folder / "keys", ShardStore(folder / "shards", durable=True)
        # On disk, since the records must be sorted by revision and a large fleet's do not fit in memory.
        self._records = sqlite3.connect(folder / "records")
        self._records.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
            "CREATE TABLE records (etcd, revision, key, value, PRIMARY KEY (etcd, revision, key)) WITHOUT ROWID"
        )
        try:
            self._unpack(file)
        except (msgspec.DecodeError, UnicodeDecodeError, sqlite3.IntegrityError) as error:
            raise damaged(str(error)) from None
        except sqlite3.OperationalError as error:
            raise InvalidInput(f"cannot unpack the backup in {folder} ({error}); nothing was changed") from None
        if not has_keys(self.keys_folder):
            raise damaged("it holds no keys")
        self.keys = Keys(self.keys_folder)

    def _unpack(self, file: IO[bytes]) -> None:
        with contextlib.closing(members(file)) as stream:  # type: ignore[type-var]
            name, data = next(stream, ("", b""))
            if name != HEADER:
                raise damaged(f"it does not start with {HEADER}")
            if (told := msgspec.json.decode(data, type=_Layout)).layout > LAYOUT:
                raise InvalidInput(f"release {told.release[:20]} made this backup; upgrade AstraRay to read it")
            self.header = msgspec.json.decode(data, type=Header)
            if not self.header.etcds:
                raise damaged("it holds no state")
            self.totals = Totals(self.header.made, sorted(pool for it in self.header.etcds for pool in it.pools))
            for name, data in stream:
                self._take(name, data)

    def _take(self, name: str, data: bytes) -> None:
        match name.split("/"):
            case ["keys", file] if _KEY_FILE.fullmatch(file):
                write_private(self.keys_folder / file, data)
            case ["state", etcd, _] if etcd in map(str, range(len(self.header.etcds))):
                page = _PAGE.decode(data)
                if not all(it.key.startswith(ROOT.encode()) and it.key != FORMAT_KEY.encode() for it in page):
                    raise damaged("it holds keys that are not a fleet's")
                rows = ((int(etcd), record.revision, record.key, record.value) for record in page)
                self._records.executemany("INSERT INTO records VALUES (?, ?, ?, ?)", rows)
                self.totals.keys += len(page)
            case ["shards", shard] if is_name(shard):
                if not (self.shards.keep(shard, data) if self._keep_shards else name_of(data) == shard):
                    raise damaged(f"shard {shard[:12]} does not match its hash")
                self.totals.shards += 1
                self.totals.shard_bytes += len(data)
            case _:
                raise damaged(f"{name[:80]!r} has no place in it")

    def records(self, etcd: int) -> Iterator[Record]:
        """The oldest first."""
        query = "SELECT key, value, revision FROM records WHERE etcd = ? ORDER BY revision, key"
        return (Record(*row) for row in self._records.execute(query, [etcd]))

    def start_of_last(self, etcd: int, revisions: int) -> int:
        query = "SELECT DISTINCT revision FROM records WHERE etcd = ? ORDER BY revision DESC LIMIT 1 OFFSET ?"
        return int(next(self._records.execute(query, [etcd, revisions]), [0])[0])

    def close(self) -> None:
        self._records.close()


@contextlib.contextmanager
def staged(file: IO[bytes], state: Path, *, keep_shards: bool = True) -> Iterator[Stage]:
    """In the server's folder, so that the shards need only be moved."""
    for folder in (*reversed(state.parents[: 2 * (state.parent.name == LOCAL)]), state):  # a user's home is private
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = state / "restoring"
    try:
        lock = filelock.FileLock(state / "restoring.lock").acquire(timeout=0)
    except filelock.Timeout:
        raise InvalidInput(f"another restore is running in {state}") from None
    with lock:
        shutil.rmtree(folder, ignore_errors=True)  # what a killed run has left
        try:
            folder.mkdir(mode=0o700)
            with contextlib.closing(Stage(folder, file, keep_shards=keep_shards)) as stage:
                yield stage
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def checked(file: IO[bytes]) -> Totals:
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Stage(Path(folder), file, keep_shards=False)) as stage,
    ):
        return stage.totals
