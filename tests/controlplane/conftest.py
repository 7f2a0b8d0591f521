import asyncio
import contextlib

import pytest

from astraray_control.ledger import Ledger
from astraray_control.store.etcd import Etcd
from astraray_control.store.formats import Superseded
from tests.controlplane.servers import CA, TOKENS
from tests.etcd import etcd_endpoints, small_etcd, three_etcds  # noqa: F401


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def background(stack):
    """Run a coroutine until the test ends, which fails if the coroutine did."""

    async def stop(task):
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError, Superseded):
            await task

    def start(coroutine):
        task = asyncio.create_task(coroutine)
        stack.push_async_callback(stop, task)
        return task

    return start


@pytest.fixture
def connect(stack, background):
    """Open a ledger, as a server does. Its `following` is the task that runs its mirror."""

    async def connect(endpoints, ca=CA, identity=None):
        ledger = Ledger(Etcd(endpoints, identity))
        stack.push_async_callback(ledger.etcd.close)
        ledger.following = background(ledger.mirror.run())
        await ledger.open(ca, TOKENS, "server")
        return ledger

    return connect


@pytest.fixture
async def ledger(etcd_endpoints, connect):  # noqa: F811
    return await connect(etcd_endpoints)
