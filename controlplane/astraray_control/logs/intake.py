"""Whose lines a server takes, and how fast. It does no I/O."""

import math
from collections import OrderedDict
from typing import NamedTuple

from astraray.errors import InvalidInput, PermissionDenied
from astraray.logs import LogLine, harmless
from astraray_control.model.clusters import Claim
from astraray_control.model.nodes import app_of
from astraray_control.store.state import State
from astraray_proto.logs_pb2 import LogBatch

MAX_BATCH_LINES, MAX_BATCH_BYTES = 2000, 2**18
_RELEASED_KEPT = 5000
_SHARE_OF_SERVER = 0.15
_CALL_SECONDS, _LINE_SECONDS, _BYTE_SECONDS = 1e-3, 8e-6, 1e-8
_CREDIT, _HORIZON = 1, 30


class Holder(NamedTuple):
    node: str
    cluster: str
    version: int


class Holders:
    """Which node holds each claim. A claim's last lines may come after its release, so the latest are remembered."""

    def __init__(self, pool: State) -> None:
        self._claims = pool[Claim]
        self._released: OrderedDict[str, Holder] = OrderedDict()
        pool.observe(Claim, self._on_claim)

    def check(self, batch: LogBatch, node: str) -> Holder:
        holder = self._claims.get(batch.claim) or self._released.get(batch.claim)
        if not holder or holder.node != node:
            raise PermissionDenied(f"{node} holds no claim {batch.claim[:80]!r}")
        if len(batch.lines) > MAX_BATCH_LINES or batch.ByteSize() > MAX_BATCH_BYTES:
            raise InvalidInput(f"a batch of logs holds at most {MAX_BATCH_LINES:,} lines and {MAX_BATCH_BYTES:,} bytes")
        return Holder(holder.node, holder.cluster, holder.version)

    def _on_claim(self, old: Claim | None, new: Claim | None) -> None:
        if old and not new:
            self._released[old.id] = Holder(old.node, old.cluster, old.version)
            if len(self._released) > _RELEASED_KEPT:
                self._released.popitem(last=False)


def lines_of(batch: LogBatch, holder: Holder, now: float) -> list[LogLine]:
    """Return a batch's lines as they are kept. A node is not trusted to clean them, nor to say whose they are."""
    origin = holder.version, holder.cluster, batch.claim, holder.node
    return [
        LogLine(
            it.time if 0 < it.time < now else now,
            *origin,
            harmless(it.source, 100),
            it.stream if it.stream in ("stdout", "stderr", "fleet") else "raw",
            harmless(it.request_id, 128),
            harmless(it.text),
            it.dropped,
        )
        for it in batch.lines
    ]


class Pacing:
    """Logs get a fixed share of a server's time, and the apps that are writing get equal parts of that.

    Each batch books its cost at the end of its app's queue, and its claim waits until then. So the more claims write,
    the larger and rarer their batches, and only an app's own lines are delayed by its chatter.
    """

    def __init__(self) -> None:
        self._booked_until: dict[str, float] = {}
        self._swept = -math.inf

    def book(self, batch: LogBatch, now: float) -> tuple[bool, float]:
        """Return whether to take the batch, and for how many seconds its claim should then wait."""
        if now > self._swept + 1:
            self._booked_until = {app: at for app, at in self._booked_until.items() if at > now - _CREDIT}
            self._swept = now
        app = app_of(batch.claim)
        start = self._booked_until[app] = max(self._booked_until.get(app, -math.inf), now - _CREDIT)
        if start > now + _HORIZON:
            return False, _HORIZON
        cost = _CALL_SECONDS + _LINE_SECONDS * len(batch.lines) + _BYTE_SECONDS * batch.ByteSize()
        end = self._booked_until[app] = start + cost * len(self._booked_until) / _SHARE_OF_SERVER
        return True, max(end - now, 0)
