"""What the tests on a real etcd have in common."""

import asyncio
from random import Random

from astraray.errors import Unavailable
from astraray_control import audit
from astraray_control.model.apps import App
from astraray_control.scheduling.allotting import PoolView, allot
from astraray_control.scheduling.plan import plan
from astraray_control.scheduling.scene import Scene
from tests.controlplane.fleets import deployed, joined

CA = b"a fleet's CA"
TOKENS = {"admin": "an admin's token", "node": "a node's token"}


async def until(condition):
    async with asyncio.timeout(60):
        while not (result := condition()):
            await asyncio.sleep(0.01)
    return result


async def eventually(attempt):
    async with asyncio.timeout(60):
        while True:
            try:
                return await attempt()
            except Unavailable:
                await asyncio.sleep(0.05)


async def join(ledger, *nodes, **shape):
    assert await ledger.pool.commit([joined(node, **shape) for node in nodes], "resource-server") == []


async def deploy(ledger, toml="", **what):
    await ledger.root.execute(lambda: deployed(ledger.world, toml, **what), "admin")
    await allot_all(ledger, what.get("name", "ocr"))


async def allot_all(ledger, name="ocr"):
    def decide():
        app = ledger.world.root[App][name]
        return allot(app, ledger.world.version(name, app.version), {ledger.world.pool.pool: PoolView(None)})

    await ledger.root.execute(decide, "scheduler")


def next_steps(ledger, app="ocr"):
    return plan(Scene(ledger.world, ledger.world.root[App][app], (), 0), Random()).steps


async def problems(ledger):
    return list((await audit.verify(ledger.etcd)).problems)


async def revision(ledger):
    return (await ledger.etcd.get("any"))[1]
