"""What never reaches etcd: who is silent, and how busy the apps are. Servers tell each other."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Mapping

import grpc

from astraray.channels import Channels
from astraray.links import TICK
from astraray_control.model.nodes import app_of
from astraray_control.presence import Presence
from astraray_proto import internal_pb2, internal_pb2_grpc

_CLAIMS_TOLD = 1000


class Newsroom:
    def __init__(self, presence: Presence, peers: Channels) -> None:
        self._presence = presence
        self._peers = peers
        self._heard: dict[str, internal_pb2.News] = {}
        self.silent_here: set[str] = set()
        """Of the nodes that this server answers for."""
        self.reports: dict[str, internal_pb2.Report] = {}
        """The latest of each node that is connected here."""
        self.waiting: dict[object, Mapping[str, int]] = {}
        """For each router that is connected here, its requests that no cluster has taken."""
        self.own = internal_pb2.News()

    def silent(self) -> set[str]:
        return self.silent_here.union(*(news.silent_nodes for news in self._heard.values()))

    def demand(self, app: str) -> float:
        return sum(news.demand.get(app, 0.0) for news in (self.own, *self._heard.values()))

    def claims(self) -> dict[str, internal_pb2.ClaimReport]:
        told = [*self._heard.values(), *self.reports.values()]
        return {claim.claim: claim for source in told for claim in source.claims}  # type: ignore[attr-defined]

    async def run(self) -> None:
        listening: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                self.own = self._gather()
                addresses = {server.nodes for server in self._presence.others()}
                for address in listening.keys() - addresses:
                    listening.pop(address).cancel()
                for address in addresses - listening.keys():
                    listening[address] = tasks.create_task(self._listen(address))
                await asyncio.sleep(TICK)

    def _gather(self) -> internal_pb2.News:
        claims = [
            claim for node, report in self.reports.items() if node not in self.silent_here for claim in report.claims
        ]
        demand: dict[str, float] = defaultdict(float)
        for claim in claims:
            demand[app_of(claim.claim)] += claim.demand
        for app, count in itertools.chain.from_iterable(counts.items() for counts in self.waiting.values()):
            demand[app] += count
        return internal_pb2.News(silent_nodes=self.silent_here, demand=demand, claims=claims[:_CLAIMS_TOLD])

    async def _listen(self, address: str) -> None:
        while True:
            call = internal_pb2_grpc.PeersStub(self._peers.to(address)).WatchNews(internal_pb2.WatchNewsRequest())
            try:
                async for news in call:
                    self._heard[address] = news
            except grpc.aio.AioRpcError:
                pass
            finally:
                call.cancel()
                self._heard.pop(address, None)
            await asyncio.sleep(0.5)
