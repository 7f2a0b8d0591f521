"""One request's spans. Its router makes them all, so an attempt whose node vanished has its span too."""

import functools
import logging
import os
import time
from collections.abc import Callable
from typing import NamedTuple

from astraray.errors import AstraRayError, InvalidInput
from astraray.replies import Reply
from astraray.tracing.headers import TraceContext
from astraray.tracing.settings import Settings, read_settings

log = logging.getLogger(__name__)
_LAST_CHANCE = 2


class Span(NamedTuple):
    name: str
    context: TraceContext
    parent: str
    start: float
    end: float
    attributes: dict[str, str | int | float]
    error: str = ""
    kind: str = "INTERNAL"


class Tracer:
    def __init__(self, settings: Settings, export: Callable[[Span], None]) -> None:
        self._settings, self._export = settings, export

    def begin(self, app: str, caller: TraceContext | None) -> "Trace | None":
        if caller and self._settings.follows_caller and not caller.sampled:
            return None
        own = (caller or TraceContext(os.urandom(16).hex(), "", 0))._replace(span=_span_id(), flags=1)
        chosen = int(own.trace[-14:], 16) < self._settings.ratio * 16**14  # every router decides alike
        if chosen or (caller and self._settings.follows_caller):
            return Trace(app, own, caller.span if caller else "", self._export)
        return None


class Trace:
    def __init__(self, app: str, context: TraceContext, parent: str, export: Callable[[Span], None]) -> None:
        self._app, self._context, self._parent, self._export = app, context, parent, export
        self._start = time.time()
        self._attempts: dict[int, Span] = {}

    def sent(self, call: int, attempt: int, cluster: str, node: str) -> TraceContext:
        """Return the context for the app."""
        context = self._context._replace(span=_span_id())
        facts: dict[str, str | int | float] = {"attempt": attempt, "cluster": cluster, "node": node}
        self._attempts[call] = Span("attempt", context, self._context.span, time.time(), 0, facts, kind="CLIENT")
        return context

    def refused(self, call: int) -> None:
        del self._attempts[call]

    def answered(self, call: int, running: float, error: AstraRayError | None = None) -> None:
        span = self._attempts.pop(call)
        self._export(_ended(span._replace(attributes=span.attributes | {"running": running}), error))

    def end(self, request_id: str, outcome: Reply | AstraRayError | None) -> None:
        """`outcome` is None if the caller left."""
        for span in self._attempts.values():
            self._export(span._replace(end=time.time(), attributes=span.attributes | {"cancelled": True}))
        facts: dict[str, str | int | float] = {"app": self._app, "request_id": request_id}
        if outcome is None:
            facts["cancelled"] = True
        elif outcome.attempts:
            facts |= {name: getattr(outcome, name) for name in ("cluster", "attempts", "queued", "running")}
        span = Span(f"call {self._app}", self._context, self._parent, self._start, 0, facts, kind="SERVER")
        self._export(_ended(span, outcome if isinstance(outcome, AstraRayError) else None))


def _ended(span: Span, error: AstraRayError | None) -> Span:
    """Of an error it takes only the code, since the message may quote the request."""
    return span._replace(end=time.time(), error=error.code if error else "")


def _span_id() -> str:
    return os.urandom(8).hex()


_flushes: list[Callable[[float], None]] = []


@functools.cache
def tracer() -> Tracer | None:
    """Return this process's, if its variables name an endpoint. Wrong ones cost only the spans."""
    try:
        if not (settings := read_settings(os.environ)):
            return None
        from astraray.tracing.exporter import Exporter

        exporter = Exporter(settings)
    except (InvalidInput, OSError) as error:
        log.warning("no spans are sent: %s", error)
        return None
    _flushes.append(exporter.flush)
    return Tracer(settings, exporter.add)


def flush() -> None:
    """Send the spans that wait. This blocks, but not for long."""
    for flush_one in _flushes:
        flush_one(_LAST_CHANCE)
