"""Which store holds what."""

import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from astraray.manifest import Manifest
from astraray_control.indexes.listings import Listings
from astraray_control.indexes.rosters import Rosters
from astraray_control.indexes.vacancies import Vacancies
from astraray_control.model.apps import App, Version, version_id
from astraray_control.model.clusters import Claim, Cluster, Setback
from astraray_control.model.deposits import Deposit
from astraray_control.model.fleet import DEFAULT_POOL, Member, Origin, Owner, Pool, Revocation, Seat, Server, Token
from astraray_control.model.nodes import Node
from astraray_control.model.secrets import Secret
from astraray_control.model.throttles import Throttle
from astraray_control.store.state import Event, State
from astraray_proto.internal_pb2 import Assignment

ORIGIN = "root"
POOL_ORIGIN = "origin"


def root_state() -> State:
    return State([Origin, Token, Member, Revocation, Server, App, Version, Secret, Throttle, Deposit])


def pool_state(pool: str) -> State:
    return State([Pool, Seat, Node, Cluster, Claim, Setback, Owner], pool)


class Blueprint(NamedTuple):
    """What the clusters of one shape of one version are made from."""

    version: Version
    shape: str
    manifest: Manifest
    assignment: bytes
    """What the assignments of all its claims have in common, serialised."""


class World:
    """All that a decision may read: the root store, one pool's store, and their indexes."""

    def __init__(self, pool: str = DEFAULT_POOL) -> None:
        self.root, self.pool = root_state(), pool_state(pool)
        self.vacancies, self.rosters, self.listings = Vacancies(self.pool[Node]), Rosters(), Listings(pool)
        self._blueprints: dict[tuple[str, int], dict[str, Blueprint]] = {}
        self.root.observe(App, self.rosters.on_app)
        self.root.observe(Version, self._on_version)
        self.pool.observe(Node, self.vacancies.on_node)
        self.pool.observe(Node, self.rosters.on_node)
        self.pool.observe(Cluster, self.rosters.on_cluster)
        self.pool.observe(Cluster, self.listings.on_cluster)
        self.pool.observe(Claim, self.rosters.on_claim)

    @property
    def epoch(self) -> int:
        return self.root[Origin][ORIGIN].epoch

    @property
    def origin(self) -> Pool:
        return self.pool[Pool][POOL_ORIGIN]

    def version(self, app: str, number: int) -> Version | None:
        return self.root[Version].get(version_id(app, number))

    def blueprints(self, app: str, number: int) -> dict[str, Blueprint]:
        """By shape, the most wanted first. Empty while this server has yet to hear of the version."""
        return self._blueprints.get((app, number), {})

    def blueprint(self, cluster: Cluster) -> Blueprint | None:
        return self.blueprints(cluster.app, cluster.version).get(cluster.shape)

    def _on_version(self, old: Version | None, new: Version | None) -> None:
        if old:
            del self._blueprints[old.app, old.number]
        if new:
            self._blueprints[new.app, new.number] = {
                shape: Blueprint(new, shape, manifest, _common_assignment(new, shape, manifest))
                for shape, manifest in new.manifest.variants().items()
            }


def _common_assignment(version: Version, shape: str, manifest: Manifest) -> bytes:
    return Assignment(
        app=version.app,
        version=version.number,
        manifest=msgspec.json.encode(manifest),
        code=version.code,
        runtime=version.runtimes[shape].artifact,
        models={name: model.artifact for name, model in version.models.items()},
    ).SerializeToString()


def _concrete(base: type[Event]) -> Iterator[type[Event]]:
    for event in base.__subclasses__():
        yield from _concrete(event) if event.__subclasses__() else [event]


EVENT_TYPES = tuple(_concrete(Event))
EVENT_DECODER: "msgspec.json.Decoder[Any]" = msgspec.json.Decoder(functools.reduce(operator.or_, EVENT_TYPES))
