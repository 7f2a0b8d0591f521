"""Every app's load at three resolutions, in 23 KiB an app. No clock and no I/O."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from astraray.traffic import Tally
from astraray_proto.trends_pb2 import Traffic, Trend, TrendPoint

STEPS = (5, 60, 720)
POINTS = 120
_COLUMNS = ("time", "answered", "failed", "p50", "p99", "demand", "ready", "wanted")
_WIDTH = len(_COLUMNS)


class Levels(NamedTuple):
    demand: float = 0
    ready: float = 0
    wanted: float = 0


class Series:
    """One app's, at one resolution."""

    def __init__(self, step: int) -> None:
        self._step = step
        self._rows = array("d")
        self._begin()

    def _begin(self) -> None:
        self._tally, self._sums, self._seconds, self._until = Tally(), [0.0] * len(Levels()), 0.0, 0.0

    def add(self, start: float, end: float, tally: Tally, levels: Levels) -> None:
        self._tally.add(tally)
        self._sums = [total + level * (end - start) for total, level in zip(self._sums, levels, strict=True)]
        self._seconds, self._until = self._seconds + end - start, end
        if start // self._step != end // self._step:
            self._keep(self._rows + array("d", self._filling()))
            self._begin()

    def inherit(self, trend: Trend) -> None:
        """Take what another server knows of the time before ours."""
        ours = self._rows[0] - self._step / 2 if self._rows else float("inf")
        closed = trend.points[:-1] if self._step > STEPS[0] else trend.points
        older = (getattr(point, column) for point in closed if point.time < ours for column in _COLUMNS)
        self._keep(array("d", older) + self._rows)

    def points(self) -> Iterator[TrendPoint]:
        rows = (self._rows + array("d", self._filling()))[-POINTS * _WIDTH :]
        for at in range(0, len(rows), _WIDTH):
            yield TrendPoint(**dict(zip(_COLUMNS, rows[at : at + _WIDTH], strict=True)))

    def _keep(self, rows: "array[float]") -> None:
        self._rows = rows[-POINTS * _WIDTH :]

    def _filling(self) -> list[float]:
        if not (seconds := self._seconds):
            return []
        tally = self._tally
        rates = sum(tally.answered.values()) / seconds, tally.failed / seconds
        return [self._until, *rates, tally.percentile(0.5), tally.percentile(0.99), *(s / seconds for s in self._sums)]


class Trends:
    def __init__(self, now: float) -> None:
        self._since = now
        self._heard: dict[str, Tally] = defaultdict(Tally)
        self._apps: dict[str, dict[int, Series]] = defaultdict(lambda: {step: Series(step) for step in STEPS})

    def hear(self, app: str, traffic: Tally | Traffic) -> None:
        self._heard[app].add(traffic)

    def is_due(self, now: float) -> bool:
        return now // STEPS[0] != self._since // STEPS[0]

    def close(self, now: float, apps: Mapping[str, Levels]) -> None:
        """End the shortest step. Apps that are not named are forgotten."""
        for app in self._apps.keys() - apps.keys():
            del self._apps[app]
        if now > self._since:  # a clock may be set back
            for app, levels in apps.items():
                for series in self._apps[app].values():
                    series.add(self._since, now, self._heard[app], levels)
        self._since = now
        self._heard.clear()

    def inherit(self, trend: Trend) -> None:
        if trend.step in STEPS:
            self._apps[trend.app][trend.step].inherit(trend)

    def of(self, app: str, step: int) -> Trend:
        return Trend(app=app, step=step, points=self._apps[app][step].points() if app in self._apps else ())

    def all(self) -> Iterator[Trend]:
        return (self.of(app, step) for app in list(self._apps) for step in STEPS)
