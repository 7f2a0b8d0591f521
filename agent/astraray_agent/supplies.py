"""Getting a version's runtime, code and models onto this node."""

import asyncio
import contextlib
import ctypes
import errno
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from astraray.artifacts.node_peer import NodePeer, Tally
from astraray.artifacts.packing import unpack_folder
from astraray.artifacts.shards import SHARD_SIZE
from astraray.errors import NotFound, Unavailable
from astraray.runtimes.unpack import unpack_runtime, unpacked
from astraray.sizes import format_size
from astraray_agent.cache import Cache

log = logging.getLogger(__name__)
T = TypeVar("T")
Say = Callable[[str], None]
_TRIES = 30
_GAUGE_SECONDS = 2
_TRIM_PAUSE = 1


class Supplies:
    def __init__(self, peer: NodePeer, cache: Cache, gauged: asyncio.Event) -> None:
        self._peer = peer
        self._cache = cache
        self._gauged = gauged
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._incoming: dict[str, int] = {}
        self._untidy = asyncio.Event()
        self.store = cache.store

    async def run(self) -> None:
        """Seed what the cache holds, and trim it whenever it grows or a claim lets go of something."""
        self._peer.seed(await asyncio.to_thread(self._cache.recent))
        while True:
            await self._trim()
            await asyncio.sleep(_TRIM_PAUSE)
            _return_memory()
            await self._untidy.wait()
            self._untidy.clear()

    @contextlib.contextmanager
    def keeping(self, artifacts: Iterable[str]) -> Iterator[None]:
        try:
            with self._cache.keeping(artifacts):
                yield
        finally:
            self._untidy.set()

    async def runtime(self, artifact: str, say: Say) -> Path:
        def unpack() -> Path:
            return unpack_runtime(artifact, self.store, self._cache.folder)

        say("waiting for the runtime")
        async with self._turns.setdefault(artifact, asyncio.Lock()):
            return unpacked(artifact, self._cache.folder) or await self.obtain("runtime", artifact, unpack, say)

    async def code(self, artifact: str, folder: Path, say: Say) -> None:
        """Each claim gets a copy of its own, since apps write beside their code."""

        def unpack() -> None:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            unpack_folder(artifact, self.store, folder)

        await self.obtain("code", artifact, unpack, say)

    async def obtain(self, what: str, artifact: str, unpack: Callable[[], T], say: Say) -> T:
        with self.keeping([artifact]):
            for _ in range(_TRIES):
                try:
                    await self._fetch(what, artifact, say)
                    say(f"unpacking the {what}")
                    return await asyncio.to_thread(unpack)
                except NotFound as error:  # a shard that was corrupt on our disk is gone now
                    log.warning("fetching the %s again: %s", what, problem := error)
                except OSError as error:
                    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                        raise
                    say(full := f"the {what} does not fit on this node's disk, at {self._cache.folder}")
                    if not await self._trim():
                        raise Unavailable(f"{full}: {error.strerror}") from None
                    problem = NotFound(full)
                finally:
                    self._incoming.pop(artifact, None)
        raise Unavailable(f"the {what} did not reach this node: {problem}")

    async def _fetch(self, what: str, artifact: str, say: Say) -> None:
        def tell(tally: Tally) -> None:
            if tally.total and artifact not in self._incoming:
                self._untidy.set()
            if tally.total:  # what is yet to come, and the unpacked copy
                self._incoming[artifact] = (2 * tally.total - tally.done) * SHARD_SIZE
            say(describe(what, tally))

        if self.store.lacking([artifact]):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GAUGE_SECONDS):
                    await self._gauged.wait()
        await self._peer.fetch(artifact, tell)

    async def _trim(self) -> bool:
        try:
            evicted = await asyncio.to_thread(self._cache.trim, sum(self._incoming.values()))
        except OSError as error:
            log.warning("cannot trim the cache: %s", error)
            return False
        self._peer.forget(evicted)
        return bool(evicted)


def _return_memory() -> None:
    """glibc keeps what the threads of a transfer have freed, unless it is asked."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def describe(what: str, tally: Tally) -> str:
    if not tally.total:
        return f"fetching the {what}"
    peers = f"{tally.peers} peer{'s' * (tally.peers != 1)}{', throttled' * tally.throttled}"
    return f"fetching the {what}: {100 * tally.done // tally.total} % at {format_size(tally.rate)}/s ({peers})"
