"""Each app's clusters and claims in one pool: counted, grouped, and marked when they need a look."""

from collections import defaultdict
from collections.abc import Hashable
from typing import TypeVar

from astraray.manifest import HEAD
from astraray_control.model.apps import App
from astraray_control.model.clusters import Claim, Cluster
from astraray_control.model.nodes import Node, app_of

K = TypeVar("K", bound=Hashable)
Ids = dict[str, None]
"""A set that keeps its order, so that a seeded run repeats."""


class Roster:
    def __init__(self) -> None:
        self.members: dict[str, Ids] = {}
        """Each cluster's claims."""
        self.groups: dict[tuple[int, str, str], Ids] = {}
        """The clusters, by version, state and tier."""
        self.moves: dict[str, str] = {}
        """The clusters that are to replace others."""
        self.domains: dict[tuple[int, str, str | None], int] = {}
        """How many live clusters a version has in a zone's rack, or with None in the whole zone."""
        self.on_node: dict[int, dict[str, int]] = {}
        """How many claims a version has on each node."""
        self.starting = 0
        """Claims."""
        self.restarted: Ids = {}
        """The claims whose hosts have been restarted, the latest last."""
        self.due: Ids = {}
        """Clusters that have changed since the scheduler last found them in order."""
        self.leaving: Ids = {}
        """Draining clusters that are due. They can wait."""
        self.short: Ids = {}
        """Clusters that lack only workers."""


def _count(counts: dict[K, int], key: K, more: int) -> None:
    if total := counts.get(key, 0) + more:
        counts[key] = total
    else:
        del counts[key]


def _leave(sets: dict[K, Ids], key: K, id: str) -> None:
    del sets[key][id]
    if not sets[key]:
        del sets[key]


class Rosters:
    def __init__(self) -> None:
        self._rosters: dict[str, Roster] = defaultdict(Roster)

    def __getitem__(self, app: str) -> Roster:
        return self._rosters[app]

    def on_app(self, old: App | None, new: App | None) -> None:
        if old and new and old.sizing.workers != new.sizing.workers:
            self[new.name].due |= dict.fromkeys(self[new.name].members)
        elif old and not new and not (self[old.name].groups or self[old.name].members):
            del self._rosters[old.name]

    def on_node(self, old: Node | None, new: Node | None) -> None:
        if old and (new is None or new.lost_at or new.draining or new.machine.boot != old.machine.boot):
            for claim in old.claimed:
                self[app_of(claim)].due[".".join(claim.split(".")[:2])] = None

    def on_cluster(self, old: Cluster | None, new: Cluster | None) -> None:
        if old:
            roster = self[old.app]
            _leave(roster.groups, (old.version, old.state, old.tier), old.id)
            for marks in (roster.moves, roster.due, roster.leaving, roster.short):
                marks.pop(old.id, None)
            self._count_domains(old, -1)
        if new:
            roster = self[new.app]
            roster.groups.setdefault((new.version, new.state, new.tier), {})[new.id] = None
            roster.due[new.id] = None
            if new.replaces and new.state != "draining":
                roster.moves[new.id] = new.replaces
            self._count_domains(new, 1)

    def _count_domains(self, cluster: Cluster, more: int) -> None:
        if cluster.state != "draining" and (cluster.zone or cluster.rack):
            for rack in (None, cluster.rack):
                _count(self[cluster.app].domains, (cluster.version, cluster.zone, rack), more)

    def on_claim(self, old: Claim | None, new: Claim | None) -> None:
        claim = new or old
        assert claim
        roster = self._rosters[claim.app]
        if old is None:
            roster.members.setdefault(claim.cluster, {})[claim.id] = None
        elif new is None:
            _leave(roster.members, claim.cluster, claim.id)
            roster.restarted.pop(claim.id, None)
        if new and new.restarts > (old.restarts if old else 0):
            roster.restarted.pop(claim.id, None)
            roster.restarted[claim.id] = None
        stayed, stays = old is not None and not old.stopping, new is not None and not new.stopping
        roster.starting += (stays and claim.state == "starting") - (
            old is not None and stayed and old.state == "starting"
        )
        if stays != stayed:
            _count(roster.on_node.setdefault(claim.version, {}), claim.node, stays - stayed)
            if not roster.on_node[claim.version]:
                del roster.on_node[claim.version]
        if not (old and stays and claim.state == "ready" and claim.role != HEAD):
            roster.due[claim.cluster] = None
