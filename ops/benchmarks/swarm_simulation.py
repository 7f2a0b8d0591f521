"""The real `Tracker` and `Trader` on a simulated network.

Every uplink moves one shard in `SHARD_SECONDS`, shared evenly among what it is sending, and every message takes
`LATENCY`. As in the benchmark of real peers, downlinks are no limit. Disks, CPUs and TCP are not simulated.
"""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Any

from astraray.artifacts.messages import Contact
from astraray.artifacts.trading import MOST_NEIGHBOURS, NEIGHBOURS, TICK, Trader
from astraray_control.depot.tracker import Tracker

SHARD_SECONDS = 0.1
LATENCY = 0.001
_ARRIVALS = 1.0
"""The peers start within this many seconds."""
_RACK, _ZONES = 40, 3
_SEEK_EVERY = 2
_ARTIFACT = "model"


@dataclass(frozen=True)
class Outcome:
    vs_limit: float
    origin_copies: float
    rack_share: float
    """Of all shards, those that never left their rack."""


@dataclass(eq=False)
class _Peer:
    contact: Contact
    trader: Trader
    flows: dict[tuple["_Peer", int], float] = field(default_factory=dict)
    """What is left of each shard that it is sending."""
    updated: float = 0.0
    epoch: int = 0
    sought_at: float = -_SEEK_EVERY
    sent: int = 0


class _Network:
    def __init__(self, shards: int, seed: int) -> None:
        self._rng = Random(seed)
        self._shards = shards
        self._tracker = Tracker(self._rng)
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._peers: dict[str, _Peer] = {}
        self._unfinished = self._in_rack = 0
        self._now = 0.0
        self._origin = self._add(Contact.of_server("origin"), (1 << shards) - 1)

    def run(self, peers: int) -> Outcome:
        self._unfinished = peers
        self._after(0, self._tick, self._origin)
        for number in range(peers):
            rack = number // _RACK
            peer = self._add(Contact(f"node-{number}", "", f"zone-{rack % _ZONES}", f"rack-{rack}"), 0)
            self._after(self._rng.uniform(0, _ARRIVALS), self._tick, peer)
        limit = self._shards * SHARD_SECONDS
        while self._unfinished:
            self._now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
            if self._now > 100 * limit:
                raise RuntimeError(f"{self._unfinished} simulated peers never finished")
        return Outcome(self._now / limit, self._origin.sent / self._shards, self._in_rack / peers / self._shards)

    def _add(self, contact: Contact, holds: int) -> _Peer:
        peer = self._peers[contact.name] = _Peer(contact, Trader(self._rng, origin=contact.is_server))
        peer.trader.begin(self._shards, holds)
        return peer

    def _after(self, seconds: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (self._now + seconds, next(self._order), action, arguments))

    def _tick(self, peer: _Peer) -> None:
        peer.trader.tick()
        lonely = len(peer.trader.neighbours) < NEIGHBOURS // 2
        if lonely and not peer.trader.complete and self._now >= peer.sought_at + _SEEK_EVERY:
            peer.sought_at = self._now
            self._tracker.report(peer.contact, [_ARTIFACT])
            contacts = self._tracker.contacts(peer.contact, _ARTIFACT, peer.trader.neighbours)
            for other in [self._origin, *(self._peers[contact.name] for contact in contacts)]:
                self._after(8 * LATENCY, self._meet, peer, other)
        self._offer(peer)
        self._after(TICK, self._tick, peer)

    def _meet(self, peer: _Peer, other: _Peer) -> None:
        if len(other.trader.neighbours) < MOST_NEIGHBOURS and other.contact.name not in peer.trader.neighbours:
            peer.trader.meet(other.contact.name, other.trader.holds)
            other.trader.meet(peer.contact.name, peer.trader.holds)
            self._offer(peer)
            self._offer(other)

    def _offer(self, giver: _Peer) -> None:
        for name, hint in giver.trader.offers(self._now):
            self._after(LATENCY, self._turn, giver, self._peers[name], hint)

    def _turn(self, giver: _Peer, taker: _Peer, hint: int | None) -> None:
        self._after(LATENCY, self._answer, giver, taker, taker.trader.choose(giver.contact.name, hint, self._now))

    def _answer(self, giver: _Peer, taker: _Peer, shard: int | None) -> None:
        if shard is None:
            giver.trader.declined(taker.contact.name, self._now, resting=False)
            self._offer(giver)
            return
        giver.trader.taken(taker.contact.name, shard, self._now)
        giver.sent += 1
        self._advance(giver)
        giver.flows[taker, shard] = SHARD_SECONDS
        self._plan(giver)

    def _advance(self, giver: _Peer) -> None:
        for flow in giver.flows:
            giver.flows[flow] -= (self._now - giver.updated) / len(giver.flows)
        giver.updated = self._now

    def _plan(self, giver: _Peer) -> None:
        giver.epoch += 1
        if giver.flows:
            self._after(max(0, min(giver.flows.values())) * len(giver.flows), self._sent, giver, giver.epoch)

    def _sent(self, giver: _Peer, epoch: int) -> None:
        if epoch == giver.epoch:
            self._advance(giver)
            flow = min(giver.flows, key=giver.flows.__getitem__)
            del giver.flows[flow]
            self._plan(giver)
            self._after(LATENCY, self._arrive, giver, *flow)

    def _arrive(self, giver: _Peer, taker: _Peer, shard: int) -> None:
        if not taker.trader.holds >> shard & 1:
            taker.trader.gain(shard, self._now)
            self._unfinished -= taker.trader.complete
            self._in_rack += giver.contact.rack == taker.contact.rack
            self._after(LATENCY, self._announce, taker, shard)
            self._offer(taker)

    def _announce(self, peer: _Peer, shard: int) -> None:
        for name in peer.trader.neighbours:
            if self._peers[name].trader.gained(peer.contact.name, shard, self._now):
                self._offer(self._peers[name])


def simulate(peers: int, shards: int, seed: int = 0) -> Outcome:
    return _Network(shards, seed).run(peers)
