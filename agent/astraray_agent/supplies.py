"""Getting a version's runtime and code onto this node."""

import asyncio
import random
import shutil
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from astraray.artifacts.packing import unpack_folder
from astraray.artifacts.transfer import Sources
from astraray.errors import NotFound, Unavailable
from astraray.runtimes.unpack import unpack_runtime, unpacked

T = TypeVar("T")
Say = Callable[[str], None]
_TRIES = 30


class Supplies:
    def __init__(self, sources: Sources, cache: Path) -> None:
        self._sources = sources
        self._cache = cache
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.addresses: list[str] = []

    async def runtime(self, artifact: str, say: Say) -> Path:
        def unpack() -> Path:
            return unpack_runtime(artifact, self._sources.store, self._cache)

        say("waiting for the runtime")
        async with self._turns[artifact]:
            return unpacked(artifact, self._cache) or await self.obtain("runtime", artifact, unpack, say)

    async def code(self, artifact: str, folder: Path, say: Say) -> None:
        """Each claim gets a copy of its own, since apps write beside their code."""

        def unpack() -> None:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            unpack_folder(artifact, self._sources.store, folder)

        async with self._turns[artifact]:
            await self.obtain("code", artifact, unpack, say)

    async def obtain(self, what: str, artifact: str, unpack: Callable[[], T], say: Say) -> T:
        def count(done: int, total: int) -> None:
            say(f"fetching the {what}: {10 * (10 * done // total)} %")

        for _ in range(_TRIES):
            try:
                await self._sources.fetch(artifact, random.sample(self.addresses, len(self.addresses)), count)
                say(f"unpacking the {what}")
                return await asyncio.to_thread(unpack)
            except (Unavailable, NotFound) as error:  # a shard that was corrupt on our disk is gone now
                problem = error
                say(str(error))
                await asyncio.sleep(1)
        raise Unavailable(f"the {what} did not reach this node: {problem}")
