"""A count of ended attempts that can be added up across clusters, and still tells percentiles."""

import math
from collections import defaultdict
from collections.abc import Iterator

from astraray_proto.trends_pb2 import Traffic

_SHORTEST = 1e-5
_PER_DOUBLING = 8
_LAST = 255
"""Bucket n begins at `_SHORTEST * 2 ** (n / _PER_DOUBLING)` seconds, so the last begins at 11 hours."""


class Tally:
    __slots__ = ("answered", "failed")

    def __init__(self) -> None:
        self.answered: dict[int, int] = defaultdict(int)
        self.failed = 0

    def __bool__(self) -> bool:
        return bool(self.answered or self.failed)

    def note(self, seconds: float) -> None:
        """Count an answer."""
        self.answered[int(_PER_DOUBLING * math.log2(seconds / _SHORTEST)) if seconds > _SHORTEST else 0] += 1

    def add(self, other: "Tally | Traffic") -> None:
        self.failed += other.failed
        for bucket, count in other.answered.items():
            self.answered[min(bucket, _LAST)] += count

    def take(self) -> Traffic:
        """Return the count, and begin again."""
        traffic = Traffic(answered=self.answered, failed=self.failed)
        self.answered.clear()
        self.failed = 0
        return traffic

    def times(self) -> Iterator[tuple[float, int]]:
        """Seconds, within 5 %, each with how many answers took that long. The shortest come first."""
        for bucket, count in sorted(self.answered.items()):
            yield _SHORTEST * math.pow(2, (bucket + 0.5) / _PER_DOUBLING), count

    def percentile(self, share: float) -> float:
        """In seconds. Zero if nothing was answered."""
        left = share * sum(self.answered.values())
        for seconds, count in self.times():
            if (left := left - count) <= 0:
                return seconds
        return 0
