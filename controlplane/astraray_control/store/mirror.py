"""A live copy of the state keys of one etcd: a paged list, then a watch, then a new list after a compaction."""

import asyncio
import contextlib
import logging
import operator
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from astraray.errors import AstraRayError, Unavailable
from astraray_control.store.etcd import Etcd
from astraray_control.store.formats import Superseded
from astraray_control.store.state import EVENTS, ROOT, State

log = logging.getLogger(__name__)
_EVENTS = EVENTS.encode()
_RECORD = operator.attrgetter("kv")
_RECENT = 10_000
_REVISION = "revision"


class Mirror:
    """One watch feeds all the states, so no reader ever sees half a transaction."""

    def __init__(self, etcd: Etcd, states: Sequence[State], beside: "Mirror | None" = None) -> None:
        """It wakes the watchers of the mirror `beside` it too, so a reader of two etcds waits in one place."""
        self._etcd = etcd
        self._states = states
        self._watchers: dict[str, set[asyncio.Event]] = beside._watchers if beside else defaultdict(set)
        self.recent: deque[tuple[int, bytes, bytes]] = deque(maxlen=_RECENT)
        """The revision, key and value of the latest events."""
        self.revision = 0
        self.marks: dict[bytes, bytes] = {}
        """Keys that say which store this is, with their values. `run` raises `Superseded` if one changes."""
        self.synced = asyncio.Event()

    @contextlib.contextmanager
    def watching(self, *topics: str) -> Iterator[asyncio.Event]:
        """Yield an event that is set now, and again on each change under a topic: a kind, or an entity's own."""
        changed = asyncio.Event()
        changed.set()
        for topic in topics:
            self._watchers[topic].add(changed)
        try:
            yield changed
        finally:
            for topic in topics:
                self._watchers[topic].discard(changed)
                if not self._watchers[topic]:
                    del self._watchers[topic]

    async def next(self, changed: asyncio.Event, timeout: float | None = None) -> bool:
        """Wait for a change or the timeout, and then until the mirror is in sync. Return whether there was one."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await changed.wait()
        await self.synced.wait()
        woken = changed.is_set()
        changed.clear()
        return woken

    async def reach(self, revision: int, timeout: float = 5) -> None:
        if self.revision >= revision:
            return
        try:
            with self.watching(_REVISION) as changed:
                async with asyncio.timeout(timeout):
                    while self.revision < revision:
                        await self.next(changed)
        except TimeoutError:
            raise Unavailable("this server's copy of etcd lags behind; try again") from None

    async def run(self) -> None:
        listed = False
        while True:
            try:
                if not listed:
                    await self._list()
                    listed = True
                listed = await self._follow()
            except AstraRayError as error:
                if self.synced.is_set():
                    log.warning("%s", error)
            self.synced.clear()
            await asyncio.sleep(0.1)

    async def _list(self) -> None:
        marked = list(self.marks)  # one that comes meanwhile may be newer than this list
        _, revision = await self._etcd.get(ROOT)
        records = {record.key: record async for record in self._etcd.scan(ROOT, revision, skip=EVENTS)}
        self._check((key, records.get(key)) for key in marked)
        for state in self._states:
            for ref in [ref for ref in state.refs() if state.key(*ref).encode() not in records]:
                state.set(*ref, None)
        for key, record in records.items():
            self._take(key, record.value, record.mod_revision, set())
        self.revision = revision

    async def _follow(self) -> bool:
        """Apply changes until the watch ends. Return whether it can go on from where it stopped."""
        async with contextlib.aclosing(self._etcd.watch(ROOT, self.revision)) as replies:
            async for reply in replies:
                if reply.compact_revision or (reply.created and reply.header.revision < self.revision):
                    log.info("etcd no longer has revision %d; listing it again", self.revision)
                    return False
                if reply.canceled:
                    break
                if reply.created:
                    self._check([(key, (await self._etcd.get(key.decode()))[0]) for key in list(self.marks)])
                    self.synced.set()
                    self.wake(list(self._watchers))
                topics = {_REVISION}
                records = [(record.key, record) for record in map(_RECORD, reply.events)]
                self._check(it for it in records if it[0] in self.marks)
                for key, record in records:
                    if key.startswith(_EVENTS):
                        self.recent.append((record.mod_revision, key, record.value))
                    else:
                        self._take(key, record.value if record.version else None, record.mod_revision, topics)
                if reply.events:
                    self.revision = record.mod_revision
                self.wake(topics)
        return True

    def _check(self, records: Iterable[tuple[bytes, Any]]) -> None:
        """This comes before anything is applied, since an emptied store would tell every node to stop its work."""
        if any(not record or record.value != self.marks[key] for key, record in records):
            self.synced.clear()
            raise Superseded

    def _take(self, raw_key: bytes, value: bytes | None, revision: int, topics: set[str]) -> None:
        key = raw_key.decode(errors="replace")
        for state in self._states:
            if ref := state.locate(key):
                try:
                    new = None if value is None else msgspec.json.decode(value, type=ref[0])
                except (msgspec.DecodeError, UnicodeDecodeError, AstraRayError) as error:
                    log.error("ignoring the unreadable value of %s (%s); run `astraray admin verify`", key, error)
                    return
                if new:
                    new.share_memory(state[ref[0]].get(ref[1]))
                if known := state.set(*ref, new, revision) or new:
                    topics.add(known.kind)
                    topics.update((new or known).topics())
                return

    def wake(self, topics: Iterable[str]) -> None:
        for topic in topics:
            for changed in self._watchers.get(topic, ()):
                changed.set()
