"""What this machine, or this container, has to offer."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from pathlib import Path

import psutil

from astraray.errors import InvalidInput
from astraray.manifest import Resources


def detect(root: Path = Path("/")) -> Resources:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [
        *(_numbers(group / "cpu.max") for group in _cgroups(root, "")),
        *(_numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us") for group in _cgroups(root, "cpu")),
    ]
    limits = [
        *(_numbers(group / "memory.max") for group in _cgroups(root, "")),
        *(_numbers(group / "memory.limit_in_bytes") for group in _cgroups(root, "memory")),
    ]
    return Resources(
        round(min([cpus, *(quota[0] / quota[1] for quota in quotas if quota)]), 3),
        min([psutil.virtual_memory().total, *(limit[0] for limit in limits if limit)]),
    )


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield our control group and all above it, each of which may set a limit. Version 2 has no controller's name."""
    with contextlib.suppress(FileNotFoundError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controller / group for group in (own, *own.parents))


def _numbers(*files: Path) -> list[int]:
    """Return nothing where there is no limit, which is written as "max" or -1."""
    try:
        words = [word for file in files for word in file.read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


class Gpus:
    """The GPUs that the agent was given, by the numbers that CUDA knows them by."""

    def __init__(self, count: int, visible: str | None) -> None:
        listed = visible.split(",") if visible else [str(number) for number in range(count)]
        if count and (len(listed) < count or not all(word.strip().isdigit() for word in listed)):
            raise InvalidInput(f"CUDA_VISIBLE_DEVICES must list {count} GPU(s) by number, and is {visible!r}")
        self._free = [int(word) for word in listed[:count]]
        self._returned = asyncio.Event()

    @contextlib.asynccontextmanager
    async def lend(self, count: int) -> AsyncIterator[tuple[int, ...]]:
        """It waits only while a released claim's processes are being ended."""
        while len(self._free) < count:
            self._returned.clear()
            await self._returned.wait()
        lent, self._free = self._free[:count], self._free[count:]
        try:
            yield tuple(lent)
        finally:
            self._free += lent
            self._returned.set()


async def busy_cores(roots: Callable[[], Sequence[int]]) -> AsyncIterator[float]:
    """Yield, each second, how many cores some processes and their descendants have kept busy."""
    before, then = _cpu_seconds(roots()), time.monotonic()
    while True:
        await asyncio.sleep(1)
        used, now = await asyncio.to_thread(_cpu_seconds, roots()), time.monotonic()
        yield sum(seconds - before.get(pid, 0) for pid, seconds in used.items()) / (now - then)
        before, then = used, now


def _cpu_seconds(roots: Iterable[int]) -> dict[int, float]:
    used = {}
    for root in roots:
        with contextlib.suppress(psutil.Error):
            for process in (psutil.Process(root), *psutil.Process(root).children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    used[process.pid] = sum(process.cpu_times()[:2])
    return used
