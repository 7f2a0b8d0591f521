"""What the tests on a real etcd have in common."""

import asyncio
from random import Random

from astraray.errors import Unavailable
from astraray_control import history
from astraray_control.model.apps import App
from astraray_control.scheduling.plan import Scene, plan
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
    assert await ledger.pool.commit([joined(node, **shape) for node in nodes], "resource-server") == 0


async def deploy(ledger, toml="", **what):
    await ledger.root.execute(lambda: deployed(ledger.world, toml, **what), "admin")


def next_steps(ledger, app="ocr"):
    return plan(Scene(ledger.world, ledger.world.root[App][app], (), 0), Random()).steps


async def problems(ledger):
    return list((await history.verify(ledger.etcd)).problems)


async def revision(ledger):
    return (await ledger.etcd.get("any"))[1]
