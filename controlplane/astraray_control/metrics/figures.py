"""A server's figures, read at each scrape from the indexes that it keeps anyway."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping

from astraray.figures import REQUEST_BOUNDS, Figure, Histogram
from astraray.tls import Identity
from astraray.traffic import Tally
from astraray_control import status
from astraray_control.depot.hub import Hub
from astraray_control.metrics.accounts import Accounts
from astraray_control.metrics.etcd_members import EtcdMembers
from astraray_control.metrics.spokesman import Spokesman
from astraray_control.model.apps import App
from astraray_control.model.fleet import Seat
from astraray_control.model.stores import World
from astraray_control.news import Newsroom
from astraray_control.presence import Presence
from astraray_control.scheduling.scene import Scene
from astraray_control.scheduling.scheduler import Schedulers
from astraray_proto.api_pb2 import NodeTotal

_NODE_STATES = ("ready", "suspect", "draining", "lost")
_CLUSTER_STATES = ("starting", "ready", "draining")
_APP_STATES = ("deploying", "serving", "waiting", "idle", "crashing", "failed", "deleting")
_OF_NODES = {
    "nodes": "Nodes",
    "cpus": "What the nodes offer",
    "claimed_cpus": "What is claimed of that",
    "gpus": "What the nodes offer",
    "claimed_gpus": "What is claimed of that",
}


class ServerFigures:
    def __init__(
        self,
        world: World,
        presence: Presence,
        news: Newsroom,
        schedulers: Schedulers,
        hub: Hub,
        etcd: Mapping[str, Identity | None],
    ) -> None:
        """`etcd` has the endpoints of both stores."""
        self._world, self._presence, self._news, self._schedulers, self._hub = world, presence, news, schedulers, hub
        self._pool = world.pool.pool
        self._speaks = Spokesman(world, presence)
        self._accounts = Accounts(world, news, self._speaks)
        self._etcd = EtcdMembers(etcd)

    async def run(self) -> None:
        await asyncio.gather(self._accounts.run(), self._etcd.run())

    def __call__(self) -> Iterator[Figure]:
        for part in (self._own, self._attempts, self._nodes, self._clusters, self._apps):
            yield from part()
        yield from self._accounts.figures()
        yield from self._etcd.figures()

    def _own(self) -> Iterator[Figure]:
        pool, presence, hub = self._pool, self._presence, self._hub
        up = {(pool, "root"): presence.in_root.healthy, (pool, "pool"): presence.in_pool.healthy}
        yield Figure("gauge", "etcd_up", "Whether this server is in touch with a store", up, "pool store")
        yield Figure("counter", "claims_tried", "Claims that it tried to place", {pool: self._schedulers.tried}, "pool")
        conflicts = {pool: self._schedulers.lost}
        yield Figure(
            "counter",
            "claim_conflicts",
            "Claims that lost to another change, and were planned again",
            conflicts,
            "pool",
        )
        yield Figure(
            "counter", "p2p_bytes", "Bytes of shards", {"sent": hub.origin.sent, "relayed": hub.relayed}, "direction"
        )
        waiting = Counter(dict.fromkeys(self._world.root[App], 0))
        for of_router in self._news.waiting.values():
            waiting.update({app: count for app, count in of_router.items() if app in waiting})
        yield Figure(
            "gauge",
            "requests_waiting",
            "Requests that its routers hold, since no cluster has taken them",
            waiting,
            "app",
        )

    def _attempts(self) -> Iterator[Figure]:
        ended, took = {}, {}
        for app in self._world.root[App]:
            tally, took[app] = self._news.own_traffic.get(app) or Tally(), Histogram(REQUEST_BOUNDS)
            for seconds, count in tally.times():
                took[app].add(seconds, count)
            ended[app, "answered"], ended[app, "failed"] = sum(took[app].counts), tally.failed
        yield Figure("counter", "attempts", "Attempts that ended on its nodes, whoever sent them", ended, "app outcome")
        yield Figure("histogram", "attempt_seconds", "From reaching a cluster to being answered", took, "app")

    def _nodes(self) -> Iterator[Figure]:
        if not self._speaks.for_pool:
            return
        totals = {state: NodeTotal() for state in _NODE_STATES}
        totals |= {total.state: total for total in status.node_totals(self._world, self._news.silent())}
        for name, meaning in _OF_NODES.items():
            values = {(self._pool, state): round(getattr(total, name), 4) for state, total in totals.items()}
            yield Figure("gauge", name, meaning, values, "pool state")
        yield Figure("gauge", "servers", "Servers that hold a lease", {self._pool: len(self._world.pool[Seat])}, "pool")

    def _clusters(self) -> Iterator[Figure]:
        clusters, waiting = {}, {}
        for name in self._speaks.scheduled():
            scene = Scene(self._world, self._world.root[App][name], (), 0)
            for state in _CLUSTER_STATES:
                clusters[self._pool, name, state] = scene.count(states=[state])
            summary = self._news.own_summaries.get(name)
            # It may have all its heads, and wait for room for a worker.
            waiting[self._pool, name] = max(scene.wanted - summary.new, 1) if summary and summary.waiting else 0
        yield Figure("gauge", "clusters", "Clusters, of any version", clusters, "pool app state")
        yield Figure(
            "gauge", "clusters_waiting", "Clusters that are wanted, and cannot be placed yet", waiting, "pool app"
        )

    def _apps(self) -> Iterator[Figure]:
        shown, slots = {}, {}
        for app in self._speaks.stewarded():
            version = self._world.version(app.name, app.version)
            shown[app.name] = status.app_status(app, version, self._news.pools(app), self._news.demand(app.name))
            slots[app.name] = shown[app.name].ready * version.manifest.slots if version else 0
        states = {(name, state): it.state == state for name, it in shown.items() for state in _APP_STATES}
        yield Figure("gauge", "app_state", "1 for the state that `astraray status` shows", states, "app state")
        yield Figure("gauge", "app_slots", "Requests that its serving clusters can run at once", slots, "app")
        for name, field, meaning in (
            ("app_demand", "demand", "Requests that run, are queued, or wait in a router"),
            ("app_clusters_wanted", "wanted", "Clusters that it should have, in all pools"),
            ("app_clusters_serving", "ready", "Clusters that are ready, and whose heads are not silent"),
            ("app_version", "version", "The version that it aims at"),
            ("app_failed_version", "failed_version", "The version whose deploy failed last; 0 after the next deploy"),
        ):
            yield Figure("gauge", name, meaning, {app: getattr(it, field) for app, it in shown.items()}, "app")
