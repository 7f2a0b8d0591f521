"""What a server counts as time passes: evictions, recoveries, and the cores that apps have held."""

import asyncio
import time
from collections.abc import Iterator

from astraray.figures import Figure, Histogram
from astraray_control.metrics.holdings import TIERS, Holdings
from astraray_control.metrics.recoveries import CAUSES, Eviction, Recoveries, cause_of_going
from astraray_control.metrics.spokesman import Spokesman
from astraray_control.model.apps import App
from astraray_control.model.nodes import Node
from astraray_control.model.stores import World
from astraray_control.news import Newsroom
from astraray_control.scheduling.scene import Scene

_BOUNDS = (1, 2.5, 5, 10, 15, 20, 30, 60, 120, 300, 900, 3600)


class Accounts:
    """Every server follows everything, so that any can take over, but counts only what it speaks for at the time."""

    def __init__(self, world: World, news: Newsroom, spokesman: Spokesman) -> None:
        self._world, self._news, self._speaks = world, news, spokesman
        self._holdings = {"core": Holdings("cpus"), "gpu": Holdings("gpus")}
        self._recoveries = Recoveries(world.pool, self._recovered)
        self._evictions = dict.fromkeys(CAUSES, 0)
        self._took: dict[tuple[str, str], Histogram] = {}
        self._silent_since: dict[str, float] = {}
        for holdings in self._holdings.values():
            world.pool.observe(Node, holdings.on_node)
            for node in world.pool[Node].values():
                holdings.on_node(None, node)
        world.pool.observe(Node, self._on_node)
        world.root.observe(App, self._on_app)

    async def run(self) -> None:
        before = time.monotonic()
        while True:
            await asyncio.sleep(1)
            now, apps = time.monotonic(), self._speaks.scheduled()
            for holdings in self._holdings.values():
                # Others have spoken for the apps of a server that was paused.
                holdings.charge(apps, min(now - before, 5))
            self._silent_since = {node: self._silent_since.get(node, now) for node in self._news.silent()}
            self._write_off()
            before = now

    def _write_off(self) -> None:
        for name in self._recoveries.apps:
            lacking = 0
            if app := self._world.root[App].get(name):
                scene = Scene(self._world, app, self._silent_since, 0)
                # Until its scheduler has looked, an evicted cluster is still called ready.
                lacking = scene.wanted - scene.count(states=["ready"]) + len(scene.roster.due)
            self._recoveries.write_off(name, lacking)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if old and (cause := cause_of_going(old, new)):
            when = time.monotonic()
            if cause == "lost" and old.name in self._silent_since:  # it had missed two heartbeats by then
                when = self._silent_since[old.name] - 2 * self._world.origin.heartbeat
            self._recoveries.evict(old, (when, cause))
            self._evictions[cause] += self._speaks.for_pool

    def _recovered(self, app: str, eviction: Eviction) -> None:
        when, cause = eviction
        if self._speaks.schedules(app):
            self._histogram(app, cause).add(time.monotonic() - when)

    def _histogram(self, app: str, cause: str) -> Histogram:
        return self._took.get((app, cause)) or self._took.setdefault((app, cause), Histogram(_BOUNDS))

    def _on_app(self, old: App | None, new: App | None) -> None:
        if old and not new:
            for holdings in self._holdings.values():
                holdings.forget(old.name)
            for cause in CAUSES:
                self._took.pop((old.name, cause), None)

    def figures(self) -> Iterator[Figure]:
        pool, apps = self._world.pool.pool, self._speaks.scheduled()
        for app in apps:  # Prometheus sees no increase in a series that is born with it
            for cause in CAUSES:
                self._histogram(app, cause)
        evictions = {(pool, cause): count for cause, count in self._evictions.items()}
        yield Figure("counter", "evictions", "Nodes that have gone", evictions, "pool cause")
        took = {(pool, *key): histogram for key, histogram in self._took.items()}
        meaning = "From a node's going until a head's or a worker's replacement is ready"
        yield Figure("histogram", "recovery_seconds", meaning, took, "pool app cause")
        for unit, holdings in self._holdings.items():
            held = {(pool, app, tier): holdings.held((app, tier)) for app in apps for tier in TIERS}
            yield Figure("gauge", f"app_{unit}s", "What an app has claimed", held, "pool app tier")
            seconds = {(pool, *key): total for key, total in holdings.seconds.items()}
            yield Figure(
                "counter", f"app_{unit}_seconds", "What an app has claimed, times how long", seconds, "pool app tier"
            )
