"""The routing-table builder: which clusters a router should know, sent as changes."""

import time
from collections.abc import Callable, Collection, Mapping
from random import Random

from astraray_control.access import CALLERS
from astraray_control.indexes.listings import Listing
from astraray_control.model.apps import App
from astraray_control.model.fleet import Server, Token
from astraray_control.model.stores import World
from astraray_control.scheduling.tending import last_line
from astraray_proto.api_pb2 import AppRoutes, RouterReport, RouteUpdate

MAX_SUBSET = 4096
TICKET_RENEWAL = 3600
Position = tuple[int, int]
"""A store's epoch and revision."""


def subset(listing: Listing, known: Collection[str], additions: int, size: int, rng: Random) -> set[str]:
    """Keep a router's share of an app a uniform random one, at a cost that follows the share's size.

    `additions` clusters have come since it was `known`. As in reservoir sampling, they push out their part of it.
    """
    clusters = listing.clusters.items
    if len(clusters) <= size:
        return set(clusters)
    kept = sorted(cluster for cluster in known if cluster in listing.clusters)
    recent = min(additions, len(clusters))
    newcomers = min(int(size * recent / len(clusters) + rng.random()), recent, size)
    chosen = {clusters[-1 - at] for at in rng.sample(range(recent), newcomers)}
    chosen.update(rng.sample(kept, min(len(kept), size - len(chosen))))
    while len(chosen) < size:
        chosen.add(rng.choice(clusters))
    return chosen


class TableBuilder:
    """Remembers what one router has been told."""

    def __init__(self, hello: RouterReport, ticket_for: Callable[[str], str], *, member: bool = False) -> None:
        """A `member` came with a certificate, to the port for those."""
        self._member = member
        self._app = hello.app
        self._size = min(hello.subset or MAX_SUBSET, MAX_SUBSET)
        self._rng = Random(hello.seed)
        self._known = {pool: (position.epoch, position.revision) for pool, position in hello.pools.items()}
        self._ticket_for = ticket_for
        self._told: dict[str, tuple[tuple[object, ...], set[str], int]] = {}
        self._lists: tuple[list[Token], list[str]] | None = None
        self._pools: set[str] = set()

    def update(self, world: World, revision: int, positions: Mapping[str, Position]) -> RouteUpdate | None:
        """`positions` says how far our knowledge of each pool goes. Where the router knows more, it keeps its own."""
        pools = {pool for pool, position in positions.items() if position >= self._known.get(pool, (0, 0))}
        if pools != self._pools:
            self._pools, self._told, self._lists = pools, {}, None
        apps = world.root[App]
        names = [name for name in ([self._app] if self._app else apps) if name in apps]
        tokens = [] if self._app else world.root[Token].values()
        lists = (
            [token for token in tokens if token.role in CALLERS],
            sorted(server.nodes if self._member else server.api for server in world.root[Server].values()),
        )
        update = RouteUpdate(
            epoch=world.epoch,
            revision=revision,
            whole=self._lists is None,
            apps=filter(None, (self._changes(world, apps[name]) for name in names)),
            removed_apps=self._told.keys() - set(names),
            servers=lists[1],
        )
        if not self._app and (self._lists is None or self._lists[0] != lists[0]):
            update.callers.SetInParent()
            for token in lists[0]:
                terms = update.callers.tokens[token.sha256]
                terms.apps[:], terms.expires = token.apps, token.expires
        for pool in pools:
            update.pools[pool].epoch, update.pools[pool].revision = positions[pool]
        for name in update.removed_apps:
            del self._told[name]
        changed = update.apps or update.removed_apps or lists != self._lists
        self._lists = lists
        return update if changed else None

    def _changes(self, world: World, app: App) -> AppRoutes | None:
        listing = world.listings.apps.get(app.name) or Listing()
        old_terms, known, additions = self._told.get(app.name, ((), set(), 0))
        chosen = subset(listing, known, max(listing.additions - additions, 0), self._size, self._rng)
        chosen = {cluster for cluster in chosen if listing.places[cluster].pool in self._pools}
        routes = AppRoutes(app=app.name, closed=_closed(app))
        if version := world.version(app.name, app.history[-1] if app.history else app.version):
            manifest = version.manifest
            routes.deadline, routes.retries, routes.tries = manifest.deadline, manifest.retries, manifest.routing.tries
        terms = routes.closed, routes.deadline, routes.retries, routes.tries, time.time() // TICKET_RENEWAL
        self._told[app.name] = terms, chosen, listing.additions
        if terms == old_terms and known == chosen:
            return None
        routes.ticket = self._ticket_for(app.name)
        for cluster in sorted(chosen - known):
            node, address, pool = listing.places[cluster]
            routes.added.add(cluster=cluster, node=node, address=address, pool=pool)
        routes.removed.extend(known - chosen)
        return routes


def _closed(app: App) -> str:
    if app.deleting:
        return f"{app.name} is being deleted"
    if not app.version:
        return f"{app.name} has no working version: {last_line(app.failure)}"
    if app.sizing.scale.bounds[1] == 0:
        return f"{app.name} is scaled to 0 clusters; run `astraray scale {app.name} --clusters 1`"
    return ""
