"""The gateway's figures for Prometheus."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator

from astraray import figures
from astraray.figures import Figure, Histogram


class Metrics:
    def __init__(self, apps: Callable[[], Container[str]] | None = None) -> None:
        """`apps` gives those that exist. The series of any other go."""
        self.in_flight = 0
        self.sources: list[figures.Source] = [self._figures]
        self._apps = apps
        self._took: dict[str, Histogram] = defaultdict(lambda: Histogram(figures.REQUEST_BOUNDS))
        self._retries: dict[str, int] = defaultdict(int)
        self._failures: Counter[tuple[str, str]] = Counter()

    def answered(self, app: str, seconds: float, attempts: int) -> None:
        self._took[app].add(seconds)
        if attempts > 1:
            self._retries[app] += attempts - 1

    def failed(self, app: str, code: str) -> None:
        self._failures[app, code] += 1

    def page(self) -> bytes:
        return figures.page(figure for source in self.sources for figure in source())

    def _figures(self) -> Iterator[Figure]:
        if self._apps:
            self._keep_only(self._apps())
        ended = {(app, "ok"): sum(took.counts) for app, took in self._took.items()} | self._failures
        retries = {app: self._retries[app] for app in self._took}
        yield Figure("gauge", "requests_in_flight", "Requests that have no answer yet", self.in_flight)
        yield Figure("counter", "requests", "Requests, by outcome", ended, "app code")
        yield Figure("counter", "retries", "Attempts after the first, of answered requests", retries, "app")
        yield Figure("histogram", "request_seconds", "Time to an answer", self._took, "app")

    def _keep_only(self, apps: Container[str]) -> None:
        for app in [app for app in self._took if app not in apps]:
            del self._took[app]
            self._retries.pop(app, None)
        for key in [key for key in self._failures if key[0] not in apps]:
            del self._failures[key]
