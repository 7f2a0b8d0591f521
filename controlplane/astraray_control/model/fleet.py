"""The fleet's identity, its tokens, its members and its live servers."""

from typing import Literal

from msgspec.structs import replace

from astraray_control.store.state import Entity, Event

Role = Literal["admin", "deployer", "caller", "node", "gateway", "relay", "provider"]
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


class StoreRestored(Event, frozen=True):
    entity = Origin

    epoch: int

    def apply(self, origin: Origin) -> Origin:
        return replace(origin, epoch=self.epoch)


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


class PoolRestored(Event, frozen=True):
    entity = Pool

    epoch: int

    def apply(self, pool: Pool) -> Pool:
        return replace(pool, epoch=self.epoch)


class Token(Entity, frozen=True, omit_defaults=True):
    kind, reborn = "tokens", True

    name: str
    role: Role
    sha256: str
    apps: tuple[str, ...] = ()
    """If any, it is good for these only."""
    expires: float = 0
    """Seconds since 1970, or 0 for never."""
    node: str = ""
    """The one node that may join with it, even if the name is taken."""
    provider: str = ""
    """The name of the provider's token that made it."""


class TokenCreated(Event, frozen=True, omit_defaults=True):
    entity, creates = Token, True

    name: str
    role: Role
    sha256: str
    apps: tuple[str, ...] = ()
    expires: float = 0
    node: str = ""
    provider: str = ""

    def apply(self, old: None) -> Token:
        return Token(self.name, self.role, self.sha256, self.apps, self.expires, self.node, self.provider)


class TokenRemoved(Event, frozen=True):
    entity = Token

    def apply(self, token: Token) -> None:
        return None


class Member(Entity, frozen=True, omit_defaults=True):
    """A node, gateway or relay that has joined, and so holds its name. Its id is `NAME.ROLE`."""

    kind, reborn, kept = "members", True, 4

    name: str
    role: str
    grant: int
    """Its certificates carry this number, which is when it joined, in milliseconds since 1970."""
    at: float
    """When this was written."""
    pool: str = ""
    key: str = ""
    """The start of its public key's SHA-256."""
    token: str = ""
    """The name of the token that it joined with, or of the provider that made that."""


class MemberAdmitted(Event, frozen=True, omit_defaults=True):
    entity, creates = Member, True

    name: str
    role: str
    grant: int
    at: float
    pool: str = ""
    key: str = ""
    token: str = ""

    def apply(self, old: Member | None) -> Member:
        return Member(self.name, self.role, self.grant, self.at, self.pool, self.key, self.token)


class MemberRemoved(Event, frozen=True):
    entity = Member

    def apply(self, member: Member) -> None:
        return None


class Revocation(Entity, frozen=True):
    """Voids the certificates and tickets of a member or a token, for as long as any of them could last."""

    kind, reborn, kept = "revocations", True, 4

    subject: str
    grant: int
    """Grants up to this one are void."""
    at: float


class Revoked(Event, frozen=True):
    entity, creates = Revocation, True

    subject: str
    grant: int
    at: float

    def apply(self, old: Revocation | None) -> Revocation:
        return Revocation(self.subject, self.grant, self.at)


class RevocationLapsed(Event, frozen=True):
    entity = Revocation

    def apply(self, revocation: Revocation) -> None:
        return None


class Server(Entity, frozen=True, omit_defaults=True):
    kind, leased = "servers", True

    name: str
    api: str
    nodes: str
    shards: str
    pool: str
    epoch: int
    """Its pool's. Servers that disagree on it were given different etcds."""
    pool_etcd: tuple[str, ...] = ()
    """Where its pool's store is, if not with the root store. Backups find it by this."""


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
