import contextlib

import pytest

from tests.etcd import etcd_endpoints
from tests.fleet.conftest import daemons
from tests.swarm.peers import Bench

__all__ = ["daemons", "etcd_endpoints"]


@pytest.fixture
async def bench(tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        yield Bench(tmp_path, stack)
