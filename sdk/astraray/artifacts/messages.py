"""What peers say to each other, and to the tracker. A link's first message says what the link is for."""

import math
from typing import Annotated

import msgspec

from astraray.artifacts.shards import MAX_SHARDS
from astraray.links import Message

MOST_ARTIFACTS = 64
Id = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$", max_length=64)]
Position = Annotated[int, msgspec.Meta(ge=0, lt=MAX_SHARDS)]
Ids = Annotated[list[Id], msgspec.Meta(max_length=MOST_ARTIFACTS)]
Rate = Annotated[float, msgspec.Meta(ge=0)]


class Rates(msgspec.Struct, frozen=True):
    """In bytes a second."""

    up: Rate = math.inf
    down: Rate = math.inf


class Contact(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    """A node's name. A server has `@` and its address."""
    address: str
    zone: str = ""
    rack: str = ""
    network: str = ""
    nat: str = ""
    """The IP address that the tracker sees, if that is not the node's own."""

    @property
    def is_server(self) -> bool:
        return self.name.startswith("@")

    @classmethod
    def of_server(cls, address: str) -> "Contact":
        return cls(f"@{address}", address)

    def reaches(self, other: "Contact") -> bool:
        """Whether the other's address means anything here."""
        return not other.nat or other.nat == self.nat or (bool(self.network) and self.network == other.network)


class Word(Message, frozen=True, tag=lambda name: f"p2p.{name}"):
    """The prefix keeps these apart from the other messages on the same ports."""


# Between two peers, about one artifact.


class Meet(Word, frozen=True):
    artifact: Id
    starving: bool = False
    """It is getting nothing elsewhere, so a peer that has enough neighbours should still take it."""


class Holding(Word, frozen=True):
    """Sent once the sender has the index."""

    shards: Annotated[bytes, msgspec.Meta(max_length=MAX_SHARDS // 8)]


class WantIndex(Word, frozen=True):
    pass


class Index(Word, frozen=True):
    pass


class Gained(Word, frozen=True):
    """It also ends, or calls off, the sending of that shard."""

    shard: Position


class Lost(Word, frozen=True):
    shard: Position


class Turn(Word, frozen=True):
    """Answered by `Take` or `Decline`."""

    hint: Position | None = None


class Take(Word, frozen=True):
    shard: Position


class Decline(Word, frozen=True):
    resting: bool = False
    """A throttle is the reason. `Rested` will follow."""


class Rested(Word, frozen=True):
    pass


class Piece(Word, frozen=True):
    """A link carries one shard at a time, in pieces, so that other messages need not wait for it."""

    shard: Position
    offset: int
    last: bool


class Alive(Word, frozen=True):
    pass


Trade = Meet | Holding | WantIndex | Index | Gained | Lost | Turn | Take | Decline | Rested | Piece | Alive


# Between a node and its tracker.


class Attend(Word, frozen=True):
    address: str
    pool: str
    labels: dict[str, str]


class Heartbeat(Word, frozen=True):
    every: Annotated[float, msgspec.Meta(gt=0, le=60)]
    """When the next one is due."""
    artifacts: Ids | None = None
    """All that it seeds or fetches, if that has changed."""
    demand: Rates | None = None
    """What it could use. Nothing while it runs no transfer."""


class Leave(Word, frozen=True):
    """It runs no transfer, but goes on seeding for whoever dials it."""


class Seek(Word, frozen=True):
    artifact: Id
    known: list[str]
    unreachable: list[str]
    starving: bool


class Seen(Word, frozen=True):
    you: Contact


class Contacts(Word, frozen=True):
    artifact: Id
    contacts: list[Contact]


class Allowance(Word, frozen=True):
    rates: Rates = Rates()
    fallback: Rates = Rates()
    """An even share, which holds while no tracker answers."""


class Summons(Word, frozen=True):
    call: str
    artifact: Id
    caller: Contact


# To cross NAT, each end opens a link of its own to the tracker.


class Call(Word, frozen=True):
    node: str
    artifact: Id


class Answer(Word, frozen=True):
    call: str


class Punch(Word, frozen=True):
    address: str
    """Where the other end's link came from. From now on, the tracker relays between the two links."""


# Measuring a node's bandwidth, against a server.


class Gauge(Word, frozen=True):
    up: bool


class Filler(Word, frozen=True):
    disturbed: bool = False
    """The server is sending shards too, so the figure may be too low."""


class Gauged(Word, frozen=True):
    rate: float
    disturbed: bool


ToTracker = Attend | Heartbeat | Leave | Seek | Call | Answer | Gauge | Filler
FromTracker = Seen | Contacts | Allowance | Summons | Punch | Filler | Gauged
WORDS: "msgspec.msgpack.Decoder[Trade | FromTracker]" = msgspec.msgpack.Decoder(Trade | FromTracker)
