"""The ready clusters of every app in every pool, from which routing tables are made."""

from collections.abc import Callable
from typing import NamedTuple

from astraray_control.indexes.bag import Bag
from astraray_control.model.clusters import Cluster
from astraray_control.model.nodes import app_of


class Place(NamedTuple):
    node: str
    address: str
    pool: str


class Listing:
    def __init__(self) -> None:
        self.clusters = Bag()
        self.places: dict[str, Place] = {}
        self.additions = 0


class Listings:
    def __init__(self, pool: str) -> None:
        self._pool = pool
        self.apps: dict[str, Listing] = {}
        self.followers: list[Callable[[str], None]] = []
        """Are told which of this pool's own clusters have come or gone."""

    def on_cluster(self, old: Cluster | None, new: Cluster | None) -> None:
        if new and new.state == "ready":
            self.add(id := new.id, Place(new.node, new.address, self._pool))
        elif old and old.state == "ready":
            self.remove(id := old.id)
        else:
            return
        for follower in self.followers:
            follower(id)

    def place(self, cluster: str) -> Place | None:
        listing = self.apps.get(app_of(cluster))
        return listing.places.get(cluster) if listing else None

    def in_pool(self, pool: str) -> list[str]:
        return [id for listing in self.apps.values() for id, place in listing.places.items() if place.pool == pool]

    def add(self, cluster: str, place: Place) -> None:
        listing = self.apps.get(app_of(cluster)) or self.apps.setdefault(app_of(cluster), Listing())
        listing.additions += cluster not in listing.places
        listing.clusters.add(cluster)
        listing.places[cluster] = place

    def remove(self, cluster: str) -> None:
        if (listing := self.apps.get(app_of(cluster))) and listing.places.pop(cluster, None):
            listing.clusters.discard(cluster)
            if not listing.places:
                del self.apps[app_of(cluster)]
