"""Real peers and trackers, with the faults that a transfer must outlast."""

import asyncio
import errno
import json
import time

import pytest

from astraray import tls
from astraray.artifacts import messages as m
from astraray.artifacts import node_peer
from astraray.artifacts.shards import SHARD_SIZE, ShardStore
from astraray.certificates import Authority, new_key
from astraray.errors import Unavailable
from astraray.links import dial
from astraray_agent.bandwidth import Bandwidth
from tests.swarm.peers import MB, content, held, path_of, read, until, write

pytestmark = pytest.mark.timeout(120)
DATA = content(12.5)


async def all_get(nodes, artifact, data=DATA):
    await asyncio.gather(*(node.fetch(artifact) for node in nodes))
    assert all(read(node.store, artifact) == data for node in nodes)


async def test_peers_pass_shards_on_while_they_download(bench):
    hub = await bench.hub(up=8 * MB)
    artifact = write(hub.store, DATA)
    nodes = [await bench.node(f"node-{n}") for n in range(5)]
    await all_get(nodes, artifact)
    assert hub.origin.sent < 2 * len(DATA)
    assert sum(node.sent for node in nodes) >= 3 * len(DATA)


async def test_more_nodes_than_the_origin_takes_all_get_it_and_then_nothing_is_left_running(bench, monkeypatch):
    monkeypatch.setattr("astraray.artifacts.peer.MOST_NEIGHBOURS", 3)
    hub, data = await bench.hub(up=2 * MB), content(1.5)
    artifact = write(hub.store, data)
    nodes = [await bench.node(f"node-{n}") for n in range(8)]
    await all_get(nodes, artifact, data)
    await until(lambda: not (hub.guests or hub.origin.swarms or any(node.swarms for node in nodes)))


@pytest.mark.parametrize("data", [b"", b"x", bytes(3 * SHARD_SIZE)], ids=["empty", "one byte", "equal shards"])
async def test_an_odd_artifact_arrives(bench, data):
    await all_get(
        [await bench.node("node", servers=[(hub := await bench.hub()).address])], write(hub.store, data), data
    )


async def test_a_new_version_moves_only_the_shards_that_changed(bench):
    hub, node, changed = await bench.hub(), await bench.node("node"), content(1, seed=1) + DATA[SHARD_SIZE:]
    write(node.store, DATA)
    await all_get([node], write(hub.store, changed), changed)
    assert hub.origin.sent == SHARD_SIZE


async def test_an_idle_seed_serves_what_no_server_has(bench):
    hub = await bench.hub()
    seed = await bench.seed("seed", DATA)
    await until(lambda: not hub.guests)
    await all_get([await bench.node("node")], write(seed.store, DATA))


async def test_the_tracker_forgets_idle_seeds_that_have_died_or_evicted_the_artifact(bench):
    hub = await bench.hub()
    dead, evicted = await bench.seed("dead", b"x"), await bench.seed("evicted", b"x")
    await until(lambda: not hub.guests)
    await dead.stop()
    path_of(evicted.store, artifact := write(evicted.store, b"x")).unlink()
    asker = m.Contact("node", "")
    assert len(hub.tracker.contacts(asker, artifact, [])) == 2
    bench.start((await bench.node("node")).fetch(artifact))
    await until(lambda: not hub.tracker.contacts(asker, artifact, []))


async def test_a_tracker_that_lacks_the_artifact_names_another_server(bench):
    tracker, other = await bench.hub(), await bench.hub()
    await all_get([await bench.node("node", servers=[tracker.address])], write(other.store, DATA))


async def test_a_peer_that_sends_corrupt_shards_is_dropped_and_none_is_kept(bench, caplog):
    class Rotten(ShardStore):
        def get(self, name):
            data = super().get(name)
            return data if name == artifact else data[::-1]

    hub = await bench.hub(up=8 * MB)
    artifact = write(hub.store, DATA)
    await bench.seed("rotten", DATA, store=Rotten)
    await all_get([await bench.node("node")], artifact)
    assert "rotten sent a corrupt shard" in caplog.text


async def test_a_shard_that_rots_on_a_seed_is_never_passed_on_and_is_fetched_again(bench, caplog):
    await bench.hub()
    seed, node = await bench.seed("seed", DATA), await bench.node("node")
    artifact = write(seed.store, DATA)
    rotten = path_of(seed.store, seed.store.index(artifact)[3])
    rotten.write_bytes(b"rot")
    fetching = bench.start(node.fetch(artifact))
    await until(lambda: not rotten.exists() and held(node, artifact) == 12)
    await bench.seed("sound", DATA)
    await fetching
    await until(lambda: seed.store.holds(artifact))
    assert read(node.store, artifact) == read(seed.store, artifact) == DATA
    assert "sent a corrupt shard" not in caplog.text


@pytest.mark.parametrize("fault", ["dies", "stalls"])
async def test_a_peer_that_fails_in_mid_shard_holds_nobody_up(bench, fault):
    hub = await bench.hub(up=6 * MB)
    artifact = write(hub.store, DATA)
    victim, node = await bench.seed("victim", DATA, up=MB / 4), await bench.node("node")
    fetching = bench.start(node.fetch(artifact))
    await until(lambda: victim.sent)
    if fault == "dies":
        await victim.stop()
    else:  # it still answers, so only the shard's lateness can tell
        victim.pace.keep_to(m.Rates(up=0))
    await fetching
    assert read(node.store, artifact) == DATA
    assert victim.sent < SHARD_SIZE


async def test_takers_that_never_answer_do_not_block_the_origin(bench):
    hub = await bench.hub()
    artifact = write(hub.store, DATA)
    link = await dial(hub.address, bench.contexts(tls.node_identity("frozen")).client, tls.SERVER, m.WORDS)
    link.send(m.Meet(artifact))
    link.send(m.Holding(b""))
    while not isinstance((await link.receive())[0], m.Turn):
        pass
    await all_get([await bench.node("node")], artifact)
    link.abort()


async def test_a_killed_transfer_resumes(bench):
    hub = await bench.hub(up=8 * MB)
    artifact, node = write(hub.store, DATA), await bench.node("node")
    fetching = bench.start(node.fetch(artifact))
    await until(lambda: held(node, artifact) >= 6)
    fetching.cancel()
    await node.stop()
    await until(lambda: not hub.origin.swarms)
    assert not node.store.holds(artifact)
    before = hub.origin.sent
    await all_get([await bench.node("node")], artifact)
    assert hub.origin.sent - before <= 7 * SHARD_SIZE


async def test_the_origin_may_die_once_the_peers_have_a_copy_between_them(bench):
    hub = await bench.hub()
    artifact = write(hub.store, DATA)
    nodes = [await bench.node(f"node-{n}", up=MB / 10, down=4 * MB) for n in range(3)]
    fetching = bench.start(all_get(nodes, artifact))
    names = hub.store.index(artifact)
    await until(lambda: not set.intersection(*(set(node.store.lacking(names)) for node in nodes)))
    await hub.stop()
    assert not any(node.store.holds(artifact) for node in nodes)
    for node in nodes:
        node.pace.keep_to(m.Rates())
    await fetching


async def test_a_restarted_tracker_learns_all_again_from_busy_and_idle_peers(bench):
    hub, other = await bench.hub(), content(2, seed=1)
    busy, idle = await bench.seed("busy", DATA, up=MB), await bench.seed("idle", other)
    artifact, first = write(busy.store, DATA), await bench.node("first")
    fetching = bench.start(all_get([first], artifact))
    await until(lambda: held(first, artifact))
    await hub.stop()
    hub = await bench.hub(hub.address)
    await until(lambda: hub.guests.keys() == {"busy", "first"})
    busy.pace.keep_to(m.Rates())
    idle.tracking.report_again()  # as its agent does when it finds its server again
    late = await bench.node("late")
    await asyncio.gather(fetching, all_get([late], artifact), all_get([late], write(idle.store, other), other))


async def test_nodes_move_to_the_next_tracker(bench):
    first, second = sorted([await bench.hub(), await bench.hub()], key=lambda hub: hub.address)
    first.origin.pace.keep_to(m.Rates(up=4 * MB))
    artifact, _, node = write(first.store, DATA), write(second.store, DATA), await bench.node("node")
    fetching = bench.start(all_get([node], artifact))
    await until(lambda: held(node, artifact))
    await first.stop()
    await fetching
    assert second.origin.sent


async def test_a_node_that_cannot_be_dialled_dials_back(bench):
    hub = await bench.hub()
    seed, node = await bench.node("seed"), await bench.node("node")
    await seed.stop()
    async with seed.attending(m.Attend("10.0.0.2:1", "default", {})):  # the tracker sees another address
        seed.seed([artifact := write(seed.store, DATA)])
        await until(lambda: "seed" in hub.guests)
        await all_get([node], artifact)
    assert not hub.relayed


async def test_a_full_disk_is_reported_and_leaves_no_partial_shard(bench, monkeypatch):
    hub = await bench.hub()
    artifact, node = write(hub.store, DATA), await bench.node("node")
    node.store.put(hub.store.get(artifact))

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("pathlib.Path.replace", full)
    with pytest.raises(OSError, match="No space left"):
        await node.fetch(artifact)
    await until(lambda: [path.name for path, _ in node.store.files()] == [artifact])
    monkeypatch.undo()
    await all_get([node], artifact)


async def test_a_fetch_that_nobody_can_serve_ends_with_the_reason(bench, monkeypatch):
    monkeypatch.setattr(node_peer, "GIVE_UP_TICKS", 2)
    hub = await bench.hub()
    with pytest.raises(Unavailable, match="no server or node"):
        await (await bench.node("node")).fetch("0" * 64)
    await hub.stop()
    with pytest.raises(Unavailable, match="no tracker answers"):
        await (await bench.node("other")).fetch("0" * 64)


@pytest.mark.parametrize("who", ["no certificate", "another fleet's node", "a gateway", "a node"])
async def test_only_a_node_of_the_fleet_gets_a_byte(bench, who):
    hub = await bench.hub()
    seed, artifact = await bench.seed("seed", b"secret"), write(hub.store, b"secret")
    context = {
        "no certificate": lambda: tls.client_context(bench.authority.pem.decode()),
        "another fleet's node": lambda: bench.contexts("a.node.astraray", Authority.create("x", new_key())).client,
        "a gateway": lambda: bench.contexts(tls.GATEWAY).client,
        "a node": lambda: bench.contexts("a.node.astraray").client,
    }[who]()

    async def answered(address, identity, message):
        try:
            link = await dial(address, context, identity, m.WORDS)
            link.send(message)
            await link.receive(SHARD_SIZE)
        except ConnectionError:
            return False
        link.abort()
        return True

    assert [
        await answered(seed.address, tls.node_identity("seed"), m.Meet(artifact)),
        await answered(hub.address, tls.SERVER, m.Meet(artifact)),
        await answered(hub.address, tls.SERVER, m.Attend("127.0.0.1:1", "default", {})),
        await answered(hub.address, tls.SERVER, m.Gauge(up=False)),
    ] == [who == "a node"] * 4


async def test_one_throttle_is_divided_among_the_nodes_of_two_trackers_and_is_lifted_in_mid_transfer(bench):
    hubs = [await bench.hub(), await bench.hub()]
    artifact, _ = (write(hub.store, DATA) for hub in hubs)
    bench.throttles["label:rack=a"] = limit = 0.6 * MB
    rack = [await bench.node(f"a-{n}", servers=[hubs[n % 2].address], labels={"rack": "a"}) for n in range(3)]
    began, fetching = time.monotonic(), bench.start(all_get(rack, artifact))
    await all_get([await bench.node("b", labels={"rack": "b"})], artifact)

    def shares():
        return [guest.allowance.rates.down for hub in hubs for name, guest in hub.guests.items() if name != "b"]

    await until(lambda: shares() == pytest.approx([limit / 3] * 3))
    assert sum(node.swarms[artifact].received for node in rack) <= limit * (time.monotonic() - began) + 3 * SHARD_SIZE
    bench.throttles.clear()
    await until(lambda: not any(node.pace.throttled for node in rack))
    await fetching


async def test_a_node_keeps_to_a_share_of_what_it_measured_and_remembers_it_over_a_restart(bench):
    hub, file = await bench.hub(), bench.folder / "bandwidth.json"
    limits = []
    for _ in range(2):
        node = await bench.node("node")
        bandwidth = Bandwidth(node, None, 0.5)
        bench.start(bandwidth.run("10.0.0.2", file, bench.contexts(tls.node_identity("node")).client))
        await bandwidth.tried.wait()
        limits.append(node.pace.own)
        await hub.stop()
    measured = json.loads(file.read_text())["rates"]
    assert limits == [m.Rates(measured["up"] / 2, measured["down"] / 2)] * 2
