"""Keeps a store in proportion to its live state: it forgets lost nodes and ended streams, and compacts etcd."""

import asyncio
import datetime
import logging
import time
from collections import deque
from dataclasses import dataclass

from astraray.errors import AstraRayError
from astraray_control.ledger import Ledger
from astraray_control.model.fleet import Seat, Server
from astraray_control.model.nodes import Node, NodeForgotten
from astraray_control.model.stores import World
from astraray_control.store import etcd
from astraray_control.store.commits import Store
from astraray_control.store.drafts import event_key
from astraray_control.store.state import Change, Step

log = logging.getLogger(__name__)
_AT_ONCE = 2000


@dataclass(frozen=True)
class Retention:
    lost_nodes: float = 3600
    """Seconds, as are the next two."""
    ended_streams: float = 7 * 86400
    revisions: float = 300
    most_ended: int = 10_000
    """In each store, however young they are."""
    period: float = 30


def forgettable(world: World, before: float) -> list[Step]:
    lost = (world.pool[Node][name] for name in world.vacancies.lost)
    gone = (node for node in lost if node.lost_at < before and not node.claimed)
    return [[Change(node.name, NodeForgotten(), "it has been lost for long")] for node in gone]


async def drop_ended_streams(store: Store, before: str, keep: int) -> int:
    """Delete the events of some entities that ended before a time, or are not among the last `keep` to end."""
    state = store.state
    marks, count = await store.etcd.first(state.ended, _AT_ONCE)
    due = [mark for at, mark in enumerate(marks) if at < count - keep or mark.key < (state.ended + before).encode()]
    batch, streams = etcd.Batch(), set[str]()
    for mark in due:
        _, kind_name, id = mark.key.decode().removeprefix(state.ended).split("/", 2)
        kind = state.kinds[kind_name]
        stream = state.stream(kind, id)
        # The stream of a name that was used again has gone on, and stays.
        unused = (
            etcd.Condition(state.key(kind, id), 0),
            etcd.Condition(event_key(state, kind, id, int(mark.value) + 1), 0),
        )
        if batch.count >= etcd.BATCH - 1 or stream in streams:
            await store.etcd.send(batch)
            batch, streams = etcd.Batch(), set()
        batch.add(
            [*unused, etcd.Condition(event_key(state, kind, id, int(mark.value)), None)],
            [(f"{stream}/", None, f"{stream}0")],
        )
        batch.add([], [(mark.key.decode(), None, "")])
        streams.add(stream)
    if due:
        await store.etcd.send(batch)
    return len(due)


class Janitor:
    def __init__(self, ledger: Ledger, me: str, retention: Retention) -> None:
        self._ledger = ledger
        self._me = me
        self._retention = retention
        self._seen: dict[etcd.Etcd, deque[tuple[float, int]]] = {ledger.root.etcd: deque(), ledger.pool.etcd: deque()}

    async def run(self) -> None:
        """Of the servers that share a store, the first by name does the work."""
        ledger, world = self._ledger, self._ledger.world
        while True:
            await asyncio.sleep(self._retention.period)
            for store, servers in ((ledger.pool, world.pool[Seat]), (ledger.root, world.root[Server])):
                if self._me == min(servers, default=""):
                    try:
                        await self._sweep(store)
                    except AstraRayError as error:
                        log.warning("cannot trim the history: %s", error)

    async def _sweep(self, store: Store) -> None:
        keep, now = self._retention, time.time()
        if store is self._ledger.pool:
            await store.commit(forgettable(self._ledger.world, now - keep.lost_nodes), f"janitor@{self._me}")
        before = datetime.datetime.fromtimestamp(now - keep.ended_streams, datetime.UTC).isoformat()
        while await drop_ended_streams(store, before, keep.most_ended) == _AT_ONCE:
            pass
        seen, old = self._seen[store.etcd], 0
        seen.append((time.monotonic(), store.mirror.revision))
        while seen and seen[0][0] <= time.monotonic() - keep.revisions:
            _, old = seen.popleft()
        if old:
            await store.etcd.compact(old)
