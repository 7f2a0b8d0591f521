"""Tasks and actors inherit the request that called them, so that their output and their spans belong to it."""

from __future__ import annotations

import functools

from astraray import context


def bequeath() -> bytes:
    if not (serving := context.current.get(None)):
        return b""
    it = serving()
    return f"{it.id}\n{it.attempt}\n{it.deadline}\n{it.traceparent}\n{it.tracestate}".encode()


def inherit(note: bytes) -> None:
    context.current.set(functools.partial(_request, note) if note else None)


@functools.lru_cache(16)
def _request(note: bytes) -> context.Request:
    id, attempt, deadline, traceparent, tracestate = note.decode().split("\n")
    return context.Request(id, int(attempt), float(deadline), traceparent, tracestate)
