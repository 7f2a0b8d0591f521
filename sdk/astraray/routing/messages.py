"""What a router and a head's agent say to each other, as frames of `astraray.links`.

After `Open`, the agent sends a `Status` at least twice a second, which is also how the router knows that it lives.
Each `Call` gets one `Answer`, `Failed` or `Refused`, unless it is cancelled first.
"""

from typing import Any, Literal

import msgspec

from astraray.links import Message


class Open(Message, frozen=True):
    cluster: str
    ticket: str


class Call(Message, frozen=True):
    """The body is the packed request. Times are durations, because clocks differ."""

    call: int
    request_id: str
    attempt: int
    remaining: float
    age: float = 0
    wait: bool = False
    """Queue it if no slot is free, instead of answering "busy"."""
    batch: bool = False
    """It yields to live calls."""
    alone: bool = False
    """It may be what crashed a host, so nothing else may run beside it."""
    unbatched: bool = False
    """It may be what made a batch time out, so it gets a batch of its own."""
    traceparent: str = ""
    tracestate: str = ""


class Cancel(Message, frozen=True):
    call: int


class Withdraw(Message, frozen=True):
    """Refuse this call if it is still queued: another cluster has a free slot."""

    call: int


class Status(Message, frozen=True):
    state: Literal["serving", "impaired", "closed"] = "closed"
    """An impaired cluster has lost touch with a member. It gets requests only if no other cluster can."""
    slots: int = 1
    load: int = 0
    """Running and queued requests, of all routers."""
    service: float = 0
    """Seconds for one request. Zero until measured."""
    capacity: float = 0
    """The weight before `factor`. Zero until measured."""
    factor: float = 1
    failing: bool = False
    live: int | None = None
    """During a backfill, how many of its requests are live."""
    waiting: tuple[int, ...] = ()
    """The first of this link's calls that are queued."""


class Answer(Message, frozen=True):
    """The body is the packed reply."""

    call: int
    content_type: str = ""
    running: float = 0
    """Seconds."""


class Failed(Message, frozen=True):
    call: int
    error: dict[str, Any]
    shared: bool = False
    """The cause may be another item of its batch."""
    running: float = 0


class Refused(Message, frozen=True):
    """The work has not begun."""

    call: int
    reason: Literal["busy", "full", "closed", "withdrawn"]
    load: int = 0


class Doubt(Message, frozen=True):
    """A member of the cluster went silent under this call. It goes on, but should be sent elsewhere as well."""

    call: int


FromRouter = Call | Cancel | Withdraw
FromAgent = Status | Answer | Failed | Refused | Doubt
FROM_AGENT: "msgspec.msgpack.Decoder[FromAgent]" = msgspec.msgpack.Decoder(FromAgent)
