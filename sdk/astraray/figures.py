"""What a daemon tells Prometheus, as plain values.

Prometheus's own types take a lock at each change, and its library costs an agent a megabyte. So parts count in plain
numbers, a source describes them when it is asked, and the library is loaded only to write the page.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from prometheus_client import Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
REQUEST_BOUNDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, value: float, times: int = 1) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += times
        self.total += value * times


@dataclass(frozen=True)
class Figure:
    """One metric. A label never holds what a caller chose, nor the name of a node, a cluster or a request."""

    kind: Literal["counter", "gauge", "histogram"]
    name: str
    """Without `astraray_`, and a counter's without `_total`."""
    meaning: str
    values: float | Mapping[Any, float] | Mapping[Any, Histogram]
    """By the value of the one label, or by a tuple of the values of several."""
    labels: str = ""
    """Their names, with spaces between."""


Source = Callable[[], Iterable[Figure]]


def readiness(ready: bool) -> Figure:
    return Figure("gauge", "ready", "Whether /readyz says that it is ready", ready)


def page(figures: Iterable[Figure]) -> bytes:
    """Write the figures, and those of this process, in Prometheus's text format."""
    from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
    from prometheus_client.registry import Collector

    class Scrape(Collector):
        def collect(self) -> Iterator["Metric"]:
            return map(_family, [_release(), *figures])

    registry = CollectorRegistry()
    registry.register(Scrape())
    ProcessCollector(registry=registry)
    return generate_latest(registry)


@functools.cache
def _release() -> Figure:
    from importlib import metadata

    return Figure("gauge", "build_info", "The release that it runs", {metadata.version("astra-ray"): 1}, "release")


def _family(figure: Figure) -> "Metric":
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

    kinds = {"counter": CounterMetricFamily, "gauge": GaugeMetricFamily, "histogram": HistogramMetricFamily}
    family: Any = kinds[figure.kind](f"astraray_{figure.name}", figure.meaning, labels=figure.labels.split())
    values = figure.values if isinstance(figure.values, Mapping) else {(): figure.values}
    for key, value in values.items():
        labels = key if isinstance(key, tuple) else (key,)
        if isinstance(value, Histogram):
            bounds = [*(str(float(bound)) for bound in value.bounds), "+Inf"]
            family.add_metric(labels, list(zip(bounds, itertools.accumulate(value.counts), strict=True)), value.total)
        else:
            family.add_metric(labels, value)
    return family  # type: ignore[no-any-return]
