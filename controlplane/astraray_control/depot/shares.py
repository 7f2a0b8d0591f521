"""Dividing throttles among the nodes that are moving shards. No I/O."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from msgspec import Struct


class Crowding(Struct, frozen=True):
    """What one tracker's nodes want of one throttle, in one direction."""

    hungry: int
    """How many would take all that they could get."""
    calm: int
    used: float
    """By the calm ones."""

    @classmethod
    def of(cls, demands: Collection[float]) -> "Crowding":
        calm = [demand for demand in demands if demand < math.inf]
        return cls(len(demands) - len(calm), len(calm), sum(calm))

    def demands(self) -> list[float]:
        return [math.inf] * self.hungry + [self.used / max(self.calm, 1)] * self.calm


@dataclass(frozen=True)
class Share:
    rate: float = math.inf
    even: float = math.inf
    """What it would get if all were equally hungry."""


def members(limits: Collection[str], scopes: Mapping[str, Iterable[str]]) -> dict[str, list[str]]:
    """Return the nodes that each throttle covers."""
    covered = defaultdict(list)
    for node, own in scopes.items():
        for scope in own:
            if scope in limits:
                covered[scope].append(node)
    return covered


def share_out(
    limits: Mapping[str, float],
    covered: Mapping[str, list[str]],
    demands: Mapping[str, float],
    elsewhere: Iterable[Mapping[str, Crowding]] = (),
) -> dict[str, Share]:
    """Return max-min fair rates whose sum is within every limit, with room left for other trackers' nodes."""
    shares = dict.fromkeys(demands, Share())
    others: dict[str, list[float]] = defaultdict(list)
    for tracker in elsewhere:
        for scope, crowding in tracker.items():
            others[scope] += crowding.demands()
    # The tightest go first, so that what they keep their nodes from using goes to others.
    for scope in sorted(covered, key=lambda scope: limits[scope] / (len(covered[scope]) + len(others[scope]))):
        wants = {node: min(demands[node], shares[node].rate) for node in covered[scope]}
        everyone = sorted([*wants.values(), *others[scope]])
        level, spare = _fill(limits[scope], everyone)
        even = limits[scope] / len(everyone)
        for node, want in wants.items():
            shares[node] = Share(min(shares[node].rate, min(want, level) + spare), min(shares[node].even, even))
    return shares


def _fill(limit: float, wants: list[float]) -> tuple[float, float]:
    """Return the most that anyone gets, and what is left over for each if all are content."""
    for at, want in enumerate(wants):
        if want * (len(wants) - at) > limit:
            return limit / (len(wants) - at), 0
        limit = max(limit - want, 0)
    return math.inf, limit / len(wants)
