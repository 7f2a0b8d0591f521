"""What the gateway's HTTP and gRPC doors share: who may call, the routers, and the metrics."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from astraray import values
from astraray.credentials import token_hash
from astraray.errors import AppError, AstraRayError, InvalidInput, Overloaded, Unauthenticated, Unavailable
from astraray.routing.tables import Routers

MAX_BYTES_HELD = 2 * 2**30
MAX_CALLS = 50_000
_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Outcome(NamedTuple):
    body: bytes
    is_json: bool
    content_type: str
    cluster: str
    attempts: int


class Calls:
    def __init__(self, routers: Routers) -> None:
        self._routers = routers
        self._bytes = 0
        self.open = 0
        self.leaving = False
        self.metrics = CollectorRegistry()
        ProcessCollector(registry=self.metrics)
        own: dict[str, Any] = {"namespace": "astraray", "registry": self.metrics}
        Gauge("requests_in_flight", "Requests that have no answer yet", **own).set_function(lambda: self.open)
        self._ended = functools.cache(Counter("requests", "Requests, by outcome", ["app", "code"], **own).labels)
        self._retried = Counter("retries", "Attempts after the first, of answered requests", ["app"], **own).labels
        self._took = functools.cache(
            Histogram("request_seconds", "Time to an answer", ["app"], buckets=_BUCKETS, **own).labels
        )

    @property
    def ready(self) -> bool:
        return bool(self._routers.table.callers) and not self.leaving

    def authenticate(self, token: str) -> None:
        if not self._routers.table.callers:
            raise Unavailable("this gateway has not reached a server yet")
        if token_hash(token) not in self._routers.table.callers:
            raise Unauthenticated("the fleet does not know this token")

    @contextlib.contextmanager
    def room_for(self, size: int) -> Iterator[None]:
        if self.open >= MAX_CALLS or self._bytes + size > MAX_BYTES_HELD:
            raise Overloaded(f"this gateway is at its limit of {MAX_CALLS:,} requests or 2 GiB in flight")
        self.open, self._bytes = self.open + 1, self._bytes + size
        try:
            yield
        finally:
            self.open, self._bytes = self.open - 1, self._bytes - size

    async def call(self, app: str, value: Any, request_id: str, deadline: float | None, priority: str) -> Outcome:
        router = self._routers.router(app)  # first, so that only real apps become labels
        start, code = time.monotonic(), "cancelled"
        try:
            reply, content_type, cluster, attempts = await router.call(
                values.pack(value), request_id, deadline, priority
            )
            outcome = Outcome(*_rendered(reply, content_type), cluster, attempts)
            code = "ok"
        except AstraRayError as error:
            code = error.code
            raise
        finally:
            self._ended(app, code).inc()
        self._took(app).observe(time.monotonic() - start)
        if attempts > 1:
            self._retried(app).inc(attempts - 1)
        return outcome


def _rendered(reply: bytes, content_type: str) -> tuple[bytes, bool, str]:
    """Bytes go as they are, and so does text that the app has labelled. All else is JSON."""
    try:
        value = values.unpack(reply)
        if isinstance(value, str) and content_type:
            value = value.encode()
        if isinstance(value, bytes):
            return value, False, content_type or "application/octet-stream"
        return values.to_json(value).encode(), True, content_type or "application/json"
    except InvalidInput as error:
        raise AppError(f"the entry point's reply cannot be sent: {error}", type="ValueError") from None
