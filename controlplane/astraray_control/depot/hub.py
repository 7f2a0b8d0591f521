"""All that a server does for peers: it is their tracker, their origin, their relay and their gauge."""

import asyncio
import contextlib
import ipaddress
import random
import secrets
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from astraray import tls
from astraray.artifacts import crossing, gauging
from astraray.artifacts import messages as m
from astraray.artifacts.orders import scopes_of
from astraray.artifacts.pacing import Pace
from astraray.artifacts.peer import Peer, identity_of
from astraray.artifacts.shards import MAX_INDEX, ShardStore
from astraray.errors import PermissionDenied
from astraray.links import Link, join_address, split_address
from astraray_control.depot.allowances import Allowances, Guest, Notes
from astraray_control.depot.tracker import Tracker

Heard = m.Trade | m.ToTracker | Notes
_MOST_CALLS = 1024
_MISSED_BEATS = 3
_GRACE = 5
_RELAY_SILENCE = 20
_GAUGE_QUEUE = 2
"""How many seconds a node waits for its turn at the gauge."""


@dataclass
class _Call:
    node: str
    answered: "asyncio.Future[Link[Any]]" = field(default_factory=asyncio.Future)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Hub:
    def __init__(
        self,
        address: str,
        store: ShardStore,
        context: ssl.SSLContext,
        others: Callable[[], list[str]],
        throttles: Callable[[], Mapping[str, float]],
    ) -> None:
        """`address` is this server's shard port, and `others` gives those of the other servers."""
        self._me = m.Contact.of_server(address)
        self._others = others
        self._allowances = Allowances(throttles, others, context)
        self._calls: dict[str, _Call] = {}
        self._gauge = asyncio.Lock()
        self.guests: dict[str, Guest] = {}
        self.tracker = Tracker(random.Random())
        self.origin = Peer(self._me.name, store, Pace(), origin=True)
        self.relayed = 0

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        async with self.origin.running(), asyncio.TaskGroup() as tasks:
            allowing = tasks.create_task(self._allowances.run())
            yield self
            allowing.cancel()

    async def serve(self, link: Link[Any], first: object) -> None:
        identity = identity_of(link)
        if isinstance(first, Notes) and identity == tls.SERVER:
            return await self._allowances.answer(link)
        if not (node := tls.node_named(identity)):
            raise PermissionDenied("only this fleet's nodes may be peers")
        match first:
            case m.Meet():
                await self.origin.receive(link, first)
            case m.Attend():
                await self._attend(link, node, first)
            case m.Call():
                await self._call(link, node, first)
            case m.Answer(id) if (call := self._calls.get(id)) and call.node == node and not call.answered.done():
                call.answered.set_result(link)
                await call.ended.wait()
            case m.Gauge(up):
                await self._measure(link, up)
        return None

    async def _attend(self, link: Link[Any], node: str, attend: m.Attend) -> None:
        seen, labels = _seen_at(link)[0], attend.labels
        nat = "" if _same_host(seen, attend.address) else seen
        place = {key: labels.get(key, "") for key in ("zone", "rack", "network")}
        contact = m.Contact(node, attend.address, nat=nat, **place)
        if old := self.guests.get(node):
            old.link.abort()
            self.tracker.lose(node)
        guest = self.guests[node] = Guest(contact, scopes_of(attend.pool, labels), link)
        link.send(m.Seen(contact))
        patience: float = _GRACE
        try:
            while True:
                async with asyncio.timeout(patience):
                    await link.flush()
                    message, _ = await link.receive()
                if self.guests.get(node) is not guest:
                    return None
                match message:
                    case m.Heartbeat(every, artifacts, demand):
                        patience = _MISSED_BEATS * every + _GRACE
                        if artifacts is not None:
                            self.tracker.report(contact, artifacts)
                        self._allowances.hear(guest, demand)
                        link.send(guest.allowance)
                    case m.Seek():
                        link.send(m.Contacts(message.artifact, self._contacts(contact, message)))
                    case _:
                        return self.tracker.rest(node) if isinstance(message, m.Leave) else None
        finally:
            self._allowances.hear(guest, None)
            if self.guests.get(node) is guest:
                del self.guests[node]
                self.tracker.lose(node)

    def _contacts(self, seeker: m.Contact, seek: m.Seek) -> list[m.Contact]:
        artifact, servers = seek.artifact, []
        self.tracker.doubt(artifact, seek.unreachable)
        here = self.origin.offers(artifact)
        if here and self.origin.has_room(artifact, starving=seek.starving):
            servers.append(self._me)
        if (seek.starving or not here) and (others := self._others()):
            servers += map(m.Contact.of_server, random.sample(others, min(len(others), 2)))
        return [*servers, *self.tracker.contacts(seeker, artifact, seek.known)]

    async def _call(self, link: Link[Any], node: str, wish: m.Call) -> None:
        if not {node, wish.node} <= self.guests.keys() or len(self._calls) >= _MOST_CALLS:
            return
        call = self._calls[id := secrets.token_hex(16)] = _Call(wish.node)
        self.guests[wish.node].link.send(m.Summons(id, wish.artifact, self.guests[node].contact))
        relays = []
        try:
            async with asyncio.timeout(crossing.PATIENCE):
                other = await call.answered
            for one, two in ((link, other), (other, link)):
                one.send(m.Punch(join_address(*_seen_at(two))))
                relays.append(asyncio.create_task(self._relay(one, two)))
            await asyncio.wait(relays, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._calls[id]
            call.ended.set()
            for relay in relays:
                relay.cancel()

    async def _relay(self, source: Link[Any], target: Link[Any]) -> None:
        with contextlib.suppress(OSError):
            while True:
                async with asyncio.timeout(_RELAY_SILENCE):
                    message, body = await source.receive(MAX_INDEX)
                    target.send(message, body)
                    await target.flush()
                self.relayed += len(body)

    async def _measure(self, link: Link[Any], up: bool) -> None:
        """Nodes that were gauged together would each see a part of this server's link."""
        async with asyncio.timeout(_GAUGE_QUEUE) as limit, self._gauge:
            limit.reschedule(asyncio.get_running_loop().time() + gauging.PATIENCE)
            disturbed = bool(self.origin.swarms or self._calls)
            if not up:
                return await gauging.pour(link, disturbed=disturbed)
            link.send(m.Filler())
            link.send(m.Gauged((await gauging.time_burst(link)).rate, disturbed))
            while True:  # until it has read that, and hangs up
                await link.receive(MAX_INDEX)


def _seen_at(link: Link[Any]) -> tuple[str, int]:
    if link.transport.is_closing() or not (address := link.transport.get_extra_info("peername")):
        raise ConnectionError("the connection was closed")
    return address[0].removeprefix("::ffff:"), address[1]


def _same_host(seen: str, address: str) -> bool:
    try:
        own = ipaddress.ip_address(split_address(address)[0])
    except ValueError:
        return False
    return own == ipaddress.ip_address(seen) or (own.is_loopback and tls.is_loopback(seen))
