"""The routing-table builder: which clusters a router should know, sent as changes."""

import hashlib
import heapq
import time
from collections.abc import Callable

from astraray_control.model.apps import App
from astraray_control.model.clusters import Cluster
from astraray_control.model.fleet import Server, Token
from astraray_control.model.stores import World
from astraray_control.scheduling.plan import last_line
from astraray_proto.api_pb2 import AppRoutes, Route, RouteUpdate

MAX_SUBSET = 4096
TICKET_RENEWAL = 3600
CALLER_ROLES = ("admin",)


def route_to(cluster: Cluster) -> Route:
    return Route(cluster=cluster.id, node=cluster.node, address=cluster.address)


def subset(clusters: list[Cluster], size: int, seed: str) -> list[Cluster]:
    """Rendezvous hashing: each router has a random share of its own, which changes as little as the app does."""
    if len(clusters) <= size:
        return clusters
    return heapq.nsmallest(size, clusters, key=lambda cluster: hashlib.blake2b(f"{seed}{cluster.id}".encode()).digest())


class TableBuilder:
    """Remembers what one router has been told."""

    def __init__(self, app: str, size: int, seed: str, ticket_for: Callable[[str], str]) -> None:
        self._app = app
        self._size = min(size or MAX_SUBSET, MAX_SUBSET)
        self._seed = seed
        self._ticket_for = ticket_for
        self._told: dict[str, tuple[tuple[object, ...], set[str]]] = {}
        self._lists: tuple[list[str], list[str]] | None = None

    def update(self, world: World, revision: int) -> RouteUpdate | None:
        apps = world.root[App]
        names = [name for name in ([self._app] if self._app else apps) if name in apps]
        tokens = [] if self._app else world.root[Token].values()
        lists = (
            sorted(token.sha256 for token in tokens if token.role in CALLER_ROLES),
            sorted(server.api for server in world.root[Server].values()),
        )
        update = RouteUpdate(
            epoch=world.epoch,
            revision=revision,
            whole=self._lists is None,
            apps=filter(None, (self._changes(world, apps[name]) for name in names)),
            removed_apps=self._told.keys() - set(names),
            callers=lists[0],
            servers=lists[1],
        )
        for name in update.removed_apps:
            del self._told[name]
        changed = update.apps or update.removed_apps or lists != self._lists
        self._lists = lists
        return update if changed else None

    def _changes(self, world: World, app: App) -> AppRoutes | None:
        ready = [cluster for cluster in world.pool.of(Cluster, app.name).values() if cluster.state == "ready"]
        clusters = {cluster.id: cluster for cluster in subset(ready, self._size, self._seed)}
        routes = AppRoutes(app=app.name, closed=_closed(app))
        if version := world.version(app.name, app.history[-1] if app.history else app.version):
            manifest = version.manifest
            routes.deadline, routes.retries, routes.tries = manifest.deadline, manifest.retries, manifest.routing.tries
        terms = routes.closed, routes.deadline, routes.retries, routes.tries, time.time() // TICKET_RENEWAL
        old_terms, known = self._told.get(app.name, ((), set()))
        if terms == old_terms and known == clusters.keys():
            return None
        self._told[app.name] = terms, set(clusters)
        routes.ticket = self._ticket_for(app.name)
        routes.added.extend(route_to(cluster) for id, cluster in clusters.items() if id not in known)
        routes.removed.extend(known - clusters.keys())
        return routes


def _closed(app: App) -> str:
    if app.deleting:
        return f"{app.name} is being deleted"
    if not app.version:
        return f"{app.name} has no working version: {last_line(app.failure)}"
    if app.sizing.scale.bounds[1] == 0:
        return f"{app.name} is scaled to 0 clusters; run `astraray scale {app.name} --clusters 1`"
    return ""
