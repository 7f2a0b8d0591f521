"""What app code can ask about the request that it serves, and how it labels a reply."""

from __future__ import annotations

import math
import threading
import uuid
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Request:
    id: str
    """The same on every attempt."""
    attempt: int = 1
    deadline: float = math.inf
    """When this attempt will be cancelled, on the clock of `time.time()`."""
    stop: threading.Event = field(default_factory=threading.Event, repr=False, compare=False)

    @property
    def cancelled(self) -> bool:
        """Whether the caller has left or time is up, so that nobody will read the result."""
        return self.stop.is_set()


@dataclass(frozen=True)
class Response:
    """A reply with the content type that HTTP callers should see."""

    body: Any
    content_type: str = "application/octet-stream"


current: ContextVar[Request] = ContextVar("astraray.request")


def request() -> Request:
    """Return the request that the entry point is serving. Under plain `python`, that is one that never ends."""
    return current.get(None) or Request(uuid.uuid4().hex)
