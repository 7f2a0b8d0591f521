"""What the servers say, and whether this machine reaches them and their nodes."""

import asyncio
import random
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import grpc
from msgspec.structs import replace

from astraray import tls
from astraray.channels import Channels, error_of
from astraray.errors import PermissionDenied, Unauthenticated
from astraray_ops.doctor import findings
from astraray_ops.doctor.findings import Finding
from astraray_ops.doctor.ports import knock
from astraray_proto import api_pb2, checkup_pb2
from astraray_proto.api_pb2_grpc import FleetStub
from astraray_proto.checkup_pb2_grpc import CheckupStub

_TIMEOUT = 15
_NODES = 20


@dataclass
class Visit:
    """A look at the fleet through a person's token on the API's port, or a daemon's certificate on the next one."""

    addresses: Sequence[str]
    ca: str
    start_it: str
    token: str = field(default="", repr=False)
    identity: tls.Identity | None = None

    async def run(self) -> list[Finding]:
        self._channels = Channels.to_servers([], self.ca, token=self.token, identity=self.identity)
        self._found: list[Finding] = []
        self._answered: list[str] = []
        self._asked: set[str] = set()
        try:
            await self._visit(self.addresses)
            if self._answered and self.token:
                await self._survey(self._answered[0])
        finally:
            await self._channels.close()
        return self._found

    async def _visit(self, addresses: Iterable[str]) -> None:
        """Ask these servers, and then those that they know of."""
        fresh = sorted(set(addresses) - self._asked)
        self._asked.update(fresh)
        knocks = await asyncio.gather(*(self._knock("the server", address) for address in fresh))
        await asyncio.gather(*(self._ask(at) for at, it in zip(fresh, knocks, strict=True) if it.level != "failure"))
        self._found[:0] = map(_excused, knocks) if self._answered else knocks

    async def _knock(self, subject: str, address: str) -> Finding:
        return await knock(subject, address, tls.SERVER, self.ca, self.start_it)

    async def _ask(self, address: str) -> None:
        stub = CheckupStub(self._channels.to(address))
        try:
            sent = time.time()
            told = await stub.TellTime(checkup_pb2.TellTimeRequest(), timeout=_TIMEOUT)
            self._found.append(findings.judge_clock(f"the server at {address}", sent, told.now, time.time()))
            self._answered.append(address)
            self._found.append(await self._knock("the server's shards", told.servers[0].shards))
            await self._visit(server.api if self.token else server.nodes for server in told.servers[1:])
            if self.token:
                examined = await stub.Examine(checkup_pb2.ExamineRequest(), timeout=_TIMEOUT)
                self._found.append(findings.judge_disk(examined.disk, f" on {told.servers[0].name}"))
                self._found += (finding for cluster in examined.etcd for finding in findings.judge_etcd(cluster))
        except grpc.aio.AioRpcError as failure:
            self._refused(address, failure)

    async def _survey(self, address: str) -> None:
        stub = FleetStub(self._channels.to(address))
        try:
            self._found += findings.judge_apps((await stub.ListApps(api_pb2.ListRequest(), timeout=_TIMEOUT)).apps)
            counted = await stub.CountNodes(api_pb2.CountNodesRequest(), timeout=_TIMEOUT)
            self._found += findings.judge_nodes(counted.totals)
            nodes = (await stub.ListNodes(api_pb2.ListRequest(state="ready"), timeout=_TIMEOUT)).nodes
        except grpc.aio.AioRpcError as failure:
            self._refused(address, failure)
            return
        sample = sorted(random.sample(list(nodes), min(len(nodes), _NODES)), key=lambda node: node.name)
        knocks = await asyncio.gather(
            *(knock(it.name, it.address, tls.node_identity(it.name), self.ca, "Check its --address") for it in sample)
        )
        note = ". Gateways and SDK clients call nodes directly; other machines need not reach them"
        self._found += (replace(_excused(it), remedy=it.remedy + note) for it in knocks if it.level != "ok")
        if reached := sum(it.level == "ok" for it in knocks):
            self._found.append(Finding("ok", "port", "nodes", f"{reached} of the {len(sample)} that were tried answer"))

    def _refused(self, address: str, failure: grpc.aio.AioRpcError) -> None:
        error, subject = error_of(failure, "it does not answer calls"), f"the server at {address}"
        if isinstance(error, PermissionDenied) and address in self._answered:
            found, remedy = "this token may not see all, so some checks were left out", "Use an admin's token for all"
            self._found.append(Finding("warning", "credentials", "the fleet", found, remedy))
        elif isinstance(error, Unauthenticated | PermissionDenied):
            remedy = "Log in with a new token" if self.token else "Start it with a new join token"
            self._found.append(Finding("failure", "credentials", subject, error.message, remedy))
        else:
            self._found.append(Finding("failure", "server", subject, error.message, "Read the server's log"))


def _excused(finding: Finding) -> Finding:
    """The fleet works without this one."""
    return replace(finding, level="warning") if finding.level == "failure" else finding
