"""How an app's clusters, its stable floor and its rollout's limits are shared out among the pools.

A pool keeps what it has. What is new, and what a pool has no room for, goes where there is room: to cheap nodes first.
"""

from collections.abc import Mapping
from typing import NamedTuple

from astraray_control.model.apps import Allotment, Allotted, App, Version
from astraray_control.store.state import Change
from astraray_proto.internal_pb2 import Summary

WRITTEN_OFF_AFTER = 300
"""A pool whose servers have been away for so long is taken to have lost its nodes too."""


class PoolView(NamedTuple):
    summary: Summary | None
    """The last that was heard."""
    away: float = 0
    """For how long its servers have not answered."""


def split(amount: int, weights: Mapping[str, int], *, capped: bool = True) -> dict[str, int]:
    """Share out in proportion, by largest remainders. With `capped`, nobody gets more than their weight."""
    total = sum(weights.values())
    amount = max(min(amount, total) if capped else amount, 0)
    shares = {name: amount * weight // total if total else 0 for name, weight in weights.items()}
    for name in sorted(weights, key=lambda name: -(amount * weights[name] % total)) if total else ():
        shares[name] += sum(shares.values()) < amount
    return shares


def allot(app: App, version: Version | None, pools: Mapping[str, PoolView]) -> list[Change]:
    """`pools` has every pool that has a server or has had a part of the app."""
    total = app.sizing.clusters if version else 0
    named = version.manifest.placement.pools if version else []
    floor = min(version.manifest.placement.min_stable, total) if version else 0
    surge, unavailable = app.rollout.surge(total), app.rollout.unavailable(total)
    if not total:
        allotments = dict.fromkeys(app.allotments, Allotment())
    elif len(pools) == 1 and (not named or pools.keys() <= set(named)):
        allotments = dict.fromkeys(pools, Allotment(total, floor, total + surge, max(total - unavailable, 0)))
    elif any(not view.away and (view.summary is None or view.summary.seq < app.seq) for view in pools.values()):
        return []
    else:
        allotments = _Sharing(app, pools, named).decide(total, floor, surge, unavailable)
    if app.allotted and allotments == app.allotments:
        return []
    parts = ", ".join(f"{part.clusters:,} in {pool}" for pool, part in allotments.items() if part.clusters)
    return [Change(app.name, Allotted(allotments), f"its clusters are {parts or 'none'}")]


class _Sharing:
    def __init__(self, app: App, pools: Mapping[str, PoolView], named: list[str]) -> None:
        self._app = app
        self._had = {pool: app.allotments.get(pool, Allotment()) for pool in sorted(pools)}
        self._seen: dict[str, Summary] = {}
        for pool, had in self._had.items():
            summary, away = pools[pool]
            if away >= WRITTEN_OFF_AFTER:
                self._seen[pool] = Summary()
            elif away:  # its clusters most likely serve, but it can change nothing
                count = min(had.clusters, summary.new + summary.old if summary else had.clusters)
                self._seen[pool] = Summary(new=count, new_ready=count, ready=count, stable=min(had.stable, count))
            else:
                self._seen[pool] = summary or Summary()
        self._up = [pool for pool in self._had if not pools[pool].away and (not named or pool in named)]
        self._allowed = [pool for pool in self._had if not named or pool in named]

    def decide(self, total: int, floor: int, surge: int, unavailable: int) -> dict[str, Allotment]:
        seen = self._seen
        stable = self._top_up(dict.fromkeys(seen, 0), floor, {pool: seen[pool].stable for pool in self._allowed})
        stable = self._top_up(stable, floor, {pool: seen[pool].stable_room for pool in self._up})
        clusters = self._clusters(total, stable, surge)
        most, fewest = self._limits(clusters, total, surge, unavailable)
        parts = {
            pool: Allotment(clusters[pool], min(stable[pool], clusters[pool]), most[pool], fewest[pool])
            for pool in seen
        }
        return {pool: part for pool, part in parts.items() if part != Allotment() or pool in self._app.allotments}

    def _top_up(self, counts: Mapping[str, int], total: int, room: Mapping[str, int]) -> dict[str, int]:
        more = split(total - sum(counts.values()), {pool: max(amount, 0) for pool, amount in room.items()})
        return {pool: count + more.get(pool, 0) for pool, count in counts.items()}

    def _clusters(self, total: int, stable: Mapping[str, int], surge: int) -> dict[str, int]:
        seen, up = self._seen, self._up
        # Old clusters make room for new ones as they go.
        held = {
            pool: it.new + it.old * (it.fits and not (it.stuck and self._elsewhere(pool))) for pool, it in seen.items()
        }
        cheap = {pool: held[pool] + seen[pool].cheap_room for pool in seen}
        whole = {pool: cheap[pool] + seen[pool].stable_room for pool in seen}
        counts = dict.fromkeys(seen, 0) | {
            pool: max(min(self._had[pool].clusters, whole[pool]), stable[pool]) for pool in self._allowed
        }
        counts = self._trim(counts, total, stable, surge)
        for limit in (held, cheap, whole):
            counts = self._top_up(counts, total, {pool: limit[pool] - counts[pool] for pool in up})
        if (unplaced := total - sum(counts.values())) > 0 and (able := [p for p in up if seen[p].fits] or up):
            # Somebody must want them, so that they are placed when room comes and `status` can say what they need.
            counts[max(able, key=lambda pool: self._had[pool].clusters - counts[pool])] += unplaced
        elif sum(counts.values()) == total and self._at_rest(counts):
            costly = {pool: seen[pool].costly - stable[pool] for pool in up if seen[pool].costly > stable[pool]}
            room = {pool: seen[pool].cheap_room for pool in up if pool not in costly}
            counts = self._top_up(counts, total + min(surge, sum(costly.values())), room)
        return counts

    def _elsewhere(self, pool: str) -> bool:
        return any(self._seen[other].cheap_room or self._seen[other].stable_room for other in self._up if other != pool)

    def _at_rest(self, counts: Mapping[str, int]) -> bool:
        return all(not it.old and it.new_ready == counts[pool] for pool, it in self._seen.items())

    def _trim(self, counts: dict[str, int], total: int, stable: Mapping[str, int], surge: int) -> dict[str, int]:
        """An excess is either the app's shrinking, or a move to cheap nodes that ends once the new clusters serve."""
        seen, excess = self._seen, sum(counts.values()) - total
        if self._app.allotted and 0 < excess <= surge and not any(it.old for it in seen.values()):
            excess = sum(min(seen[pool].new_ready, count) for pool, count in counts.items()) - total
            order = []
        else:
            order = [{pool: counts[pool] - max(seen[pool].new + seen[pool].old, stable[pool]) for pool in self._up}]
        order += [{pool: seen[pool].costly - stable[pool] for pool in self._up}, {}, {}]
        for at, spare in enumerate(order):
            spare = spare or {
                pool: counts[pool] - stable[pool] for pool in (self._up if at < len(order) - 1 else counts)
            }
            less = split(excess, {pool: max(min(amount, counts[pool]), 0) for pool, amount in spare.items()})
            counts = {pool: count - less.get(pool, 0) for pool, count in counts.items()}
            excess -= sum(less.values())
        return counts

    def _limits(
        self, clusters: Mapping[str, int], total: int, surge: int, unavailable: int
    ) -> tuple[dict[str, int], dict[str, int]]:
        seen = self._seen
        olds = {pool: it.old for pool, it in seen.items()}
        if not any(olds.values()):
            extra = split(total + surge - sum(clusters.values()), {p: clusters[p] for p in self._up}, capped=False)
            return {pool: count + extra.get(pool, 0) for pool, count in clusters.items()}, dict(clusters)
        # A summary may be a moment old. So a pool that grows keeps its ceiling, and others get only what is left.
        lacking = {pool: max(clusters[pool] - it.new, 0) for pool, it in seen.items()}
        most = {pool: it.new + it.old for pool, it in seen.items()}
        for pool, it in seen.items():
            if self._app.allotted and not it.stuck:
                most[pool] = max(most[pool], min(self._had[pool].most, most[pool] + lacking[pool]))
        room = {pool: seen[pool].new + seen[pool].old + lacking[pool] - most[pool] for pool in self._up}
        roomy = {pool: more for pool, more in room.items() if seen[pool].cheap_room or seen[pool].stable_room}
        most = self._top_up(most, total + surge, roomy)
        most = self._top_up(most, total + surge, {pool: more for pool, more in room.items() if pool not in roomy})
        spared = split(unavailable, {pool: min(olds[pool], clusters[pool]) for pool in seen})
        fewest = {pool: count - spared[pool] for pool, count in clusters.items()}
        # A pool that the app is leaving keeps old clusters for those that are not ready elsewhere.
        served = {pool: min(fewest[pool], it.ready) for pool, it in seen.items()}
        cover = self._top_up(served, total - unavailable, {pool: it.ready - fewest[pool] for pool, it in seen.items()})
        return most, {pool: max(fewest[pool], cover[pool]) for pool in seen}
