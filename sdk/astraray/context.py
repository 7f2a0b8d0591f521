"""What app code can ask about its models and the request that it serves, and how it labels a reply."""

from __future__ import annotations

import json
import math
import os
import sys
import threading
import uuid
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from astraray.errors import NotFound

MODELS_VARIABLE = "ASTRARAY_MODELS"
"""Where a fleet, or the check before a deploy, has put each model, as JSON."""


@dataclass(frozen=True)
class Request:
    id: str
    """The same on every attempt."""
    attempt: int = 1
    deadline: float = math.inf
    """When this attempt will be cancelled, on the clock of `time.time()`."""
    traceparent: str = ""
    """With `tracestate`, the W3C trace context under which the app's own spans belong. Empty if there is no trace."""
    tracestate: str = ""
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


current: ContextVar[Callable[[], Request] | None] = ContextVar("astraray.request")
"""A function, so that a call that never asks does not pay for making one."""


def request() -> Request:
    """Return the request that this code is serving. Under plain `python`, that is one that never ends."""
    return serving() if (serving := current.get(None)) else Request(uuid.uuid4().hex)


def model_path(name: str) -> Path:
    """Return the file or folder of one of the manifest's `[models]`. Treat it as read-only.

    Under plain `python` this reads the nearest astraray.toml, and fetches the model if the cache lacks it.
    """
    if MODELS_VARIABLE not in os.environ:
        from astraray.models.standalone import find_model

        return find_model(name, Path(sys._getframe(1).f_code.co_filename))
    paths = json.loads(os.environ[MODELS_VARIABLE])
    if name not in paths:
        raise no_such_model(name, list(paths))
    return Path(paths[name])


def no_such_model(name: str, known: list[str]) -> NotFound:
    return NotFound(f"astraray.toml has no model {name!r} under [models]; it has {', '.join(known) or 'none'}")
