"""One app in one pool, as its scheduler sees it. Making one costs the same however large the app is."""

from collections.abc import Collection, Iterator
from functools import cached_property

from astraray.manifest import HEAD
from astraray_control.model.apps import Allotment, App
from astraray_control.model.clusters import Claim, Cluster, Setback
from astraray_control.model.nodes import Node
from astraray_control.model.stores import World

LIVE = ("starting", "ready")
TIERS = ("mixed", "stable", "cheap")


class Scene:
    def __init__(
        self, world: World, app: App, silent: Collection[str], now: float, turf: tuple[int, int] = (0, 1)
    ) -> None:
        self.world, self.app, self.silent, self.now, self.turf = world, app, silent, now, turf
        self.nodes = world.pool[Node]
        self.version = world.version(app.name, app.version)
        self.allotment = (self.version and app.allotments.get(world.pool.pool)) or Allotment()
        self.wanted = self.allotment.clusters
        self.roster = world.rosters[app.name]
        self.claims = world.pool.of(Claim, app.name)
        self.clusters = world.pool.of(Cluster, app.name)
        setback = world.pool[Setback].get(app.name)
        self.setback = setback if setback and setback.aim == app.aim else None

    def _groups(self, new: bool | None, states: Collection[str], tiers: Collection[str]) -> list[Collection[str]]:
        return [
            ids
            for wanted in tiers
            for (version, state, tier), ids in self.roster.groups.items()
            if tier == wanted and state in states and new in (None, version == self.app.version)
        ]

    def count(self, new: bool | None = None, states: Collection[str] = LIVE, tiers: Collection[str] = TIERS) -> int:
        """`new` chooses the version that the app aims at, or all others."""
        return sum(map(len, self._groups(new, states, tiers)))

    def each(
        self, new: bool | None = None, states: Collection[str] = LIVE, tiers: Collection[str] = TIERS
    ) -> Iterator[Cluster]:
        return (self.clusters[id] for ids in self._groups(new, states, tiers) for id in ids)

    def members(self, cluster: str) -> list[Claim]:
        return [self.claims[id] for id in self.roster.members.get(cluster, ())]

    def counts(self, cluster: Cluster) -> dict[str, int]:
        blueprint = self.world.blueprint(cluster)
        return self.app.counts(blueprint.manifest) if blueprint else {}

    @cached_property
    def unheard(self) -> list[Cluster]:
        """The ready clusters whose heads' nodes are silent."""
        if len(self.clusters) <= len(self.silent):
            return [cluster for cluster in self.each(states=["ready"]) if cluster.node in self.silent]
        heads = (id for name in sorted(self.silent) if name in self.nodes for id in self.nodes[name].claimed)
        found = (self.clusters.get(id.removesuffix(f".{HEAD}")) for id in heads)
        return [cluster for cluster in found if cluster and cluster.state == "ready"]

    @cached_property
    def moves(self) -> list[tuple[Cluster, Cluster]]:
        """Each cluster that is to replace another which is still there, with that other."""
        pairs = []
        for id, replaced in list(self.roster.moves.items()):
            if (other := self.clusters.get(replaced)) is None or other.state == "draining":
                del self.roster.moves[id]
            elif other.version == self.app.version:
                pairs.append((self.clusters[id], other))
        return pairs
