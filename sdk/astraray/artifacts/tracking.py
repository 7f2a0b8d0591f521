"""A node's link to its tracker, which exists only while there is something to do or to tell.

A node behind NAT that seeds stays, with slow heartbeats, since nobody could reach it otherwise.
"""

import asyncio
import contextlib
import logging
import random
import ssl
from collections.abc import Callable, Iterable
from typing import Any

from astraray import tls
from astraray.artifacts import messages as m
from astraray.artifacts.pacing import Pace
from astraray.links import Link, dial

log = logging.getLogger(__name__)
_THROTTLED_BEAT, _BUSY_BEAT, _IDLE_BEAT = 0.4, 1.0, 15.0
_DIAL_SECONDS = 3
_UNANSWERED_BEATS = 6
_REPORT_WITHIN = (0.5, 2.0)
"""News of an idle node can wait, and a restarted tracker should not hear from all at once."""


class Tracking:
    def __init__(
        self,
        context: ssl.SSLContext,
        pace: Pace,
        state: Callable[[], tuple[bool, list[str]]],
        hear: Callable[[m.Seen | m.Contacts | m.Summons], None],
    ) -> None:
        """`state` says whether a transfer runs, and which artifacts the node seeds or fetches."""
        self._context = context
        self._pace = pace
        self._state = state
        self._hear = hear
        self.servers: list[str] = []
        self._changed = asyncio.Event()
        self._link: Link[Any] | None = None
        self._told: list[str] = []
        self._fallback = m.Rates()
        self._behind_nat = False
        self.address = ""
        self.problem = "no server is known"

    def use(self, servers: Iterable[str]) -> None:
        """All of a pool's nodes try its servers in the same order, and so meet at one tracker."""
        if (ordered := sorted(servers)) != self.servers:
            self.servers = ordered
            self.report_again()

    def report_again(self) -> None:
        """The tracker may have restarted."""
        if not self._link:
            self._told = []
        self.changed()

    def changed(self) -> None:
        self._changed.set()

    def seek(self, question: m.Seek) -> bool:
        if self._link:
            if question.artifact not in self._told:
                self._beat(self._link)
            self._link.send(question)
        return bool(self._link)

    async def run(self, attend: m.Attend) -> None:
        failures = 0
        while True:
            while not self._wanted():
                await self._pause(None)
            if not self._state()[0]:
                await self._pause(random.uniform(*_REPORT_WITHIN) * min(failures + 1, 15))
            for address in self.servers:
                self.address = address
                try:
                    link = await dial(self.address, self._context, tls.SERVER, m.WORDS, _DIAL_SECONDS)
                    await self._converse(link, attend)
                    failures = 0
                    break
                except OSError as error:
                    self.problem, self._told = f"no tracker answers ({str(error) or 'it fell silent'})", []
                    self._pace.allow(self._fallback)
            else:
                failures += 1
                await asyncio.sleep(random.uniform(0.1, 0.5))

    def _wanted(self) -> bool:
        busy, artifacts = self._state()
        return busy or bool(artifacts and (self._behind_nat or artifacts != self._told))

    async def _pause(self, seconds: float | None) -> bool:
        """Return whether a change cut it short."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()
        changed = self._changed.is_set()
        self._changed.clear()
        return changed

    async def _converse(self, link: Link[Any], attend: m.Attend) -> None:
        link.send(attend)
        self._beat(link, first=True)
        try:
            async with asyncio.timeout(_DIAL_SECONDS):
                seen, _ = await link.receive()
                allowance, _ = await link.receive()
            if not isinstance(seen, m.Seen):
                raise ConnectionError("it does not know this node")
            self._link, self._behind_nat, self.problem = link, bool(seen.you.nat), ""
            self._obey(allowance)
            self._hear(seen)
            listening = asyncio.create_task(self._listen(link))
            listening.add_done_callback(lambda _: self.changed())
            try:
                while self._wanted():
                    early = await self._pause(self._every())
                    if listening.done():
                        raise ConnectionError(listening.result())
                    if not early and link.tick() > _UNANSWERED_BEATS:
                        raise TimeoutError
                    self._beat(link)
            finally:
                listening.cancel()
            link.send(m.Leave())
            link.close()
        except BaseException:
            link.abort()
            raise
        finally:
            self._link = None

    def _every(self) -> float:
        return (_THROTTLED_BEAT if self._pace.throttled else _BUSY_BEAT) if self._state()[0] else _IDLE_BEAT

    def _beat(self, link: Link[Any], *, first: bool = False) -> None:
        busy, artifacts = self._state()
        news, self._told = artifacts if first or artifacts != self._told else None, artifacts
        link.send(m.Heartbeat(self._every(), news, self._pace.demand() if busy else None))

    async def _listen(self, link: Link[Any]) -> str:
        """Return why the link ended."""
        try:
            while True:
                self._obey((await link.receive())[0])
        except ConnectionError as error:
            return str(error)

    def _obey(self, message: object) -> None:
        if isinstance(message, m.Allowance):
            self._fallback = message.fallback
            self._pace.allow(message.rates)
        elif isinstance(message, m.Contacts | m.Summons):
            self._hear(message)
