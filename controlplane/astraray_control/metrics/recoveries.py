"""How long it takes from a node's going until what ran on it has been replaced. No clock and no I/O.

A replacement does not name what it replaces. So an app's next cluster to be ready answers for its oldest lost head,
and a cluster's next worker to be ready for its oldest lost worker.
"""

from collections import defaultdict, deque
from collections.abc import Callable

from astraray.manifest import HEAD
from astraray_control.model.clusters import Claim, Cluster
from astraray_control.model.nodes import Node
from astraray_control.store.state import State

CAUSES = ("drained", "lost")
Eviction = tuple[float, str]
"""When the node went, and one of the causes."""


def cause_of_going(old: Node | None, new: Node | None) -> str:
    """Empty if it stays, or had gone already. An agent that restarts has lost its claims too."""
    if old is None or old.lost_at or old.draining:
        return ""
    if new is None or new.lost_at or new.machine.boot != old.machine.boot:
        return "lost"
    return "drained" if new.draining else ""


class Recoveries:
    def __init__(self, pool: State, recovered: Callable[[str, Eviction], None]) -> None:
        """`recovered` is given the app."""
        self._pool = pool
        self._recovered = recovered
        self._heads: dict[str, deque[Eviction]] = defaultdict(deque)
        self._workers: dict[str, deque[Eviction]] = defaultdict(deque)
        pool.observe(Cluster, self._on_cluster)
        pool.observe(Claim, self._on_claim)

    @property
    def apps(self) -> list[str]:
        """Those that are owed a cluster."""
        return list(self._heads)

    def evict(self, node: Node, eviction: Eviction) -> None:
        for claim in filter(None, map(self._pool[Claim].get, node.claimed)):
            cluster = self._pool[Cluster].get(claim.cluster)
            if cluster and cluster.state == "ready" and not claim.stopping:
                (self._heads[claim.app] if claim.role == HEAD else self._workers[cluster.id]).append(eviction)

    def write_off(self, app: str, lacking: int) -> None:
        """What the app no longer wants here is never replaced, and must not be matched with growth a week later."""
        while len(self._heads[app]) > max(lacking, 0):
            self._heads[app].popleft()
        if not self._heads[app]:
            del self._heads[app]

    def _on_cluster(self, old: Cluster | None, new: Cluster | None) -> None:
        if new and new.state == "ready":
            if new.app in self._heads and not (old and old.state == "ready"):
                self._settle(new.app, self._heads, new.app)
        elif old:
            self._workers.pop(old.id, None)

    def _on_claim(self, old: Claim | None, new: Claim | None) -> None:
        if new and new.cluster in self._workers and new.state == "ready" and old and old.state == "starting":
            self._settle(new.app, self._workers, new.cluster)

    def _settle(self, app: str, owed: dict[str, deque[Eviction]], key: str) -> None:
        self._recovered(app, owed[key].popleft())
        if not owed[key]:
            del owed[key]
