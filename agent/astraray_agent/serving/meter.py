"""A cluster's measure of itself, and the weight that follows from it. No clock and no I/O."""

import math
from collections import deque
from dataclasses import dataclass

from astraray.links import TICK

_WINDOW = round(1 / TICK)
_SERVICE_MEMORY = 10
"""Seconds after which a measured request counts for 1/e."""
_FAILURE_STEP = 0.2
"""How much of the share of failures the latest run decides."""
_FAILURE_MEMORY = 120
"""Seconds in which that share fades to 1/e by itself, so that a shunned cluster is tried again."""
_RAMP_SECONDS = 5
_RAMP_START = 0.25


@dataclass(frozen=True)
class Usage:
    """Of a whole cluster, its workers included."""

    cores: float = 1
    busy: float | None = None
    """None where CPU time says nothing, as on a GPU."""


def measured_weight(slots: int, service: float, running: float, queued: float) -> float:
    """The service rate, a little more for headroom, and less for a backlog."""
    idle_percent = 100 * max(1 - running / slots, 0)
    backlog = running / (running + queued) if running and queued else 1
    return slots / service * math.log(20 + idle_percent) * backlog


def utilization_weight(usage: Usage, slots: int, running: float, queued: float) -> float:
    """`cores * log(remaining utilisation) * utilisation / concurrency`, with units that make it well-defined.

    Remaining utilisation is in percent and at least 2, so a saturated cluster keeps a small weight. Utilisation over
    concurrency is the cores that each request gets; an idle cluster would give one slot's share. Where CPU time says
    nothing, busy slots stand for busy cores.
    """
    busy = min(usage.cores * running / slots if usage.busy is None else usage.busy, usage.cores)
    remaining = max(100 * (1 - busy / usage.cores), 2)
    each = busy / (running + queued) if running >= 0.5 else usage.cores / slots
    return usage.cores * math.log(remaining) * max(each, 0.01)


class Meter:
    def __init__(self, policy: str, slots: int) -> None:
        self._policy = policy
        self._slots = slots
        self._samples: deque[tuple[int, int]] = deque([(0, 0)], _WINDOW)
        self._seconds = self._served = 0.0
        self._failure_share = 0.0
        self._age = 0.0
        self.usage = Usage()

    def note(self, seconds: float, *, ok: bool) -> None:
        """Count a run that ended. Only a success says how fast the cluster is, so failing fast earns nothing."""
        self._failure_share += _FAILURE_STEP * ((not ok) - self._failure_share)
        if ok:
            self._served += 1
            self._seconds += seconds

    def tick(self, running: int, queued: int) -> None:
        self._samples.append((running, queued))
        self._age += TICK
        if self._served > 1:  # an idle cluster keeps its last estimate, with the weight of one request
            fading = math.exp(-TICK / _SERVICE_MEMORY)
            self._seconds, self._served = self._seconds * fading, self._served * fading
        self._failure_share *= math.exp(-TICK / _FAILURE_MEMORY)

    @property
    def running(self) -> float:
        """On average over the last second."""
        return sum(running for running, _ in self._samples) / len(self._samples)

    @property
    def service(self) -> float:
        return self._seconds / self._served if self._served else 0

    @property
    def capacity(self) -> float:
        """Zero until there is something to go by."""
        queued = self._samples[-1][1]
        if self._policy == "static":
            return self.usage.cores
        if self._policy == "utilization":
            return utilization_weight(self.usage, self._slots, self.running, queued)
        return measured_weight(self._slots, self.service, self.running, queued) if self.service else 0

    @property
    def failing(self) -> bool:
        """Six failures in a row make it so. An app with many bad inputs seldom gets there."""
        return self._failure_share > 0.7

    @property
    def factor(self) -> float:
        if self._policy == "static":
            return 1
        ramp = min(_RAMP_START + (1 - _RAMP_START) * self._age / _RAMP_SECONDS, 1)
        return ramp * (1 - self._failure_share) ** 2
