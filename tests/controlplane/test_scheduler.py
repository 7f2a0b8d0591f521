"""Whole servers on a real etcd, with a node that speaks the agents' protocol and runs nothing."""

import asyncio
import contextlib
import socket

import pytest

from astraray import tls
from astraray.channels import Channels
from astraray_control.keys import Keys
from astraray_control.model.apps import App
from astraray_control.model.clusters import Claim, Cluster
from astraray_control.model.fleet import Owner, Server
from astraray_control.model.nodes import Node
from astraray_control.scheduling.scheduler import owner_of
from astraray_control.server import Settings, serve
from astraray_proto import api_pb2 as pb
from astraray_proto.api_pb2_grpc import FleetStub
from astraray_proto.internal_pb2 import ClaimReport, Machine, Report
from astraray_proto.internal_pb2_grpc import NodesStub
from tests.controlplane.fleets import GIB, PLATFORM
from tests.controlplane.servers import problems, revision, until
from tests.etcd import free_ports

OWNER = owner_of("ocr", ["a", "b"])
OTHER = "a" if OWNER == "b" else "b"


def three_free_ports():
    while True:
        [port] = free_ports(1)
        with contextlib.suppress(OSError, OverflowError), contextlib.ExitStack() as stack:
            for offset in range(3):
                stack.enter_context(socket.create_server(("127.0.0.1", port + offset)))
            return port


class ControlPlane:
    def __init__(self, folder, endpoints, stack, background):
        self._folder, self._endpoints, self._stack, self._background = folder, endpoints, stack, background
        self.keys = Keys(folder / "keys")
        self.tasks, self.apis, self.demand, self.told = {}, {}, 0, []

    async def start_server(self, name):
        port, ready = three_free_ports(), asyncio.Event()
        settings = Settings(name, self._folder / name, self.keys, "127.0.0.1", "127.0.0.1", port, self._endpoints, None)
        self.tasks[name] = self._background(serve(settings, ready.set))
        await until(ready.is_set)
        self.apis[name] = FleetStub(self._channel(port, token=self.keys.tokens["admin"]))
        return port

    def start_node(self, port):
        identity = self.keys.fleet.issue(tls.Identity.at(self._folder / "node"), [tls.node_identity("n0")])
        self._background(self._attend(NodesStub(self._channel(port + 1, identity=identity))))

    async def deploy(self, toml="", command=""):
        api = self.apis[OTHER]
        artifact = (await api.PutArtifact(iter([pb.ArtifactPart(data=b"an artifact")]))).id
        runtime = pb.Runtime(artifact=artifact, platform=PLATFORM)
        manifest = f'name = "ocr"\nentrypoint = "app:main"\n{toml}'
        accepted = await api.Deploy(
            pb.DeployRequest(command_id=command, manifest=manifest, code=artifact, runtimes={"": runtime})
        )
        await self.status(lambda status: status.settled)
        return accepted.version

    async def status(self, condition):
        async with asyncio.timeout(60):
            while not condition(await self.apis[OTHER].GetApp(pb.GetAppRequest(app="ocr"))):
                await asyncio.sleep(0.01)

    def _channel(self, port, **proof):
        channels = Channels.to_servers([f"127.0.0.1:{port}"], self.keys.fleet.pem.decode(), **proof)
        self._stack.push_async_callback(channels.close)
        return channels.current

    async def _attend(self, stub):
        assigned = []

        async def reports():
            yield Report(machine=Machine(pool="default", boot="boot", platform=PLATFORM, cpus=8, memory=8 * GIB))
            while True:
                await asyncio.sleep(0.05)
                phases = {told.claim: "ENDED" if told.stop else "READY" for told in assigned}
                load = self.demand / max(len(phases), 1)
                yield Report(claims=[ClaimReport(claim=id, phase=phase, demand=load) for id, phase in phases.items()])

        async for wanted in stub.Attend(reports()):
            self.told.append(wanted)
            assigned = [*wanted.assignments, *(told for told in assigned if told.claim in wanted.unchanged)]


@pytest.fixture
async def plane(tmp_path, etcd_endpoints, stack, background, connect):
    plane = ControlPlane(tmp_path, etcd_endpoints, stack, background)
    await plane.start_server(OWNER)
    plane.start_node(await plane.start_server(OTHER))
    plane.ledger = await connect(etcd_endpoints, ca=plane.keys.fleet.pem)
    plane.world = plane.ledger.world
    await until(lambda: plane.world.pool[Node])
    await plane.apis[OTHER].Drain(pb.DrainRequest(node="n0", undo=True))  # returns once that server sees the node
    return plane


async def test_heartbeats_load_and_leases_write_nothing(plane):
    await plane.deploy("concurrency = 100\n[scale]\nmax_clusters = 2")
    before = await revision(plane.ledger)
    for demand in range(1, 10):
        plane.demand = demand
        await plane.status(lambda status: status.demand == plane.demand)
    assert await revision(plane.ledger) == before


async def test_load_that_one_server_hears_scales_an_app_that_another_schedules(plane):
    await plane.deploy("[scale]\nmin_clusters = 1\nmax_clusters = 3\ndown_after = 0.5")
    plane.demand = 10
    await plane.status(lambda status: status.ready == 3)
    plane.demand = 0
    await plane.status(lambda status: len(status.clusters) == 1)
    assert await problems(plane.ledger) == []


async def test_a_node_is_sent_only_the_claims_that_changed(plane):
    await plane.deploy()
    [first] = await until(lambda: list(plane.world.pool[Claim]))
    await plane.apis[OTHER].Scale(pb.ScaleRequest(app="ocr", min_clusters=2))
    await plane.status(lambda status: status.ready == 2)
    [second] = plane.told[-1].assignments
    assert (plane.told[-1].unchanged, second.claim != first) == ([first], True)


async def test_a_repeated_command_is_answered_again_and_not_applied_again(plane):
    assert [await plane.deploy(f"retries = {n}", command=f"deploy-{n}") for n in (1, 2, 3)] == [1, 2, 3]
    assert await plane.deploy("retries = 1", command="deploy-1") == 1

    request = pb.RollbackRequest(command_id="rollback", app="ocr")
    answers = await asyncio.gather(*(api.Rollback(request) for api in [*plane.apis.values()] * 2))
    assert [answer.version for answer in answers] == [2] * 4
    await plane.status(lambda status: status.settled)
    await plane.ledger.root.refresh(App, "ocr")
    assert (plane.world.root[App]["ocr"].version, plane.world.root[App]["ocr"].latest) == (2, 3)


async def test_a_scheduler_moves_when_its_server_goes_and_restarts_nothing(plane):
    await plane.deploy()
    [first] = await until(lambda: list(plane.world.pool[Cluster]))
    assert plane.world.pool[Owner]["ocr"].server == OWNER

    plane.tasks[OWNER].cancel()
    await until(lambda: OWNER not in plane.world.root[Server])
    await plane.apis[OTHER].Scale(pb.ScaleRequest(app="ocr", min_clusters=2))
    await plane.status(lambda status: status.ready == 2 and first in [cluster.id for cluster in status.clusters])
    await until(lambda: plane.world.pool[Owner].get("ocr") == Owner(OTHER))


async def test_a_deleted_app_leaves_only_its_events_and_its_name_is_free(plane):
    async def keys():
        scan = plane.ledger.etcd.scan("/astraray/", 0, skip="/astraray/events/")
        return [record.key async for record in scan if not record.key.startswith(b"/astraray/ended/")]

    before = await keys()
    await plane.deploy()
    await until(lambda: plane.world.pool[Owner])
    await plane.apis[OTHER].Delete(pb.DeleteRequest(app="ocr"))
    await until(lambda: not plane.world.pool[Owner])
    assert await keys() == before

    assert await plane.deploy() == 1
    assert await problems(plane.ledger) == []
