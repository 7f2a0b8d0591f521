"""Which shard moves between which neighbours, and when. No I/O: real peers and simulated ones run this same code.

Nobody queues at a busy peer. A giver with room on its uplink offers a turn to a neighbour who lacks something, and
only then does the neighbour choose: the rarest shard that it can get there, at random among equals. So few shards
are on their way at once, each at full speed, and each can be passed on soon.

A set of shards is an integer, with one bit for each position in the artifact's index.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from random import Random

NEIGHBOURS = 8
"""How many a peer seeks."""
MOST_NEIGHBOURS = 20
"""How many it accepts."""
MOST_TURNS = 16
TICK = 0.5
_LEAST_TURNS = 2
_HANDLING = 0.07
"""Seconds that a shard may spend in disks and hashes, which further turns must cover."""
_LEAST_PATIENCE = 1.5
_REPEATS = 0.1
_HOLD_BACK = 0.25


def bits(positions: Iterable[int]) -> int:
    field = bytearray()
    for position in positions:
        field.extend(bytes(max(0, position // 8 + 1 - len(field))))
        field[position // 8] |= 1 << position % 8
    return int.from_bytes(field, "little")


class Census:
    """How many neighbours hold each shard. Plane `n` has bit `n` of every count, so whole sets are counted at once."""

    def __init__(self) -> None:
        self._planes: list[int] = []

    def add(self, shards: int) -> None:
        for at, plane in enumerate(self._planes):
            self._planes[at], shards = plane ^ shards, plane & shards
            if not shards:
                return
        self._planes.append(shards)

    def remove(self, shards: int) -> None:
        for at, plane in enumerate(self._planes):
            self._planes[at], shards = plane ^ shards, ~plane & shards

    def rarest(self, among: int) -> int:
        for plane in reversed(self._planes):
            among = among & ~plane or among
        return among

    def unheld(self, among: int) -> int:
        for plane in self._planes:
            among &= ~plane
        return among


@dataclass(slots=True)
class Neighbour:
    name: str
    holds: int
    resting: bool = False
    """It takes no turn until it says so."""
    spurned: int = 0
    """What we held when it last declined: it is getting those elsewhere."""
    offers: deque[tuple[float, int]] = field(default_factory=deque)
    """Turns that it has yet to answer: when each was made, and the set that it was about."""
    sending: dict[int, float] = field(default_factory=dict)


class Trader:
    """One peer's dealings in one artifact.

    A peer that starts with every shard names the one to take, so that each leaves it once before any leaves twice.
    An `origin` then repeats a tenth, and holds back for a quarter of the time that all this took. By then the others
    have mostly finished.
    """

    def __init__(self, rng: Random, *, origin: bool = False) -> None:
        self._rng = rng
        self._origin = origin
        self._census = Census()
        self._taking: dict[int, tuple[str, float]] = {}
        self._coming = 0
        self._seed = False
        self._first_copy = (math.inf, -math.inf)
        self._repeats = 0.0
        self._give_seconds = self._take_seconds = 0.0
        self._round_trip = math.inf
        self._given = 0
        self._slots = _LEAST_TURNS
        self.neighbours: dict[str, Neighbour] = {}
        self.every = 0
        self.holds = 0

    def begin(self, count: int, holds: int) -> None:
        """The index is known now."""
        self.every, self.holds = (1 << count) - 1, holds
        self._seed = self.complete

    @property
    def complete(self) -> bool:
        return self.holds == self.every

    @property
    def brisk(self) -> bool:
        return self._slots > 2 * _LEAST_TURNS

    def meet(self, name: str, holds: int) -> None:
        self.neighbours[name] = Neighbour(name, holds)
        self._census.add(holds)

    def part(self, name: str) -> None:
        if neighbour := self.neighbours.pop(name, None):
            self._census.remove(neighbour.holds)
            for shard in [shard for shard, (giver, _) in self._taking.items() if giver == name]:
                self._stop_taking(shard)

    def gained(self, name: str, shard: int, now: float) -> bool:
        """A neighbour holds a shard now. Return whether that ended a turn of ours."""
        neighbour, bit = self.neighbours[name], 1 << shard
        if not neighbour.holds & bit:
            neighbour.holds |= bit
            self._census.add(bit)
        if (since := neighbour.sending.pop(shard, None)) is None:
            return False
        self._give_seconds = _blend(self._give_seconds, now - since)
        self._given += 1
        return True

    def lost(self, name: str, shard: int) -> None:
        """A neighbour found its copy of a shard missing or corrupt."""
        neighbour = self.neighbours[name]
        self._census.remove(neighbour.holds & 1 << shard)
        neighbour.holds &= ~(1 << shard)
        if self._taking.get(shard, ("",))[0] == name:
            self._stop_taking(shard)

    def tick(self) -> None:
        """Call this every `TICK` seconds."""
        cycle = _HANDLING + 2 * (0 if self._round_trip == math.inf else self._round_trip)
        self._slots = min(_LEAST_TURNS + int(self._given / TICK * cycle), MOST_TURNS)
        self._given = 0
        for neighbour in self.neighbours.values():
            neighbour.spurned = 0

    def offers(self, now: float) -> Iterator[tuple[str, int | None]]:
        """Yield the turns to offer now: to whom, and the shard that it should take if it can."""
        overdue = now - _patience(self._give_seconds)
        room, leaving, willing = self._slots, 0, []
        for neighbour in self.neighbours.values():
            if neighbour.offers or neighbour.sending:
                times = [*(since for since, _ in neighbour.offers), *neighbour.sending.values()]
                if min(times) < overdue:  # it has stalled, and keeps nobody else waiting
                    continue
                room -= len(times)
                for shard in neighbour.sending:
                    leaving |= 1 << shard
                for _, named in neighbour.offers if self._seed else ():
                    leaving |= named
            if not neighbour.resting:
                willing.append(neighbour)
        for _ in range(room):
            fresh = self._census.unheld(self.holds & ~leaving) if self._seed else 0
            began, ended = self._first_copy
            if self._origin and not fresh and self._repeats < 1 and now < ended + _HOLD_BACK * (ended - began):
                return
            if not (choice := self._next_taker(willing, fresh or self.holds)):
                return
            taker, wanted = choice
            hint = self._any(self._census.rarest(wanted & ~leaving or wanted)) if self._seed else None
            taker.offers.append((now, self.holds if hint is None else 1 << hint))
            leaving |= 0 if hint is None else 1 << hint
            self._repeats = (
                min(self._repeats + _REPEATS, _REPEATS * self.every.bit_length())
                if fresh
                else max(self._repeats - 1, 0)
            )
            if fresh:
                self._first_copy = (min(began, now) if now - ended < _patience(self._give_seconds) else now), now
            yield taker.name, hint

    def _next_taker(self, willing: list[Neighbour], among: int) -> tuple[Neighbour, int] | None:
        best, least = None, math.inf
        for neighbour in willing:
            if wanted := among & ~(neighbour.holds | neighbour.spurned):
                turns = len(neighbour.offers) + len(neighbour.sending)
                for shard in neighbour.sending:
                    wanted &= ~(1 << shard)
                if wanted.bit_count() > len(neighbour.offers) and (rank := turns + self._rng.random()) < least:
                    best, least = (neighbour, wanted), rank
        return best

    def taken(self, name: str, shard: int, now: float) -> None:
        neighbour = self._answered(name, now)[0]
        if not neighbour.holds >> shard & 1:
            neighbour.sending[shard] = now

    def declined(self, name: str, now: float, *, resting: bool) -> None:
        neighbour, about = self._answered(name, now)
        if resting:
            neighbour.resting = True
        else:
            neighbour.spurned |= about

    def _answered(self, name: str, now: float) -> tuple[Neighbour, int]:
        neighbour = self.neighbours[name]
        since, about = neighbour.offers.popleft()
        self._round_trip = min(self._round_trip, now - since)
        return neighbour, about

    def choose(self, name: str, hint: int | None, now: float) -> int | None:
        """Answer a neighbour's turn. A shard that is overdue from another is taken again, if nothing else is left."""
        useful = self.neighbours[name].holds & self.every & ~self.holds
        if not (among := useful & ~self._coming):
            overdue = now - _patience(self._take_seconds)
            among = useful & bits(
                shard for shard, (giver, since) in self._taking.items() if since < overdue and giver != name
            )
        if not among:
            return None
        shard = hint if hint is not None and among >> hint & 1 else self._any(self._census.rarest(among))
        self._taking[shard] = name, now
        self._coming |= 1 << shard
        return shard

    def gain(self, shard: int, now: float) -> None:
        self.holds |= 1 << shard
        if shard in self._taking:
            self._take_seconds = _blend(self._take_seconds, now - self._taking[shard][1])
            self._stop_taking(shard)

    def lose(self, shard: int) -> None:
        self.holds &= ~(1 << shard)
        for neighbour in self.neighbours.values():
            neighbour.sending.pop(shard, None)

    def _stop_taking(self, shard: int) -> None:
        del self._taking[shard]
        self._coming &= ~(1 << shard)

    def _any(self, among: int) -> int:
        """Return the first of a set's shards from a random position on."""
        start = self._rng.randrange(self.every.bit_length())
        rest, start = (among >> start, start) if among >> start else (among, 0)
        return start + (rest & -rest).bit_length() - 1


def _patience(usual: float) -> float:
    return max(_LEAST_PATIENCE, 4 * usual)


def _blend(average: float, latest: float) -> float:
    return 0.8 * average + 0.2 * latest if average else latest
