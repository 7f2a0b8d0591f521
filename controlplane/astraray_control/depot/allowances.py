"""Telling each busy node its part of the throttles. Trackers with busy nodes compare notes, so that the sum holds."""

import asyncio
import math
import ssl
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from astraray import tls
from astraray.artifacts.messages import Allowance, Contact, Rates, Word
from astraray.artifacts.orders import FLEET
from astraray.links import Link, dial
from astraray_control.depot.shares import Crowding, members, share_out

_ROUND = 0.25
_ANSWER_SECONDS = 0.4
_NOTES_LAST = 5


class Notes(Word, frozen=True):
    """What a tracker's nodes want of each throttle. As a question it is empty."""

    up: dict[str, Crowding] = {}
    down: dict[str, Crowding] = {}


_NOTES = msgspec.msgpack.Decoder(Notes)


@dataclass(eq=False)
class Guest:
    """A node that has a link to this tracker."""

    contact: Contact
    scopes: list[str]
    link: Link[Any]
    allowance: Allowance = field(default_factory=Allowance)


class Allowances:
    def __init__(
        self, throttles: Callable[[], Mapping[str, float]], others: Callable[[], list[str]], context: ssl.SSLContext
    ) -> None:
        self._throttles = throttles
        self._others = others
        self._context = context
        self._demands: dict[Guest, Rates] = {}
        self._busy = asyncio.Event()
        self._own = Notes()
        self._notes: dict[str, tuple[float, Notes]] = {}
        self._links: dict[str, Link[Notes]] = {}
        self._asking: dict[str, asyncio.Task[None]] = {}

    def hear(self, guest: Guest, demand: Rates | None) -> None:
        """Take a node's demand, which is `None` if it moves no shards."""
        if guest not in self._demands:
            limits = self._throttles()
            # A newcomer waits for the next round, in which the others make room for it.
            waiting = Allowance(Rates(0, 0), self._lone(guest))
            guest.allowance = waiting if any(scope in limits for scope in guest.scopes) else Allowance()
        if demand:
            self._demands[guest] = demand
            self._busy.set()
        else:
            self._demands.pop(guest, None)

    async def answer(self, link: Link[Any]) -> None:
        while True:
            link.send(self._own)
            await link.flush()
            await link.receive()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            try:
                while True:
                    await self._busy.wait()
                    await self._round(tasks)
                    await asyncio.sleep(_ROUND)
                    if not self._demands:
                        self._busy.clear()
                        self._hang_up()
            finally:
                self._hang_up()

    async def _round(self, tasks: asyncio.TaskGroup) -> None:
        down = dict(self._throttles())
        # All that nodes send goes to nodes, so the fleet's sending needs no limit of its own.
        up = {scope: rate for scope, rate in down.items() if scope != FLEET}
        guests = {guest.contact.name: guest for guest in self._demands}
        scopes = {name: guest.scopes for name, guest in guests.items()} if down else {}
        sending, taking = members(up, scopes), members(down, scopes)
        ups = {name: self._demands[guest].up for name, guest in guests.items()}
        downs = {name: self._demands[guest].down for name, guest in guests.items()}
        self._own = Notes(_crowding(sending, ups), _crowding(taking, downs))
        notes = await self._compare(tasks) if taking else []
        up_shares = share_out(up, sending, ups, [each.up for each in notes])
        down_shares = share_out(down, taking, downs, [each.down for each in notes])
        for name, guest in guests.items():
            out, back = up_shares[name], down_shares[name]
            allowance = Allowance(Rates(out.rate, back.rate), Rates(out.even, back.even))
            if allowance != guest.allowance and guest in self._demands:
                guest.allowance = allowance
                guest.link.send(allowance)

    def _lone(self, guest: Guest) -> Rates:
        limits = self._throttles()
        rate = min(limits.get(scope, math.inf) for scope in guest.scopes) / (len(self._demands) + 1)
        return Rates(rate, rate)

    async def _compare(self, tasks: asyncio.TaskGroup) -> list[Notes]:
        """A server that is slow to answer is waited for once, and its last notes stand for a while."""
        new = [address for address in self._others() if address not in self._asking]
        for address in new:
            self._asking[address] = tasks.create_task(self._ask(address))
        if new:
            await asyncio.wait([self._asking[address] for address in new], timeout=_ANSWER_SECONDS)
        self._notes = {address: kept for address, kept in self._notes.items() if kept[0] > time.monotonic()}
        return [notes for _, notes in self._notes.values()]

    async def _ask(self, address: str) -> None:
        try:
            async with asyncio.timeout(_NOTES_LAST):
                link = self._links.get(address) or await dial(address, self._context, tls.SERVER, _NOTES)
                self._links[address] = link
                link.send(Notes())
                self._notes[address] = time.monotonic() + _NOTES_LAST, (await link.receive())[0]
        except OSError:
            if address in self._links:
                self._links.pop(address).abort()
            await asyncio.sleep(1)
        del self._asking[address]

    def _hang_up(self) -> None:
        self._own = Notes()
        for task in self._asking.values():
            task.cancel()
        for link in self._links.values():
            link.abort()
        self._asking, self._links = {}, {}


def _crowding(covered: Mapping[str, list[str]], demands: Mapping[str, float]) -> dict[str, Crowding]:
    return {scope: Crowding.of([demands[node] for node in nodes]) for scope, nodes in covered.items()}
