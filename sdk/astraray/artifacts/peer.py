"""A member's part in all swarms. A server's `Peer` only answers; a `NodePeer` also seeks others, and fetches."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Coroutine
from typing import Any, Self

from astraray import tls
from astraray.artifacts.messages import Meet
from astraray.artifacts.pacing import Pace
from astraray.artifacts.shards import ShardStore
from astraray.artifacts.swarm import Swarm
from astraray.artifacts.trading import MOST_NEIGHBOURS, TICK
from astraray.links import Link

log = logging.getLogger(__name__)
_MOST_WITH_STARVING = 64
_LINGER_TICKS = 3
GIVE_UP_TICKS = 120


def identity_of(link: Link[Any]) -> str:
    """The first name in the certificate that the other end showed, if any."""
    names = (link.peer_certificate() or {}).get("subjectAltName", ())
    return str(names[0][1]) if names else ""


class Peer:
    def __init__(self, name: str, store: ShardStore, pace: Pace, *, origin: bool) -> None:
        self.name = name
        self.store = store
        self.pace = pace
        self.swarms: dict[str, Swarm] = {}
        self._origin = origin
        self._waiters: Counter[str] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()
        self._open = False
        self._sent_before = self._received_before = 0

    @property
    def sent(self) -> int:
        """Bytes of shards, since it started."""
        return self._sent_before + sum(swarm.sent for swarm in self.swarms.values())

    @property
    def received(self) -> int:
        return self._received_before + sum(swarm.received for swarm in self.swarms.values())

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        self._open = True
        try:
            yield self
        finally:
            self._open = False
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def has_room(self, artifact: str, *, starving: bool) -> bool:
        lines = len(self.swarms[artifact].lines) if artifact in self.swarms else 0
        return lines < (_MOST_WITH_STARVING if starving else MOST_NEIGHBOURS)

    def offers(self, artifact: str) -> bool:
        return not self.store.lacking([artifact])

    async def receive(self, link: Link[Any], meet: Meet) -> None:
        """Serve a link that was dialled to us. Only a node of this fleet is answered."""
        if node := tls.node_named(identity_of(link)):
            await self._admit(link, node, meet, dialled=False)

    async def _admit(self, link: Link[Any], name: str, meet: Meet, *, dialled: bool) -> None:
        artifact = meet.artifact
        if self._open and self.offers(artifact) and self.has_room(artifact, starving=meet.starving):
            swarm = self._swarm(artifact)
            if name not in swarm.shunned:
                await swarm.trade(link, name, dialled=dialled)

    def _swarm(self, artifact: str) -> Swarm:
        if artifact not in self.swarms or self.swarms[artifact].failure:
            self.swarms[artifact] = Swarm(artifact, self.name, self.store, self.pace, origin=self._origin)
            self._start(self._run(self.swarms[artifact]))
        return self.swarms[artifact]

    async def _run(self, swarm: Swarm) -> None:
        """A swarm exists only while shards may move."""
        try:
            await swarm.load()
            alone = 0
            while not swarm.failure and (self._waiters[swarm.artifact] or self._lingers(swarm, alone)):
                self._tend(swarm)
                await asyncio.sleep(TICK)
                swarm.tick()
                alone = 0 if swarm.lines else alone + 1
        finally:
            swarm.fail(ConnectionError("the transfer was stopped"))
            self._sent_before += swarm.sent
            self._received_before += swarm.received
            if self.swarms.get(swarm.artifact) is swarm:
                del self.swarms[swarm.artifact]
            self._ended(swarm)

    def _lingers(self, swarm: Swarm, alone: int) -> bool:
        return alone < _LINGER_TICKS and swarm.hungry_ticks < GIVE_UP_TICKS

    def _tend(self, swarm: Swarm) -> None:
        """Called at each tick."""

    def _ended(self, swarm: Swarm) -> None:
        if swarm.sent or swarm.received:
            log.info("artifact %s: sent %d bytes, received %d", swarm.artifact[:12], swarm.sent, swarm.received)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        """A fault in a transfer is logged, and never stops the node's requests."""

        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                log.error("a transfer failed", exc_info=task.exception())

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(done)
