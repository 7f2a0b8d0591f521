"""A head's agent and its workers' agents keep in touch, because Ray takes 13 s to notice a silent worker."""

import asyncio
import contextlib
import hmac
import ssl
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from astraray import tls
from astraray.links import SILENT_TICKS, TICK, Link, Message, dial
from astraray_agent.serving.admission import Health
from astraray_proto.internal_pb2 import Assignment

_REDIAL_TICKS = 12


class Enlist(Message, frozen=True):
    """A worker's first frame."""

    cluster: str
    claim: str
    proof: bytes


class Pulse(Message, frozen=True):
    """From a worker, each tick."""

    joined: str = ""
    """Its Ray node's id, once it has one."""
    leaving: bool = False
    busy: float = 0
    """Cores."""


class Orders(Message, frozen=True):
    """From the head, each tick."""

    ray: str = ""
    """The cluster's Ray address, once it has one."""
    grace: float | None = None
    """A leaving worker may go now, and should give its tasks this many seconds."""


def proof(secret: bytes, claim: str) -> bytes:
    return hmac.digest(secret, b"enlist " + claim.encode(), "sha256")


@dataclass
class Member:
    """A worker, as its head sees it."""

    link: Link[Any] | None = None
    pulse: Pulse = field(default_factory=Pulse)
    silent: bool = False
    awaited: set[int] | None = None
    """The runs that had begun when it said that it is leaving."""
    dismissed: bool = False
    expelled: bool = False


def health(
    members: Mapping[str, Member], in_ray: Collection[str], groups: Mapping[str, str], counts: Mapping[str, int]
) -> Health:
    """`in_ray` are the workers that Ray takes to be alive, and so may give tasks to."""
    present = {claim: members.get(claim) or Member(silent=True) for claim in in_ray}
    if any(member.silent and not member.dismissed for member in present.values()):
        return "doubtful"
    staffed = {groups.get(claim) for claim in present}
    unstaffed = any(count and group not in staffed for group, count in counts.items())
    return "short" if unstaffed or any(member.pulse.leaving for member in present.values()) else "well"


class Enlistment:
    """A worker's end of the link."""

    def __init__(self, assignment: Assignment, context: ssl.SSLContext) -> None:
        self._assignment = assignment
        self._context = context
        self._link: Link[Orders] | None = None
        self._pulse = Pulse()
        self.orders = Orders()

    @property
    def in_touch(self) -> bool:
        return self._link is not None

    def tell(self, **news: Any) -> None:
        self._pulse = msgspec.structs.replace(self._pulse, **news)
        if self._link:
            self._link.send(self._pulse)

    async def run(self) -> None:
        told = self._assignment
        decoder = msgspec.msgpack.Decoder(Orders)
        while True:
            with contextlib.suppress(ConnectionError):
                link = await dial(told.head.address, self._context, tls.node_identity(told.head.node), decoder)
                link.send(Enlist(told.cluster, told.claim, proof(told.secret, told.claim)))
                self._link, beating = link, asyncio.create_task(self._beat(link))
                try:
                    while True:
                        self.orders, _ = await link.receive()
                finally:
                    self._link = None
                    beating.cancel()
                    link.close()
            await asyncio.sleep(TICK)

    async def _beat(self, link: Link[Orders]) -> None:
        while link.tick() < _REDIAL_TICKS:
            link.send(self._pulse)
            await asyncio.sleep(TICK)
        link.abort()


class Crew:
    """A head's end of its workers' links."""

    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self.ray = ""

    def tick(self) -> None:
        for member in self.members.values():
            member.silent = member.link is None or member.link.tick() >= SILENT_TICKS

    def command(self, runs: Collection[int], grace: float) -> None:
        """A leaving worker stays for the requests that may count on it."""
        for member in self.members.values():
            if member.pulse.leaving:
                member.awaited = set(runs) if member.awaited is None else member.awaited.intersection(runs)
                member.dismissed = not member.awaited
            if member.link and not member.link.congested:
                member.link.send(Orders(self.ray, (grace if runs else 0) if member.dismissed else None))

    def has_vanished(self, claim: str) -> bool:
        """Whether a worker is frozen or cut off. One that was killed has closed its connections."""
        member = self.members.get(claim)
        return bool(member and member.link and member.silent)

    def forget_all_but(self, claims: Collection[str]) -> None:
        for claim in self.members.keys() - set(claims):
            member = self.members[claim]
            if member.link is None:
                del self.members[claim]
            elif member.silent:
                member.link.abort()
