"""Keeping a node's shards, unpacked runtimes and unpacked models within a limit.

Several agents, and clients, may share one cache. So a claim holds a shared lock on the mark of each artifact that it
needs, and an artifact is evicted only under the exclusive lock. A client's work is covered by the mark's time.
"""

import contextlib
import fcntl
import logging
import math
import os
import secrets
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from astraray.artifacts.shards import LEASE, ShardStore
from astraray.errors import InvalidInput, NotFound
from astraray.runtimes.unpack import COMPLETE
from astraray.sizes import format_size

log = logging.getLogger(__name__)
_SHELVES = ("unpacked", "models")
_SHORT = 16
"""A shelf's folders are named by this much of an artifact's id."""
_SPARE = 2**30
"""How much of the disk to leave free, or a twentieth of a small one."""


class Cache:
    def __init__(self, folder: Path, limit: int | None) -> None:
        """The default limit is half of the disk."""
        self.folder = folder
        self.store = ShardStore(folder / "shards", lease=0)
        self._limit = limit or shutil.disk_usage(folder).total // 2
        self._needed: Counter[str] = Counter()
        self._sizes: dict[Path, int] = {}

    @contextlib.contextmanager
    def keeping(self, artifacts: Iterable[str]) -> Iterator[None]:
        """No process evicts these while the context lasts."""
        needed = Counter(set(artifacts))
        self._needed += needed
        try:
            with contextlib.ExitStack() as locks:
                for artifact in needed:
                    with contextlib.suppress(OSError, InvalidInput):  # the fetch will tell what is wrong
                        locks.enter_context(self._locked(artifact, fcntl.LOCK_SH))
                        locks.callback(self.store.mark, artifact)
                yield
        finally:
            self._needed -= needed

    def recent(self) -> list[str]:
        """The artifacts that have been used here, the latest last."""
        marks = self.store.marks()
        return sorted(marks, key=marks.__getitem__)

    def trim(self, incoming: int = 0) -> list[str]:
        """Evict what has been unused for longest until `incoming` more bytes fit, and return it. This blocks."""
        disk = shutil.disk_usage(self.folder)
        shortage = incoming + min(_SPARE, disk.total // 20) - disk.free
        if shortage <= 0 and disk.used + incoming <= self._limit:
            return []
        with FileLock(self.folder / "trim.lock"):
            stock = _Stock(self.store, self._shelved())
            goal = min(self._limit - incoming, stock.size - shortage if shortage > 0 else math.inf)
            if stock.size > goal:
                stock.sweep()
            evicted = []
            for artifact in stock.unused():
                if stock.size > goal and self._unshelve(artifact, stock):
                    stock.remove(artifact)
                    evicted.append(artifact)
                    log.info("evicted %s from the cache", artifact[:12])
            shutil.rmtree(self.folder / "evicted", ignore_errors=True)
        if stock.size > self._limit:
            log.warning("the cache is over its limit, with %s that are all in use", format_size(stock.size))
        return evicted

    def _shelved(self) -> dict[Path, int]:
        folders = [path for shelf in _SHELVES for path in (self.folder / shelf).glob("*") if path.is_dir()]
        whole = {path for path in folders if (path / COMPLETE).exists()}
        sizes = {path: (path in whole and self._sizes.get(path)) or _size_of(path) for path in folders}
        self._sizes = {path: sizes[path] for path in whole}
        return sizes

    def _unshelve(self, artifact: str, stock: "_Stock") -> bool:
        """Take an artifact out of use, unless somebody has it. Claims wait for this, so it only renames."""
        if artifact in self._needed:
            return False
        with contextlib.suppress(BlockingIOError, Timeout), contextlib.ExitStack() as locks:
            folders, marked = stock.folders[artifact[:_SHORT]], len(artifact) > _SHORT
            if marked:
                mark = locks.enter_context(self._locked(artifact, fcntl.LOCK_EX | fcntl.LOCK_NB))
                if mark.stat().st_mtime > time.time():
                    return False
            elif any(name.startswith(artifact) for name in self.store.marks()):
                return False
            for folder in folders:
                locks.enter_context(FileLock(f"{folder}.lock", blocking=False))
            for folder in folders:
                (folder / COMPLETE).unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    (self.folder / "evicted").mkdir(exist_ok=True)
                    folder.rename(self.folder / "evicted" / secrets.token_hex(8))
                shutil.rmtree(folder, ignore_errors=True)  # a full disk may have no room for a new name
            if marked:
                mark.unlink()
            return True
        return False

    @contextlib.contextmanager
    def _locked(self, artifact: str, how: int) -> Iterator[Path]:
        mark = self.store.mark_of(artifact)
        mark.parent.mkdir(exist_ok=True)
        while True:
            with os.fdopen(os.open(mark, os.O_CREAT | os.O_RDONLY, 0o600)) as file:
                fcntl.flock(file, how)
                if os.fstat(file.fileno()).st_nlink:  # or it was evicted while we waited
                    yield mark
                    return


class _Stock:
    """What a cache holds at one moment, and who shares which shards."""

    def __init__(self, store: ShardStore, shelved: dict[Path, int]) -> None:
        self._now = time.time()
        self._files = {path.name: (path, stat) for path, stat in store.files()}
        self._until = store.marks()
        self._shelved = shelved
        self._parts: dict[str, set[str]] = defaultdict(set)
        self._users: Counter[str] = Counter()
        self.folders: dict[str, list[Path]] = defaultdict(list)
        self.size = sum(stat.st_size for _, stat in self._files.values()) + sum(shelved.values())
        for artifact in self._until:
            with contextlib.suppress(NotFound, InvalidInput):
                self._parts[artifact] = {artifact, *store.peek(artifact)}
                self._users.update(self._parts[artifact])
        marked = {artifact[:_SHORT] for artifact in self._until}
        for folder in shelved:
            self.folders[folder.name].append(folder)
            with contextlib.suppress(FileNotFoundError):
                if folder.name not in marked and len(folder.name) == _SHORT:
                    self._until[folder.name] = folder.stat().st_mtime + LEASE

    def unused(self) -> list[str]:
        return sorted((name for name, until in self._until.items() if until <= self._now), key=self._until.__getitem__)

    def sweep(self) -> None:
        """Remove the shards of no artifact, unless a client may be packing one."""
        for name, (_, stat) in list(self._files.items()):
            if not self._users[name] and stat.st_mtime + LEASE < self._now:
                self._unlink(name)

    def remove(self, artifact: str) -> None:
        self.size -= sum(self._shelved[folder] for folder in self.folders[artifact[:_SHORT]])
        self._users.subtract(self._parts[artifact])
        for name in self._parts[artifact]:
            if not self._users[name] and name in self._files:
                self._unlink(name)

    def _unlink(self, name: str) -> None:
        path, stat = self._files.pop(name)
        path.unlink(missing_ok=True)
        self.size -= stat.st_size


def _size_of(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                size += os.lstat(f"{parent}/{name}").st_size
    return size
