"""How soon an app that follows its load has claimed the clusters for a tenfold step, on a real local fleet."""

import asyncio
import shutil
import time
from pathlib import Path

from astraray import aio
from benchmarks.local_fleet import local_fleet
from benchmarks.report import note
from benchmarks.workspace import BenchmarkError, Workspace, until

STEP = 10
ROUNDS = 4
_MANIFEST = f"""
name = "step"
entrypoint = "app:pause"
scale = {{ min_clusters = 1, max_clusters = {2 * STEP} }}
head = {{ cpus = 0.1, memory = "256MiB" }}
"""


async def run_steps(space: Workspace) -> list[float]:
    """Return the seconds of each round. Each steps at another moment between two heartbeats."""
    note("real clusters: a tenfold step in load")
    (folder := space.folder / "step").mkdir()
    shutil.copy(Path(__file__).with_name("routing_app.py"), folder / "app.py")
    (folder / "astraray.toml").write_text(_MANIFEST)
    found = []
    async with local_fleet(space, nodes=2, cpus=1) as fleet:
        for number in range(ROUNDS):
            app = await fleet.sdk.deploy(folder, check=False)
            found.append(await _step(app, 2 + number / ROUNDS))
            await app.delete()
    return found


async def _step(app: aio.App, after: float) -> float:
    async def call() -> None:
        while True:
            await app.call(1)

    async def claimed() -> bool:
        return len((await app.status()).clusters) >= STEP

    async with asyncio.TaskGroup() as tasks:
        callers = [tasks.create_task(call())]
        await asyncio.sleep(after)
        if (before := len((await app.status()).clusters)) != 1:
            raise BenchmarkError(f"one caller got {before} clusters")
        began = time.monotonic()
        callers += [tasks.create_task(call()) for _ in range(STEP - 1)]
        if (when := await until(claimed, 30)) is None:
            raise BenchmarkError(f"the app did not grow: {await app.status()}")
        for caller in callers:
            caller.cancel()
    return when - began
