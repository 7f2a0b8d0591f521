"""One peer's links for one artifact: the I/O around a `Trader`."""

import asyncio
import contextlib
import logging
import math
import random
import socket
import time
from dataclasses import dataclass, field
from typing import Any

from astraray.artifacts import messages as m
from astraray.artifacts.pacing import Pace
from astraray.artifacts.shards import MAX_INDEX, SHARD_SIZE, ShardStore
from astraray.artifacts.trading import MOST_TURNS, Trader, bits
from astraray.errors import InvalidInput, NotFound
from astraray.links import Link

log = logging.getLogger(__name__)
_SLOW, _BRISK = (2**16, 2**16), (2**18, 2**20)
"""The size of a piece, and how much may wait in each buffer on its way out."""
_ALIVE_TICKS = 4
_SILENT_TICKS = 16
_INDEX_PATIENCE = 2


@dataclass(eq=False)
class _Line:
    name: str
    link: Link[Any]
    dialler: str
    outgoing: "asyncio.Queue[tuple[int, asyncio.Task[bytes | None]]]" = field(
        default_factory=lambda: asyncio.Queue(2 * MOST_TURNS)
    )
    arriving: list[bytes] = field(default_factory=list)
    arrived: int = 0
    resting: bool = False
    backlog: int = 0


class Swarm:
    def __init__(self, artifact: str, me: str, store: ShardStore, pace: Pace, *, origin: bool) -> None:
        self.artifact = artifact
        self._me = me
        self._store = store
        self._pace = pace
        self._trader = Trader(random.Random(), origin=origin)
        self._names: list[str] | None = None
        self._loading = asyncio.Lock()
        self._index_asked = -math.inf
        self._waking: asyncio.TimerHandle | None = None
        self._ticks = 0
        self.lines: dict[str, _Line] = {}
        self.shunned: set[str] = set()
        """Peers that have sent a corrupt shard."""
        self.settled = asyncio.Event()
        """Set while it is complete, or has failed."""
        self.failure: Exception | None = None
        self.hungry_ticks = 0
        """For how long nothing has arrived, not counting what a throttle held up."""
        self.sent = self.received = 0

    @property
    def complete(self) -> bool:
        return self._names is not None and self._trader.complete

    @property
    def shards(self) -> tuple[int, int]:
        """How many it holds, and of how many."""
        return self._trader.holds.bit_count(), len(self._names or ())

    async def load(self) -> None:
        """Look at what is on the disk, which is how a transfer resumes, and how a shard that is gone is missed."""
        async with self._loading:
            try:
                names = self._names or list(dict.fromkeys(await asyncio.to_thread(self._store.index, self.artifact)))
                lacking = set(await asyncio.to_thread(self._store.lacking, [*names, self.artifact]))
                if self.artifact in lacking:
                    raise NotFound(f"the index of {self.artifact[:12]} has been removed")
            except (NotFound, InvalidInput, OSError) as error:
                if self._names is not None or not isinstance(error, NotFound):
                    self.fail(error)
                return
            if self._names is None:
                self._names = names
                self._trader.begin(len(names), bits(at for at, name in enumerate(names) if name not in lacking))
                for line in self.lines.values():
                    self._send_holding(line)
            for at, name in enumerate(names):
                if name in lacking and self._trader.holds >> at & 1 and self._store.lacking([name]):
                    self._lose(at)
            self._review()

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or error
        self.settled.set()
        self.close()

    def close(self) -> None:
        for line in list(self.lines.values()):
            self.drop(line)

    def drop(self, line: _Line) -> None:
        line.link.abort()
        if self.lines.get(line.name) is line:
            del self.lines[line.name]
            self._trader.part(line.name)

    def tick(self) -> None:
        self._ticks += 1
        self._trader.tick()
        self.hungry_ticks += not (self.complete or self._waking)
        for line in list(self.lines.values()):
            if line.link.tick() > _SILENT_TICKS:
                self.drop(line)
            elif self._ticks % _ALIVE_TICKS == 0:
                line.link.send(m.Alive())
        self._ask_for_index()
        self._offer()

    async def trade(self, link: Link[Any], name: str, *, dialled: bool) -> bool:
        """Give and take on a link until it ends. Return False if the other end turned us away."""
        line = _Line(name, link, self._me if dialled else name)
        old, heard = self.lines.get(name), False
        # When both dial at once, both must keep the same link.
        if self.failure or link.transport.is_closing() or (old and old.dialler < line.dialler):
            link.abort()
            return True
        if old:
            self.drop(old)
        self.lines[name] = line
        giving = asyncio.create_task(self._give(line))
        try:
            if self._names is not None:
                self._send_holding(line)
            while True:
                message, body = await link.receive(MAX_INDEX)
                if self.lines.get(name) is not line:
                    break
                heard = True
                await self._hear(line, message, body)
        except ConnectionError as error:
            log.debug("%s: %s", name, error)
        finally:
            self.drop(line)
            self._offer()
            giving.cancel()
            await asyncio.wait([giving])
        return heard

    async def _hear(self, line: _Line, message: object, body: bytes) -> None:
        trader, name, now = self._trader, line.name, time.monotonic()
        neighbour = trader.neighbours.get(name)
        match message:
            case m.Piece(shard) if neighbour and trader.every >> shard & 1:
                return await self._take_piece(line, message, body)
            case m.Turn(hint) if neighbour:
                return self._answer_turn(line, hint)
            case m.Gained(shard) if neighbour:
                ended = trader.gained(name, shard, now)
                if trader.complete and self._part_if_done(line):
                    ended = True
                if not ended:
                    return None
            case m.Take(shard) if neighbour and neighbour.offers and trader.every >> shard & 1:
                if line.outgoing.full():
                    raise ConnectionError("it takes more than it reads")
                trader.taken(name, shard, now)
                line.outgoing.put_nowait((shard, asyncio.create_task(asyncio.to_thread(self._read, shard))))
            case m.Decline(resting) if neighbour and neighbour.offers:
                trader.declined(name, now, resting=resting)
            case m.Rested() if neighbour:
                neighbour.resting = False
            case m.Lost(shard) if neighbour:
                trader.lost(name, shard)
            case m.Holding(shards) if not neighbour:
                trader.meet(name, int.from_bytes(shards, "little"))
                self._part_if_done(line)
                self._ask_for_index()
            case m.WantIndex() if self._names is not None:
                await self._send_index(line)
            case m.Index():
                if self._names is None and await self._keep(line, self.artifact, body):
                    await self.load()
            case m.Alive():
                return None
            case _:
                raise ConnectionError(f"{type(message).__name__} is out of place")
        return self._offer()

    def _send_holding(self, line: _Line) -> None:
        holds = self._trader.holds
        line.link.send(m.Holding(holds.to_bytes((holds.bit_length() + 7) // 8, "little")))

    def _ask_for_index(self) -> None:
        now = time.monotonic()
        if self._names is None and self._trader.neighbours and now > self._index_asked + _INDEX_PATIENCE:
            self._index_asked = now
            self.lines[random.choice(list(self._trader.neighbours))].link.send(m.WantIndex())

    async def _send_index(self, line: _Line) -> None:
        try:
            line.link.send(m.Index(), await asyncio.to_thread(self._store.get, self.artifact))
        except (NotFound, OSError) as error:
            self.fail(error)

    def _offer(self) -> None:
        for name, hint in self._trader.offers(time.monotonic()):
            self.lines[name].link.send(m.Turn(hint))

    def _read(self, shard: int) -> bytes | None:
        assert self._names is not None
        try:
            return self._store.get(self._names[shard])
        except (NotFound, OSError) as error:
            log.warning("cannot pass on a shard of %s: %s", self.artifact[:12], error)
            return None

    async def _give(self, line: _Line) -> None:
        while True:
            shard, reading = await line.outgoing.get()
            if (data := await reading) is None:
                self._lose(shard)
                self._offer()
                continue
            size, backlog = _BRISK if self._trader.brisk else _SLOW
            if backlog != line.backlog:
                line.backlog = backlog
                _limit_backlog(line.link, backlog)
            for offset in range(0, len(data) or 1, size):
                neighbour = self._trader.neighbours.get(line.name)
                if not neighbour or shard not in neighbour.sending:
                    break
                piece = data[offset : offset + size]
                await self._pace.send(len(piece))
                line.link.send(m.Piece(shard, offset, offset + size >= len(data)), piece)
                self.sent += len(piece)
                await line.link.flush()

    def _answer_turn(self, line: _Line, hint: int | None) -> None:
        if seconds := self._pace.rest():
            line.resting = True
            line.link.send(m.Decline(resting=True))
            self._waking = self._waking or asyncio.get_running_loop().call_later(seconds, self._wake)
        elif (shard := self._trader.choose(line.name, hint, time.monotonic())) is None:
            line.link.send(m.Decline())
        else:
            self._pace.take(SHARD_SIZE)
            line.link.send(m.Take(shard))

    def _wake(self) -> None:
        resting, seconds = [line for line in self.lines.values() if line.resting], self._pace.rest()
        self._waking = asyncio.get_running_loop().call_later(seconds, self._wake) if resting and seconds else None
        for line in () if seconds else random.sample(resting, len(resting)):
            line.resting = False
            line.link.send(m.Rested())

    async def _take_piece(self, line: _Line, piece: m.Piece, body: bytes) -> None:
        if piece.offset == 0:
            line.arriving, line.arrived = [], 0
        if piece.offset != line.arrived or line.arrived + len(body) > SHARD_SIZE:
            raise ConnectionError("a piece is out of place")
        line.arriving.append(body)
        line.arrived += len(body)
        self.received += len(body)
        self.hungry_ticks = 0
        self._pace.moved(len(body))
        if not piece.last:
            return
        data, line.arriving, line.arrived = b"".join(line.arriving), [], 0
        self._pace.take(len(data) - SHARD_SIZE)
        assert self._names is not None
        if not self._trader.holds >> piece.shard & 1 and await self._keep(line, self._names[piece.shard], data):
            self._trader.gain(piece.shard, time.monotonic())
            for other in self.lines.values():
                other.link.send(m.Gained(piece.shard))
            self._review()

    async def _keep(self, line: _Line, name: str, data: bytes) -> bool:
        try:
            intact = await asyncio.to_thread(self._store.keep, name, data)
        except OSError as error:
            self.fail(error)
            return False
        if not intact:
            log.warning("%s sent a corrupt shard of %s, and is asked for no more", line.name, self.artifact[:12])
            self.shunned.add(line.name)
            self.drop(line)
        return intact

    def _lose(self, shard: int) -> None:
        self._trader.lose(shard)
        for line in self.lines.values():
            line.link.send(m.Lost(shard))
        if not self.failure:
            self.settled.clear()

    def _review(self) -> None:
        if self.complete:
            self.settled.set()
            for line in list(self.lines.values()):
                self._part_if_done(line)
        self._offer()

    def _part_if_done(self, line: _Line) -> bool:
        neighbour = self._trader.neighbours.get(line.name)
        if done := bool(self.complete and neighbour and neighbour.holds == self._trader.every):
            self.drop(line)
        return done


def _limit_backlog(link: Link[Any], size: int) -> None:
    """Or the answer to a turn would wait behind megabytes that are going the same way."""
    with contextlib.suppress(AttributeError, OSError, RuntimeError):  # it has closed, or the system can't
        link.transport.set_write_buffer_limits(size)
        link.transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, size)
