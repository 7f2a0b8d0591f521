"""What this machine, or this container, has to offer."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from astraray.manifest import Resources

_GRAIN = 64 * 2**20
"""Machines of one type differ by a few pages. Placement is quickest when they look alike."""


@dataclass(frozen=True)
class Allowance:
    """What holds apps back on a machine that has other work. Their keepers apply it, so the agent is spared."""

    low_priority: bool = False
    cores: tuple[int, ...] = ()
    """Those on which apps may run. Empty for all."""

    @property
    def variables(self) -> dict[str, str]:
        cores = ",".join(map(str, self.cores))
        return {"ASTRARAY_PRIORITY": "low" if self.low_priority else "normal", "ASTRARAY_CORES": cores}


def share_of(machine: Resources, share: float) -> Resources:
    return Resources(round(machine.cpus * share, 3), int(machine.memory * share) // _GRAIN * _GRAIN)


def cores_for(share: float, root: Path = Path("/")) -> tuple[int, ...]:
    """Take the last ones, as interrupts favour the first, and keep the threads of one core together."""
    if share >= 1 or not hasattr(os, "sched_getaffinity"):
        return ()

    def place(cpu: int) -> tuple[list[int], int]:
        topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        return _numbers(topology / "physical_package_id", topology / "core_id"), cpu

    ours = sorted(os.sched_getaffinity(0), key=place)
    return tuple(sorted(ours[-math.ceil(round(len(ours) * share, 3)) :]))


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
        min([psutil.virtual_memory().total, *(limit[0] for limit in limits if limit)]) // _GRAIN * _GRAIN,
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
