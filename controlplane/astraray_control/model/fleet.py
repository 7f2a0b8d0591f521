"""The fleet's identity, its tokens and its live servers."""

from typing import Literal

from astraray_control.store.state import Entity, Event

Role = Literal["admin", "node", "gateway", "relay"]
DEFAULT_POOL = "default"


class Origin(Entity, frozen=True):
    kind = "stores"

    epoch: int
    """Revisions compare only within one epoch."""
    ca: str
    """The SHA-256 of the fleet's CA certificate."""


class StoreCreated(Event, frozen=True):
    entity, creates = Origin, True

    epoch: int
    ca: str

    def apply(self, old: None) -> Origin:
        return Origin(self.epoch, self.ca)


class Pool(Entity, frozen=True):
    """The origin of a pool's store, which may be on an etcd of its own."""

    kind = "pools"

    epoch: int
    ca: str
    heartbeat: float
    """Seconds between a node's heartbeats."""


class PoolCreated(Event, frozen=True):
    entity, creates = Pool, True

    epoch: int
    ca: str
    heartbeat: float

    def apply(self, old: None) -> Pool:
        return Pool(self.epoch, self.ca, self.heartbeat)


class Token(Entity, frozen=True):
    kind, reborn = "tokens", True

    name: str
    role: Role
    sha256: str


class TokenCreated(Event, frozen=True):
    entity, creates = Token, True

    name: str
    role: Role
    sha256: str

    def apply(self, old: None) -> Token:
        return Token(self.name, self.role, self.sha256)


class Server(Entity, frozen=True, omit_defaults=True):
    kind, leased = "servers", True

    name: str
    api: str
    nodes: str
    shards: str
    pool: str
    epoch: int
    """Its pool's. Servers that disagree on it were given different etcds."""


class Seat(Entity, frozen=True, omit_defaults=True):
    """A server in its pool's store. So a pool knows its servers while the root store is away."""

    kind, leased = "seats", True

    api: str
    nodes: str
    shards: str


class Owner(Entity, frozen=True, omit_defaults=True):
    """The server that runs an app's scheduler in a pool. The scheduler's every write compares this key."""

    kind, leased = "owners", True

    server: str
