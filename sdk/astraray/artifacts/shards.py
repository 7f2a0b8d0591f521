"""Artifacts on one disk.

An artifact is cut into 1 MiB shards, and each is a file named by its BLAKE3 hash. The list of those hashes, the
index, is kept the same way, and its hash is the artifact's id. So the id vouches for every byte, and two artifacts
share the shards that they have in common.

Whoever reads an index leaves a mark, whose time says until when the artifact is in use. That is how a client keeps
its work from an agent that trims the same cache.
"""

import contextlib
import io
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from blake3 import blake3

from astraray.errors import InvalidInput, NotFound
from astraray.folders import write_private

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

SHARD_SIZE = 2**20
MAX_INDEX = 16 * 2**20
MAX_SHARDS = MAX_INDEX // 32  # 512 GiB
LEASE = 3600
_HASH_SIZE = 32
_NAME = re.compile("[0-9a-f]{64}")


def name_of(data: bytes) -> str:
    return blake3(data).hexdigest()


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


class ShardStore:
    """Safe to share between threads and processes.

    A `durable` store syncs each shard to the disk. An artifact counts as in use for `lease` seconds after each use.
    """

    def __init__(self, folder: Path, *, durable: bool = False, lease: float = LEASE) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder = folder
        self._durable = durable
        self._lease = lease

    def put(self, data: bytes) -> str:
        name = name_of(data)
        write_private(self._path(name), data, durable=self._durable)
        return name

    def keep(self, name: str, data: bytes) -> bool:
        """Store a shard that has arrived, if it is what its name says."""
        if intact := name_of(data) == name:
            write_private(self._path(name), data, durable=self._durable)
        return intact

    def get(self, name: str) -> bytes:
        """Return a shard's bytes. A corrupt shard is removed, so that it is fetched again."""
        path = self._path(name)
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            raise NotFound(f"shard {name[:12]} is missing") from None
        if name_of(data) != name:
            path.unlink(missing_ok=True)
            raise NotFound(f"shard {name[:12]} was corrupt on disk")
        return data

    def lacking(self, names: Iterable[str]) -> list[str]:
        return [name for name in dict.fromkeys(names) if not self._path(name).exists()]

    def renew(self, names: Iterable[str]) -> list[str]:
        """Like `lacking`, and make the others new, so that no sweep takes them before their artifact is whole."""
        lacking = []
        for name in dict.fromkeys(names):
            try:
                os.utime(self._path(name))
            except FileNotFoundError:
                lacking.append(name)
        return lacking

    def index(self, artifact: str) -> list[str]:
        names = self.peek(artifact)
        self.mark(artifact)
        return names

    def peek(self, artifact: str) -> list[str]:
        """Read an index without that counting as a use."""
        data = self.get(artifact)
        if len(data) % _HASH_SIZE:
            raise InvalidInput(f"{artifact[:12]} is a shard, not an artifact")
        return [data[start : start + _HASH_SIZE].hex() for start in range(0, len(data), _HASH_SIZE)]

    def holds(self, artifact: str) -> bool:
        try:
            return not self.lacking(self.index(artifact))
        except NotFound:
            return False

    def size(self, names: Iterable[str]) -> int:
        return sum(self._path(name).stat().st_size for name in names)

    def mark_of(self, artifact: str) -> Path:
        return self.folder / "used" / self._path(artifact).name

    def mark(self, artifact: str) -> None:
        path, until = self.mark_of(artifact), time.time() + self._lease
        with contextlib.suppress(OSError):  # a full disk can still be read
            path.parent.mkdir(exist_ok=True)
            os.close(os.open(path, os.O_CREAT | os.O_RDONLY, 0o600))
            if path.stat().st_mtime < until:
                os.utime(path, (until, until))

    def marks(self) -> dict[str, float]:
        """Return the artifacts that have been used here, each with the time until which it was or is in use."""
        return {path.name: stat.st_mtime for path, stat in _files(self.folder / "used") if is_name(path.name)}

    def files(self) -> Iterator[tuple[Path, os.stat_result]]:
        """Yield every shard, and whatever a killed writer has left."""
        for folder in self.folder.glob("??"):
            yield from _files(folder)

    def writer(self) -> "ArtifactWriter":
        return ArtifactWriter(self)

    def reader(self, artifact: str) -> io.BufferedReader:
        """Stream an artifact. Reading raises `NotFound` at a missing or corrupt shard."""
        return io.BufferedReader(_ArtifactReader(map(self.get, self.index(artifact))))

    def _path(self, name: str) -> Path:
        if not is_name(name):
            raise InvalidInput(f"{name[:80]!r} is not the hash of a shard")
        return self.folder / name[:2] / name


def _files(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for path in folder.glob("*"):
        with contextlib.suppress(FileNotFoundError):
            yield path, path.stat()


class ArtifactWriter(io.RawIOBase):
    """A file to write an artifact to. `finish` returns its id."""

    def __init__(self, store: ShardStore) -> None:
        self._store = store
        self._pending = bytearray()
        self._index = bytearray()
        self.size = 0

    def writable(self) -> bool:
        return True

    def write(self, data: "ReadableBuffer") -> int:
        count = memoryview(data).nbytes
        self._pending += data
        self.size += count
        while len(self._pending) >= SHARD_SIZE:
            self._cut()
        return count

    def finish(self) -> str:
        if self._pending:
            self._cut()
        return self._store.put(bytes(self._index))

    def _cut(self) -> None:
        self._index += bytes.fromhex(self._store.put(bytes(self._pending[:SHARD_SIZE])))
        del self._pending[:SHARD_SIZE]


class _ArtifactReader(io.RawIOBase):
    def __init__(self, shards: Iterator[bytes]) -> None:
        self._shards = shards
        self._shard = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if count := self._shard.readinto(buffer):
            return count
        self._shard = io.BytesIO(next(self._shards, b""))
        return self._shard.readinto(buffer)
