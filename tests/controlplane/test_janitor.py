import time

from astraray_control import commands
from astraray_control.janitor import Janitor, Retention, drop_ended_streams, forgettable
from astraray_control.model.apps import App, Version
from astraray_control.model.clusters import Claim, ClaimEnded
from astraray_control.model.fleet import Seat
from astraray_control.model.nodes import Node, NodeForgotten
from astraray_control.store import etcd
from astraray_control.store.state import EVENTS, Change
from tests.controlplane.fleets import Fleet, lose
from tests.controlplane.servers import deploy, join, next_steps, problems, revision, until
from tests.etcd import etcdctl


async def count(ledger, prefix="/astraray/"):
    return (await ledger.etcd.first(prefix, 1))[1]


async def churn(ledger, times):
    for _ in range(times):
        ended = [[Change(id, ClaimEnded("", False), "evicted")] for id in ledger.world.pool[Claim]]
        await ledger.pool.commit(ended, "resource-server")
        while steps := next_steps(ledger):
            await ledger.pool.commit(steps, "scheduler")
        await drop_ended_streams(ledger.pool, "", keep=10)


async def test_endless_churn_leaves_a_bounded_store_that_still_replays(ledger):
    await join(ledger, "n0", "n1")
    await deploy(ledger, "[scale]\nclusters = 4")
    await churn(ledger, 10)
    early = await count(ledger)
    await churn(ledger, 40)
    assert ledger.world.pool[Node]["n0"].seq > 100
    assert await count(ledger) <= early + 2 * Node.kept
    assert await problems(ledger) == []

    key = f"{EVENTS}nodes/default/n0/snapshot"
    await ledger.etcd.transact([], [etcd.put(key, (await ledger.etcd.get(key))[0].value.replace(b"first", b"other"))])
    assert "nodes/default/n0" in "\n".join(await problems(ledger))


async def test_a_forgotten_node_may_return_before_or_after_its_events_have_gone(ledger):
    async def forget():
        await ledger.pool.commit(lose([ledger.world.pool[Node]["n0"]]), "resource-server")
        await ledger.pool.commit([[Change("n0", NodeForgotten(), "")]], "janitor")

    await join(ledger, "n0")
    await forget()
    await join(ledger, "n0")
    assert await drop_ended_streams(ledger.pool, "9999", keep=10) == 1
    assert (ledger.world.pool[Node]["n0"].seq, await problems(ledger)) == (4, [])

    await forget()
    await drop_ended_streams(ledger.pool, "9999", keep=10)
    assert await count(ledger, f"{EVENTS}nodes/") == await count(ledger, "/astraray/ended/") == 0
    await join(ledger, "n0")
    assert (ledger.world.pool[Node]["n0"].seq, await problems(ledger)) == (1, [])


def test_only_nodes_that_are_long_lost_and_hold_nothing_are_forgotten():
    fleet = Fleet(nodes=1).deploy().settle().lose("n0")
    assert forgettable(fleet.world, fleet.now + 1) == []
    assert forgettable(fleet.settle().world, fleet.now) == []
    fleet.commit(*forgettable(fleet.world, fleet.now + 1))
    assert not fleet.world.pool[Node]


def test_only_the_versions_that_a_rollback_can_reach_are_kept():
    fleet = Fleet(nodes=1)
    for code in range(15):
        fleet.deploy(code=str(code)).settle()
    assert sorted(version.number for version in fleet.world.root[Version].values()) == list(range(6, 16))
    fleet.commit(commands.rollback(fleet.world, "ocr", ""))
    assert fleet.settle().world.root[App]["ocr"].version == max(it.number for it in fleet.world.root[Version].values())


async def test_the_first_server_forgets_and_compacts_by_itself(ledger, background, etcd_endpoints):
    await join(ledger, "n0")
    await ledger.pool.commit(lose([ledger.world.pool[Node]["n0"]], now=time.time() - 100), "resource-server")
    old = await revision(ledger)
    await ledger.etcd.transact([], [etcd.put(ledger.world.pool.key(Seat, "a"), b'{"api":"","nodes":"","shards":""}')])
    background(Janitor(ledger, "a", Retention(lost_nodes=50, revisions=0.05, period=0.05)).run())

    def compacted():
        try:
            etcdctl(etcd_endpoints, "get", "any", f"--rev={old}")
        except Exception as error:
            return "compacted" in f"{error} {getattr(error, 'stderr', '')}"
        return False

    await until(lambda: not ledger.world.pool[Node])
    await until(compacted)
