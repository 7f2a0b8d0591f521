"""A server's shard port, on a real etcd."""

import time
from types import SimpleNamespace

import pytest

from astraray import tls
from astraray.artifacts.orders import Keep, Throttles, order
from astraray.artifacts.shards import LEASE, ShardStore
from astraray.artifacts.transfer import Sources
from astraray.errors import InvalidInput, PermissionDenied, Unauthenticated
from astraray_control import commands
from astraray_control.depot.depot import Depot
from astraray_control.keys import Keys
from astraray_control.ledger import Ledger
from astraray_control.model.apps import Runtime
from astraray_control.model.deposits import Deposit
from astraray_control.model.throttles import Throttle
from astraray_control.store.etcd import Etcd
from tests.controlplane.fleets import PLATFORM, manifest
from tests.etcd import free_ports
from tests.swarm.peers import HOST, until, write


@pytest.fixture
async def server(bench, etcd_endpoints, tmp_path):
    keys, ledger, (port,) = Keys(tmp_path / "keys"), Ledger(Etcd(etcd_endpoints, None)), free_ports(1)
    ca, address = keys.fleet.pem.decode(), f"{HOST}:{port}"
    following = bench.start(ledger.follow())
    await ledger.open(keys.fleet.pem, keys.tokens, "server")
    presence = SimpleNamespace(me=SimpleNamespace(name="server", shards=address), others=list)
    identity = keys.fleet.issue(tls.Identity.at(tmp_path / "tls"), [tls.SERVER])
    depot = Depot(tmp_path / "server", keys, identity, ledger, presence, None)
    async with depot.running(HOST, port):
        yield SimpleNamespace(
            depot=depot,
            ledger=ledger,
            address=address,
            tokens=keys.tokens,
            order=lambda wish: order(address, ca, wish),
            client=lambda token: Sources(ShardStore(tmp_path / "client"), tls.client_context(ca), token),
        )
    following.cancel()
    await ledger.close()


async def test_a_deposit_lasts_its_time_and_a_versions_artifacts_outlast_it(server):
    depot, ledger, token = server.depot, server.ledger, server.tokens["admin"]
    code, runtime = write(depot.shards, b"code"), Runtime(write(depot.shards, b"runtime"), "3.12.0", "2.61.0", PLATFORM)
    await ledger.root.execute(lambda: commands.deploy(ledger.world, manifest(""), code, {"": runtime}, {}, ""), "admin")
    put = write((client := server.client(token)).store, b"put")
    with pytest.raises(InvalidInput, match="incomplete"):
        await server.order(Keep(token, put, 1))
    await client.send(put, server.address)
    await server.order(Keep(token, put, 10 * LEASE))
    await until(lambda: not depot._uploads)

    await depot.collect(time.time() + 9 * LEASE)
    assert depot.shards.holds(put)
    await depot.collect(time.time() + 11 * LEASE)
    assert not depot.shards.holds(put) and not ledger.world.root[Deposit]
    assert depot.shards.holds(code) and depot.shards.holds(runtime.artifact)


async def test_a_throttle_is_an_event_that_is_written_once(server):
    token = server.tokens["admin"]
    for _ in range(2):
        assert (await server.order(Throttles(token, "pool:gpu", 10**6))).throttles == {"pool:gpu": 10**6}
    assert server.ledger.world.root[Throttle]["pool:gpu"].seq == 1
    for wish in (Throttles(token, "label:rack", 10**6), Throttles(token, "fleet", 5), Throttles(token, "fleet", -1)):
        with pytest.raises(InvalidInput):
            await server.order(wish)
    for _ in range(2):
        assert (await server.order(Throttles(token, "pool:gpu", 0))).throttles == {}


async def test_only_an_admins_token_gets_a_shard_or_gives_an_order(server):
    artifact = write(server.depot.shards, b"secret")
    for token, refusal in (("", Unauthenticated), (server.tokens["node"], PermissionDenied)):
        with pytest.raises(refusal):
            await server.client(token).fetch(artifact, [server.address])
        for wish in (Throttles(token, "fleet", 10**6), Keep(token, artifact, 1)):
            with pytest.raises(refusal):
                await server.order(wish)
