"""How `auto` finds the fastest of the engines that agree with the reference."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from astraray.infer.engine import Session, reason
from astraray.infer.tensors import Arrays, describe, difference

K = TypeVar("K")

_TURN = 0.05
"""Seconds for which one engine runs before the next does. Short turns spread a neighbour's noise over all."""
_MIN_ROUNDS, _MAX_ROUNDS, _ENOUGH_SECONDS = 3, 15, 5


@dataclass(frozen=True)
class Trial:
    engine: str
    device: str
    seconds: float | None = None
    """For one run of the example."""
    difference: float | None = None
    """From the reference, on the scale of the tolerance."""
    problem: str = ""
    """Why it was left out."""

    def __str__(self) -> str:
        found = self.problem if self.seconds is None else f"{self.seconds * 1000:.3g} ms"
        return f"{self.engine} on {self.device}: {found}"


def compare(session: Session, example: Arrays, expected: Arrays, tolerance: float) -> tuple[float | None, str]:
    """Return how far an engine's results are from the reference's, and what is wrong with them if anything."""
    if session.inputs.keys() != example.keys():
        return None, f"it takes {describe(session.inputs)}, and the reference takes {describe(example)}"
    try:
        results = session.run(example)
    except Exception as error:
        return None, reason(error)
    if describe(dict(sorted(results.items()))) != describe(dict(sorted(expected.items()))):
        return None, f"it gives {describe(results)}, and the reference gives {describe(expected)}"
    found = difference(expected, results)
    if found == math.inf:
        return None, "its results differ from the reference's in whole numbers, infinities or NaNs"
    if found > tolerance:
        return found, f"its results differ from the reference's by {found:.2g}, over the tolerance of {tolerance:g}"
    return found, ""


def stopwatch(session: Session, example: Arrays, *, all_cpu: bool) -> float:
    """Time one run. If it is all this process's computing, its CPU time is a bound that neighbours do not inflate."""
    began, used = time.perf_counter(), time.process_time()
    session.run(example)
    seconds = time.perf_counter() - began
    return min(seconds, time.process_time() - used or seconds) if all_cpu else seconds


def race(timers: Mapping[K, Callable[[], float]]) -> dict[K, float]:
    """Time each in turns, until the fastest is plain or time is up."""
    turns: dict[K, list[float]] = {key: [] for key in timers}
    racing, spent = list(timers), 0.0
    for done in range(1, _MAX_ROUNDS + 1):
        for key in racing:
            times: list[float] = []
            while sum(times) < _TURN and len(times) < 100:
                times.append(timers[key]())
            turns[key].append(_pace(times))
            spent += sum(times)
        if done >= _MIN_ROUNDS:
            racing = _in_contention(turns)[:: -1 if done % 2 else 1]
            if len(racing) < 2 or spent > _ENOUGH_SECONDS:
                break
    return {key: _pace(times) for key, times in turns.items()}


def _in_contention(turns: Mapping[K, Sequence[float]]) -> list[K]:
    """One drops out when even its best turn is far behind the leader's pace."""
    leader = min(map(_pace, turns.values()), default=0)
    return [key for key, times in turns.items() if min(times) < 1.6 * leader]


def _pace(times: Sequence[float]) -> float:
    """The lower quartile, since noise only ever adds time."""
    return sorted(times)[len(times) // 4]
