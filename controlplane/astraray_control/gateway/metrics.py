"""The gateway's figures for Prometheus. They are plain numbers until scraped: its own types take a lock each time."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)


class _Answers:
    def __init__(self) -> None:
        self.buckets = [0] * (len(_BUCKETS) + 1)
        self.seconds = 0.0
        self.retries = 0


class Metrics(Collector):
    def __init__(self) -> None:
        self.in_flight = 0
        self._answers: dict[str, _Answers] = defaultdict(_Answers)
        self._failures: Counter[tuple[str, str]] = Counter()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def answered(self, app: str, seconds: float, attempts: int) -> None:
        answers = self._answers[app]
        answers.buckets[bisect.bisect_left(_BUCKETS, seconds)] += 1
        answers.seconds += seconds
        answers.retries += attempts - 1

    def failed(self, app: str, code: str) -> None:
        self._failures[app, code] += 1

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        ended = CounterMetricFamily("astraray_requests", "Requests, by outcome", labels=["app", "code"])
        retried = CounterMetricFamily(
            "astraray_retries", "Attempts after the first, of answered requests", labels=["app"]
        )
        took = HistogramMetricFamily("astraray_request_seconds", "Time to an answer", labels=["app"])
        for app, answers in self._answers.items():
            ended.add_metric([app, "ok"], sum(answers.buckets))
            retried.add_metric([app], answers.retries)
            bounds = [*map(str, _BUCKETS), "+Inf"]
            took.add_metric(
                [app], list(zip(bounds, itertools.accumulate(answers.buckets), strict=True)), answers.seconds
            )
        for labels, count in self._failures.items():
            ended.add_metric(labels, count)
        yield GaugeMetricFamily("astraray_requests_in_flight", "Requests that have no answer yet", self.in_flight)
        yield from (ended, retried, took)
