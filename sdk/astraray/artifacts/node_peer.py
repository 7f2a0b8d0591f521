"""A node's peer: it fetches artifacts from whoever the tracker names, and seeds those that it holds."""

import asyncio
import contextlib
import logging
import math
import random
import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self
from weakref import WeakKeyDictionary

from astraray import tls
from astraray.artifacts import crossing
from astraray.artifacts import messages as m
from astraray.artifacts.pacing import Pace
from astraray.artifacts.peer import GIVE_UP_TICKS, Peer
from astraray.artifacts.shards import ShardStore
from astraray.artifacts.swarm import Swarm
from astraray.artifacts.tracking import Tracking
from astraray.artifacts.trading import MOST_NEIGHBOURS, NEIGHBOURS, TICK
from astraray.errors import Unavailable
from astraray.links import Link, dial

log = logging.getLogger(__name__)
_SEEK_EVERY = 2
_STARVING_TICKS = 6
_DIAL_SECONDS = 3
_DIAL_GAP = 0.1
"""Handshakes are dear. Spread out, they don't hold up the first shard, and a small artifact needs few of them."""
_FEW = 2
"""A peer that starves among many neighbours tries this many more at a time."""
_REMEMBERED = 32
_SEEDED = m.MOST_ARTIFACTS // 2


@dataclass(frozen=True)
class Tally:
    """How a fetch stands."""

    done: int
    total: int
    """Shards. None are counted until the index has arrived."""
    rate: float
    peers: int
    throttled: bool


@dataclass
class _Search:
    at: float = -math.inf
    contacts: dict[str, m.Contact] = field(default_factory=dict)
    """The latest that it heard of, to try again while no tracker answers."""
    dialling: set[str] = field(default_factory=set)
    unreachable: set[str] = field(default_factory=set)


class NodePeer(Peer):
    def __init__(self, name: str, store: ShardStore, pace: Pace, contexts: crossing.Contexts) -> None:
        super().__init__(name, store, pace, origin=False)
        self._contexts = contexts
        self._me = m.Contact(name, "")
        self._seeded: dict[str, None] = {}
        self._searches: WeakKeyDictionary[Swarm, _Search] = WeakKeyDictionary()
        self.tracking = Tracking(contexts.client, pace, self._state, self._hear)

    @contextlib.asynccontextmanager
    async def attending(self, attend: m.Attend) -> AsyncIterator[Self]:
        async with self.running():
            self._start(self.tracking.run(attend))
            yield self

    def seed(self, artifacts: Iterable[str]) -> None:
        """Offer artifacts that are whole on this disk. Of many, the latest are offered."""
        for artifact in artifacts:
            self._seeded.pop(artifact, None)
            self._seeded[artifact] = None
        self.forget(list(self._seeded)[:-_SEEDED])

    def forget(self, artifacts: Iterable[str]) -> None:
        for artifact in artifacts:
            self._seeded.pop(artifact, None)
        self.tracking.changed()

    def offers(self, artifact: str) -> bool:
        return artifact in self._waiters or (artifact in self._seeded and super().offers(artifact))

    async def fetch(self, artifact: str, tell: Callable[[Tally], None] = lambda tally: None) -> None:
        """Return when every shard is on the disk. Raises `Unavailable` if none comes, and the disk's own errors."""
        if not await asyncio.to_thread(self.store.holds, artifact):
            self._waiters[artifact] += 1
            try:
                self.tracking.changed()
                await self._follow(self._swarm(artifact), tell)
            finally:
                self._waiters[artifact] -= 1
                self._waiters = +self._waiters
        self.seed([artifact])

    async def _follow(self, swarm: Swarm, tell: Callable[[Tally], None]) -> None:
        await swarm.load()
        swarm.hungry_ticks = 0
        samples = [(time.monotonic(), swarm.received)]
        while not swarm.settled.is_set():
            if swarm.hungry_ticks >= GIVE_UP_TICKS * (10 if swarm.lines and self.pace.throttled else 1):
                cause = self.tracking.problem or "no server or node that answers has the rest of it"
                raise Unavailable(f"cannot fetch artifact {swarm.artifact[:12]}: {cause}")
            samples = [*samples[-5:], (time.monotonic(), swarm.received)]
            rate = (swarm.received - samples[0][1]) / max(samples[-1][0] - samples[0][0], TICK)
            tell(Tally(*swarm.shards, rate, len(swarm.lines), self.pace.throttled))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(TICK):
                    await swarm.settled.wait()
        if swarm.failure:
            raise swarm.failure

    def _state(self) -> tuple[bool, list[str]]:
        return bool(self.swarms), sorted([*(self.swarms | self._seeded)][: m.MOST_ARTIFACTS])

    def _lingers(self, swarm: Swarm, alone: int) -> bool:
        return (swarm.complete or swarm.artifact in self._seeded) and super()._lingers(swarm, alone)

    def _ended(self, swarm: Swarm) -> None:
        super()._ended(swarm)
        self.forget([] if swarm.complete else [swarm.artifact])

    def _tend(self, swarm: Swarm) -> None:
        if swarm not in self._searches:
            self.tracking.changed()
        search, now = self._searches.setdefault(swarm, _Search()), time.monotonic()
        starving = swarm.hungry_ticks >= _STARVING_TICKS
        if swarm.complete or now < search.at + _SEEK_EVERY or not (starving or len(swarm.lines) < NEIGHBOURS // 2):
            return
        search.at = now
        if starving and len(swarm.lines) >= MOST_NEIGHBOURS:
            swarm.drop(random.choice(list(swarm.lines.values())))
        known = [*swarm.lines, *search.dialling, *swarm.shunned]
        if self.tracking.seek(m.Seek(swarm.artifact, known, list(search.unreachable), starving)):
            search.unreachable.clear()
        else:
            self._dial_all(swarm, random.sample(list(search.contacts.values()), min(len(search.contacts), NEIGHBOURS)))
        if starving and not swarm.lines:  # one bad shard must not cost us the only source for good
            swarm.shunned.clear()

    def _hear(self, message: m.Seen | m.Contacts | m.Summons) -> None:
        match message:
            case m.Seen(me):
                self._me = me
                for swarm, search in list(self._searches.items()):
                    if not swarm.failure:
                        search.at = -math.inf
                        self._tend(swarm)
            case m.Contacts(artifact, contacts) if artifact in self.swarms:
                self._dial_all(self.swarms[artifact], contacts)
            case m.Summons(_, artifact) if self.offers(artifact) and self.has_room(artifact, starving=True):
                self._start(self._answer(message))

    def _dial_all(self, swarm: Swarm, contacts: Iterable[m.Contact]) -> None:
        search = self._searches.setdefault(swarm, _Search())
        most = min(max(len(swarm.lines) + _FEW, NEIGHBOURS + 1), MOST_NEIGHBOURS)
        delay = 0.0
        for contact in contacts:
            search.contacts = dict([*search.contacts.items(), (contact.name, contact)][-_REMEMBERED:])
            room = contact.is_server or len(swarm.lines) + len(search.dialling) < most
            if room and contact.name not in {*swarm.lines, *search.dialling, *swarm.shunned}:
                search.dialling.add(contact.name)
                self._start(self._visit(swarm, search, contact, delay))
                delay += _DIAL_GAP

    async def _visit(self, swarm: Swarm, search: _Search, contact: m.Contact, delay: float) -> None:
        link: Link[Any] | None = None
        try:
            await asyncio.sleep(delay)
            if swarm.settled.is_set() or contact.name in swarm.lines:
                return
            link = await self._reach(contact, m.Meet(swarm.artifact, swarm.hungry_ticks >= _STARVING_TICKS))
        except OSError as error:
            log.debug("cannot reach %s: %s", contact.name, error)
        finally:
            search.dialling.discard(contact.name)
        traded = link and await swarm.trade(link, contact.name, dialled=True)
        if not traded and len(search.unreachable) < _REMEMBERED:
            search.unreachable.add(contact.name)

    async def _reach(self, contact: m.Contact, meet: m.Meet) -> Link[Any]:
        try:
            return await self._dial(contact, meet)
        except ConnectionError:  # a firewall stands in the way just as a NAT does
            if contact.is_server or self.tracking.problem:
                raise
        link, way = await crossing.call(self.tracking.address, contact.name, meet, self._contexts)
        log.info("reached %s through %s", contact.name, way)
        return link

    async def _dial(self, contact: m.Contact, meet: m.Meet) -> Link[Any]:
        if not self._me.reaches(contact):
            raise ConnectionError(f"{contact.name} is behind NAT")
        identity = tls.SERVER if contact.is_server else tls.node_identity(contact.name)
        link = await dial(contact.address, self._contexts.client, identity, m.WORDS, _DIAL_SECONDS)
        link.send(meet)
        return link

    async def _answer(self, summons: m.Summons) -> None:
        """Another node can't dial us. Dial it if we can, or else meet it at the tracker."""
        caller, meet, dialled = summons.caller, m.Meet(summons.artifact), True
        try:
            try:
                link = await self._dial(caller, meet)
            except ConnectionError:
                link, meet = await crossing.answer(self.tracking.address, summons.call, caller.name, self._contexts)
                dialled = False
        except OSError as error:
            log.debug("cannot answer %s: %s", caller.name, error)
            return
        try:
            await self._admit(link, caller.name, meet, dialled=dialled)
        finally:
            link.abort()
