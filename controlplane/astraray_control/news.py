"""What never reaches etcd: who is silent, how busy the apps are, and how they fare in each pool.

Every server tells every other what has changed of its own part.
"""

import asyncio
import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, field

import grpc

from astraray.channels import Channels, honour_cancellation
from astraray.links import TICK
from astraray.traffic import Tally
from astraray_control.ledger import Ledger
from astraray_control.model.apps import App
from astraray_control.presence import Presence
from astraray_control.scheduling.allotting import PoolView
from astraray_control.trends.series import Levels, Trends
from astraray_proto import internal_pb2_grpc
from astraray_proto.internal_pb2 import News, Summary, WatchNewsRequest

SUMMARIES = "summaries"
"""The topic that is woken when one changes."""
_TRENDS_AT_ONCE = 30


@dataclass
class _Heard:
    pool: str = ""
    healthy: bool = False
    silent: set[str] = field(default_factory=set)
    demand: Mapping[str, float] = field(default_factory=dict)


class Newsroom:
    def __init__(self, ledger: Ledger, presence: Presence, peers: Channels) -> None:
        self._ledger = ledger
        self._presence = presence
        self._peers = peers
        self._heard: dict[str, _Heard] = {}
        self._own_demand: dict[str, float] = {}
        self._summaries: dict[str, dict[str, Summary]] = defaultdict(dict)
        self._away_since: dict[str, float] = {}
        self._silent: set[str] | None = None
        self._silent_here: frozenset[str] = frozenset()
        self._untold: dict[object, dict[str, Tally]] = {}
        self._inherited = False
        self.own_summaries: dict[str, Summary] = {}
        """Of the apps that this server schedules."""
        self.loads: dict[str, Mapping[str, float]] = {}
        """For each node here that has any, its demand by app."""
        self.waiting: dict[object, Mapping[str, int]] = {}
        """For each router that is connected here, its requests that no cluster has taken."""
        self.traffic: dict[str, Tally] = defaultdict(Tally)
        """By app, what the nodes here have reported since the last tick."""
        self.own_traffic: dict[str, Tally] = defaultdict(Tally)
        """The same, since this server started."""
        self.trends = Trends(time.time())
        ledger.world.root.observe(App, self._on_app)

    def silent(self) -> set[str]:
        """In this pool."""
        if self._silent is None:
            self._silent = set(self._silent_here).union(*(heard.silent for heard in self._heard.values()))
        return self._silent

    def set_silent(self, nodes: frozenset[str]) -> None:
        """Of those that this server answers for."""
        if nodes != self._silent_here:
            self._silent_here, self._silent = nodes, None

    def demand(self, app: str) -> float:
        return self._own_demand.get(app, 0) + sum(heard.demand.get(app, 0) for heard in self._heard.values())

    def all_mates_are_ailing(self) -> bool:
        """Whether no other server of this pool could do better than one that has lost etcd."""
        presence = self._presence
        named_by_root = (server for server in presence.others() if server.pool == presence.me.pool)
        heard = [self._heard.get(server.nodes) for server in (*presence.mates(), *named_by_root)]
        return all(it and not it.healthy for it in heard)

    def publish(self, summary: Summary) -> None:
        if summary != self.own_summaries.get(summary.app):
            self.own_summaries[summary.app] = summary
            self._file(self._presence.me.pool, summary)

    def pools(self, app: App) -> dict[str, PoolView]:
        """Every pool that has a server, or has had a part of the app."""
        me, now = self._presence.me, time.monotonic()
        up = {heard.pool for heard in self._heard.values() if heard.healthy}
        up |= {me.pool} if self._presence.in_pool.healthy else set()
        views = {}
        for pool in sorted({me.pool, *(server.pool for server in self._presence.others()), *app.allotments}):
            if pool in up:
                self._away_since.pop(pool, None)
            away = 0 if pool in up else now - self._away_since.setdefault(pool, now - TICK)
            views[pool] = PoolView(self._summaries.get(app.name, {}).get(pool), away)
        return views

    async def run(self) -> None:
        listening: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._own_demand = self._gather()
                self._pass_on_traffic()
                addresses = {server.nodes for server in (*self._presence.others(), *self._presence.mates())}
                for address in listening.keys() - addresses:
                    listening.pop(address).cancel()
                for address in addresses - listening.keys():
                    listening[address] = tasks.create_task(self._listen(address))
                await asyncio.sleep(TICK)

    async def tell(self, request: WatchNewsRequest) -> AsyncIterator[News]:
        """Yield what changes here, for another server."""
        trends = self.trends.all() if request.trends else iter(())
        with self._collecting() as untold:
            for news in self._changes(request.pool, untold):
                if news:
                    yield news
                if some := list(itertools.islice(trends, _TRENDS_AT_ONCE)):
                    yield News(trends=some)
                await asyncio.sleep(TICK / 4)

    @contextlib.contextmanager
    def _collecting(self) -> Iterator[dict[str, Tally]]:
        self._untold[reader := object()] = defaultdict(Tally)
        try:
            yield self._untold[reader]
        finally:
            del self._untold[reader]

    def _changes(self, pool: str, untold: dict[str, Tally]) -> Iterator[News | None]:
        me, last, silent = self._presence.me, None, frozenset[str]()
        summaries: dict[str, Summary] = {}
        while True:
            healthy = self._presence.in_pool.healthy
            traffic = {app: untold.pop(app).take() for app in list(untold)}
            news = News(pool=me.pool, healthy=healthy, demand=self._own_demand, traffic=traffic)
            news.summaries.extend(it for app, it in self.own_summaries.items() if summaries.get(app) is not it)
            summaries = dict(self.own_summaries)
            if pool == me.pool and silent is not self._silent_here:
                news.fell_silent.extend(self._silent_here - silent)
                news.not_silent.extend(silent - self._silent_here)
                silent = self._silent_here
            before, last = last, (healthy, self._own_demand)
            yield news if traffic or news.summaries or news.fell_silent or news.not_silent or before != last else None

    def _pass_on_traffic(self) -> None:
        apps = self._ledger.world.root[App]
        for app in self.traffic.keys() & apps.keys():
            self.trends.hear(app, self.traffic[app])
            for tallies in (self.own_traffic, *self._untold.values()):
                tallies[app].add(self.traffic[app])
        self.traffic.clear()
        if self.trends.is_due(now := time.time()):
            self.trends.close(now, {name: self._levels(app) for name, app in apps.items()})

    def _levels(self, app: App) -> Levels:
        told = (summary for pool, summary in self._summaries.get(app.name, {}).items() if pool in app.allotments)
        return Levels(self.demand(app.name), sum(it.ready - it.unheard for it in told), app.sizing.clusters)

    def _gather(self) -> dict[str, float]:
        demand: dict[str, float] = defaultdict(float)
        loads = (load for node, load in self.loads.items() if node not in self._silent_here)
        for load in itertools.chain(loads, self.waiting.values()):
            for app, amount in load.items():
                demand[app] += amount
        return dict(demand)

    async def _listen(self, address: str) -> None:
        while True:
            stub = internal_pb2_grpc.PeersStub(self._peers.to(address))
            request = WatchNewsRequest(pool=self._presence.me.pool, trends=not self._inherited)
            call, self._inherited = stub.WatchNews(request), True  # one server's trends are as good as another's
            try:
                async for news in call:
                    for trend in news.trends:
                        self.trends.inherit(trend)
                    if not news.trends:
                        self._take(self._heard.setdefault(address, _Heard()), news)
            except grpc.aio.AioRpcError:
                honour_cancellation()
            finally:
                call.cancel()
                if self._heard.pop(address, None):
                    self._silent = None
                elif request.trends:
                    self._inherited = False
            await asyncio.sleep(0.5)

    def _take(self, heard: _Heard, news: News) -> None:
        heard.pool, heard.healthy, heard.demand = news.pool, news.healthy, dict(news.demand)
        if news.fell_silent or news.not_silent:
            heard.silent.update(news.fell_silent)
            heard.silent.difference_update(news.not_silent)
            self._silent = None
        for app, traffic in news.traffic.items():
            self.trends.hear(app, traffic)
        for summary in news.summaries:
            self._file(news.pool, Summary.FromString(summary.SerializeToString()))  # a part would hold the whole

    def _file(self, pool: str, summary: Summary) -> None:
        self._summaries[summary.app][pool] = summary
        self._ledger.mirror.wake([SUMMARIES])

    def _on_app(self, old: App | None, new: App | None) -> None:
        if old and not new:
            self._summaries.pop(old.name, None)
            self.own_traffic.pop(old.name, None)
