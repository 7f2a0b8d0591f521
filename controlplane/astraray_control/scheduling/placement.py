"""Choosing nodes, at a cost that follows what is placed and not the size of the pool.

Nodes are taken from the best tier that has room: cheap before stable, fast GPUs before slow ones, and no GPU where
none is needed. Within a tier a few are drawn at random, and the best of those wins.
"""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Literal, NamedTuple

from astraray.manifest import HEAD, Manifest, Resources, Shape
from astraray_control.indexes.bag import Bag
from astraray_control.indexes.vacancies import Selector, Shelf, Vacancies, matches, shelf_of
from astraray_control.model.nodes import Node, ShareTaken

Policy = Literal["cheap only", "cheap first", "stable first", "stable only"]
_FEW = 32
"""Up to this many nodes are all compared. So many are also drawn for an app that is small."""
_DRAWN = 2
_REDRAWS = 8
_SMALL_APP = 256
_SLICED_FROM = 256
_NO_LABELS: Mapping[str, str] = {}


@dataclass(frozen=True, eq=False)
class Need:
    role: str
    shape: Shape
    share: Resources
    selector: Selector
    platform: str
    runtime: str

    def allows(self, shelf: Shelf) -> bool:
        """Whether it could ever run there."""
        suits = shelf.platform == self.platform and self.shape.speed_on(shelf.gpu_type, shelf.gpu_speed) > 0
        return suits and shelf.capacity.covers(self.share)


def needs_by_role(manifest: Manifest, platform: str, runtime: str = "") -> dict[str, Need]:
    needs = {}
    for role in (HEAD, *manifest.workers):
        shape = manifest.shape(role)
        selector = tuple(sorted((manifest.placement.labels | shape.labels).items()))
        needs[role] = Need(role, shape, shape.needs, selector, platform, runtime)
    return needs


def roles_of(counts: Mapping[str, int]) -> list[str]:
    return [HEAD, *(group for group, count in counts.items() for _ in range(count))]


@dataclass(frozen=True)
class Leanings:
    """What makes one node with room better than another, for one version of one app."""

    silent: Collection[str] = ()
    now: float = 0
    shunned: str = ""
    members: int = 0
    """Of all its clusters, once they are there."""
    on_node: Mapping[str, int] = field(default_factory=dict)
    domains: Mapping[tuple[int, str, str | None], int] = field(default_factory=dict)
    version: int = 0
    turf: tuple[int, int] = (0, 1)
    """This server's place among its pool's servers, and their number."""


class Spot(NamedTuple):
    node: Node
    taken: ShareTaken


class _Tier:
    def __init__(self, shelves: Mapping[Shelf, Bag]) -> None:
        self.shelves = shelves
        self.lists = [bag.items for bag in shelves.values()]
        self.ends = list(itertools.accumulate(map(len, self.lists)))
        self.size = self.ends[-1]
        self.sweep: Iterator[str] | None = None
        self.found: list[str] = []

    def draw(self, count: int, rng: Random, taken: Collection[str] = ()) -> list[str]:
        """Those that are `taken` are returned only if a few more tries find no other."""
        drawn = []
        for _ in range(count + _REDRAWS):
            at = int(rng.random() * self.size)
            index = bisect.bisect(self.ends, at)
            if (name := self.lists[index][at - self.ends[index]]) not in taken:
                drawn.append(name)
                if len(drawn) == count:
                    break
        return drawn or [name]


class _Trial:
    """One cluster's members, while it is not yet sure that all of them fit."""

    def __init__(self, beside: Sequence[Node], pack: bool) -> None:
        self.pack = pack
        self.nodes: dict[str, Node] = {}
        """As they would be."""
        self.earlier = dict(Counter(node.name for node in beside)) if beside else {}
        self.mates = dict(self.earlier)
        self.zone = beside[0].machine.label("zone") if beside else None

    def take(self, spot: Spot) -> None:
        node = spot.node
        self.nodes[node.name] = spot.taken.apply(node)
        self.mates[node.name] = self.mates.get(node.name, 0) + 1
        if self.zone is None:
            self.zone = node.machine.label("zone")


class Placer:
    """Hands out room during one plan, and remembers what it gave. The state must not change meanwhile.

    Clusters keep away from each other, so that one lost node, rack or zone takes few of them. A cluster's members get
    a node each while there is one for everybody; otherwise they stay together, for the same reason.
    """

    def __init__(self, vacancies: Vacancies, leanings: Leanings, rng: Random) -> None:
        self._vacancies = vacancies
        self._nodes = vacancies.nodes
        self._lean = leanings
        self._rng = rng
        self._size = len(self._nodes) - len(vacancies.lost)
        self._apart = 1 if self._size >= leanings.members else -1
        self._draws = _FEW if leanings.members <= _SMALL_APP else _DRAWN
        self._taken: dict[str, Node] = {}
        self._added: Counter[str] = Counter()
        self._domains: Counter[tuple[int, str, str | None]] = Counter()
        self._tiers: dict[tuple[Need, Policy, str | None], list[_Tier]] = {}
        self._orders: dict[tuple[Need, ...], list[int]] = {}
        self._crowded: set[tuple[tuple[Need, ...], Policy, str]] = set()
        self.worn = False
        """It has begun to give out nodes twice. Such steps wait for each other, so a new plan would be quicker."""
        self.stuck: Need | None = None
        """What found no room last."""

    def place(
        self, claims: Sequence[tuple[str, Need]], policy: Policy, beside: Sequence[Node] = ()
    ) -> list[Spot] | None:
        """Return a spot for each claim, all in one network, or None. `beside` are the nodes of its other members."""
        needs = tuple(need for _, need in claims)
        if not (order := self._orders.get(needs)):
            order = self._orders[needs] = sorted(range(len(needs)), key=lambda at: _bulk(needs[at].share), reverse=True)
        networks: list[str | None] = [beside[0].machine.label("network") if beside else None]
        for network in networks:
            for pack in (False, True) if len(needs) > 1 else (False,):
                if spots := self._try(claims, order, policy, network, beside, pack):
                    return spots
            if network is None and len(needs) > 1:
                others = {shelf.network for tier in self._tiers_for(needs[0], policy, None) for shelf in tier.shelves}
                networks += sorted(other for other in others if (needs, policy, other) not in self._crowded)
            elif network is not None:
                self._crowded.add((needs, policy, network))
        return None

    def _try(
        self,
        claims: Sequence[tuple[str, Need]],
        order: list[int],
        policy: Policy,
        network: str | None,
        beside: Sequence[Node],
        pack: bool,
    ) -> list[Spot] | None:
        trial = _Trial(beside, pack)
        spots: dict[int, Spot] = {}
        for at in order:
            id, need = claims[at]
            node = self._choose(need, self._tiers_for(need, policy, network), trial)
            # A cluster that serves does not move to a node that is avoided.
            if node is None or (policy.endswith("only") and node.avoided_until > self._lean.now):
                self.stuck = need
                return None
            spots[at] = Spot(node, ShareTaken(id, node.share_for(need.share), node.machine.boot, need.runtime))
            trial.take(spots[at])
            network = network if network is not None else node.machine.label("network")
        self.worn |= self._draws == _DRAWN and self._size > _FEW and not self._taken.keys().isdisjoint(trial.nodes)
        self._taken |= trial.nodes
        self._added.update(spot.node.name for spot in spots.values())
        if not beside and (head := spots[0].node.machine).labels:
            zone = head.label("zone")
            self._domains.update([(self._lean.version, zone, None), (self._lean.version, zone, head.label("rack"))])
        return [spots[at] for at in range(len(claims))]

    def _choose(self, need: Need, tiers: list[_Tier], trial: _Trial) -> Node | None:
        """A node that is avoided is taken only if no tier has another."""
        fallback = None
        for tier in tiers:
            if tier.size <= _FEW:
                tier.found = tier.found or self._rng.sample([*itertools.chain(*tier.lists)], tier.size)
                found = self._fitting(tier.found, need, trial)
            elif tier.sweep is None:
                found = self._fitting(self._candidates(tier, need, trial), need, trial)
                if not found or (found[0].strikes and all(node.strikes for node in found)):
                    found += self._fitting(tier.draw(_FEW, self._rng), need, trial)
                found = found or self._sweep(tier, need, trial)
            else:
                found = self._sweep(tier, need, trial)
            if found:
                ranks = [self._rank(node, need, trial) for node in found]
                best = found[ranks.index(min(ranks))]
                if not best.strikes or best.avoided_until <= self._lean.now:
                    return best
                fallback = fallback or best
        return fallback

    def _fitting(self, names: Iterable[str], need: Need, trial: _Trial) -> list[Node]:
        found = []
        for name in names:
            node = trial.nodes.get(name) or self._taken.get(name) or self._nodes[name]
            if node.free.covers(need.share) and name not in self._lean.silent:
                found.append(node)
        return found

    def _rank(self, node: Node, need: Need, trial: _Trial) -> tuple[object, ...]:
        lean, name, free = self._lean, node.name, node.free
        bad = name == lean.shunned or (node.strikes > 1 and node.avoided_until > lean.now)
        if trial.pack:
            return bad, free.gpus, free.cpus, free.memory
        # A cluster goes where the app has the fewest, and its other members stay in its zone.
        labels = node.machine.labels or _NO_LABELS
        zone = labels.get("zone", "")
        if trial.zone is not None:
            in_zone, in_rack = int(zone != trial.zone), 0
        else:
            whole, rack = (lean.version, zone, None), (lean.version, zone, labels.get("rack", ""))
            in_zone = lean.domains.get(whole, 0) + self._domains.get(whole, 0)
            in_rack = lean.domains.get(rack, 0) + self._domains.get(rack, 0)
        others = lean.on_node.get(name, 0) + self._added.get(name, 0) - trial.earlier.get(name, 0)
        mates = self._apart * trial.mates.get(name, 0)
        return bad, in_zone, in_rack, others, mates, need.runtime not in node.runtimes, free.gpus, -free.cpus

    def _candidates(self, tier: _Tier, need: Need, trial: _Trial) -> list[str]:
        rng, draws = self._rng, self._draws
        names = tier.draw(draws, rng, self._taken if draws == _DRAWN else ())
        hints = list(trial.mates) if self._apart < 0 and draws == _FEW else []
        # Where most nodes hold the runtime, the ordinary draws find them.
        if (warm := self._vacancies.warm.get(need.runtime)) and 2 * len(warm.items) < tier.size:
            drawn = rng.choices(warm.items, k=draws // 2)
            hints += [name for name in drawn if name not in self._lean.on_node]
        for name in hints:
            if shelf_of(node := self._nodes[name]) in tier.shelves and matches(node, need.selector):
                names.append(name)
        return names

    def _sweep(self, tier: _Tier, need: Need, trial: _Trial) -> list[Node]:
        """Drawing has stopped finding room, so go through the tier. It had room everywhere when the plan began."""
        tier.sweep = tier.sweep or itertools.chain(*tier.lists)
        found = self._fitting(tier.found, need, trial)
        while len(found) < _DRAWN and (more := list(itertools.islice(tier.sweep, _DRAWN))):
            found += self._fitting(more, need, trial)
        tier.found = [node.name for node in found]
        return found

    def _tiers_for(self, need: Need, policy: Policy, network: str | None) -> list[_Tier]:
        if (tiers := self._tiers.get((need, policy, network))) is None:
            mine, servers = self._lean.turf if self._size >= _SLICED_FROM else (0, 1)
            ranked: dict[tuple[bool, float, bool, bool], dict[Shelf, Bag]] = defaultdict(dict)
            for shelf, bag in self._vacancies.shelves(need.selector).items():
                if shelf.free.covers(need.share) and not shelf.draining and network in (None, shelf.network):
                    second = shelf.stable != policy.startswith("stable")
                    if need.allows(shelf) and not (second and policy.endswith("only")):
                        speed = need.shape.speed_on(shelf.gpu_type, shelf.gpu_speed)
                        wasteful = shelf.capacity.gpus > 0 and not need.share.gpus
                        ranked[second, -speed, wasteful, shelf.slice % servers != mine][shelf] = bag
            tiers = self._tiers[need, policy, network] = [_Tier(ranked[rank]) for rank in sorted(ranked)]
        return tiers


def _bulk(share: Resources) -> tuple[float, ...]:
    return share.gpus, share.cpus, share.memory
