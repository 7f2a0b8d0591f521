"""Choosing nodes, at a cost that follows what is placed and not the size of the pool.

Nodes are taken from the best tier that has room: cheap before stable, fast GPUs before slow ones, and no GPU where
none is needed. Within a tier a few are drawn at random, and the best of those wins.
"""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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
_DRAWN = 3
_SMALL_APP = 256
_SLICED_FROM = 256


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

    def draw(self, rng: Random) -> str:
        at = int(rng.random() * self.size)
        index = bisect.bisect(self.ends, at)
        return self.lists[index][at - self.ends[index]]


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
        self._crowded: set[tuple[tuple[Need, ...], Policy, str]] = set()
        self.stuck: Need | None = None
        """What found no room last."""

    def place(
        self, claims: Sequence[tuple[str, Need]], policy: Policy, beside: Sequence[Node] = ()
    ) -> list[Spot] | None:
        """Return a spot for each claim, all in one network, or None. `beside` are the nodes of its other members."""
        needs = tuple(need for _, need in claims)
        order = sorted(range(len(needs)), key=lambda at: _bulk(needs[at].share), reverse=True)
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
        trial: dict[str, Node] = {}
        earlier = Counter(node.name for node in beside)
        own: Counter[str] = Counter()
        spots: dict[int, Spot] = {}
        first = beside[0] if beside else None
        for at in order:
            id, need = claims[at]
            node = self._choose(need, self._tiers_for(need, policy, network), trial, earlier, own, first, pack)
            if node is None:
                self.stuck = need
                return None
            spots[at] = spot = Spot(node, ShareTaken(id, node.share_for(need.share), node.machine.boot, need.runtime))
            trial[node.name] = spot.taken.apply(node)
            own[node.name] += 1
            first, network = first or node, node.machine.label("network")
        self._taken |= trial
        self._added.update(own)
        if not beside and (head := spots[0].node.machine).labels:
            zone = head.label("zone")
            self._domains.update([(self._lean.version, zone, None), (self._lean.version, zone, head.label("rack"))])
        return [spots[at] for at in range(len(claims))]

    def _choose(
        self,
        need: Need,
        tiers: list[_Tier],
        trial: Mapping[str, Node],
        earlier: Mapping[str, int],
        own: Mapping[str, int],
        first: Node | None,
        pack: bool,
    ) -> Node | None:
        lean, nodes, taken, added, share = self._lean, self._nodes, self._taken, self._added, need.share

        def fitting(names: Sequence[str]) -> list[Node]:
            found = (trial.get(name) or taken.get(name) or nodes[name] for name in names if name not in lean.silent)
            return [node for node in found if node.free.covers(share)]

        def rank(node: Node) -> tuple[object, ...]:
            name, free = node.name, node.free
            bad = name == lean.shunned or (node.strikes > 1 and node.avoided_until > lean.now)
            if pack:
                return bad, free.gpus, free.cpus, free.memory
            before = earlier.get(name, 0)
            others = lean.on_node.get(name, 0) + added.get(name, 0) - before
            crowd = self._crowd(node, first) if node.machine.labels else (0, 0)
            mates = self._apart * (before + own.get(name, 0))
            return bad, crowd, others, mates, need.runtime not in node.runtimes, free.gpus, -free.cpus

        fallback = None
        for tier in tiers:
            if tier.size <= _FEW:
                tier.found = tier.found or self._rng.sample([*itertools.chain(*tier.lists)], tier.size)
                found = fitting(tier.found)
            else:
                found = fitting(self._candidates(tier, need, own)) if tier.sweep is None else []
                if all(node.strikes > 1 for node in found):
                    found += fitting([tier.draw(self._rng) for _ in range(_FEW * (tier.sweep is None))])
                if not found:
                    found = self._sweep(tier, fitting)
            if found:
                best = min(found, key=rank)
                if not (best.strikes > 1 and best.avoided_until > lean.now):
                    return best
                fallback = fallback or best
        return fallback

    def _candidates(self, tier: _Tier, need: Need, own: Collection[str]) -> list[str]:
        rng, names = self._rng, [tier.draw(self._rng) for _ in range(self._draws)]
        hints = [*own] if self._apart < 0 else []
        # Where most nodes hold the runtime, the ordinary draws find them.
        if (warm := self._vacancies.warm.get(need.runtime)) and len(warm) < tier.size / 2:
            hints += [warm.items[int(rng.random() * len(warm))] for _ in range(min(self._draws // 2, 2 * len(warm)))]
        for name in hints:
            if shelf_of(node := self._nodes[name]) in tier.shelves and matches(node, need.selector):
                names.append(name)
        return names

    def _sweep(self, tier: _Tier, fitting: Callable[[Sequence[str]], list[Node]]) -> list[Node]:
        """Drawing has stopped finding room, so go through the tier. It had room everywhere when the plan began."""
        tier.sweep = tier.sweep or itertools.chain(*tier.lists)
        found = fitting(tier.found)
        while len(found) < _DRAWN and (more := list(itertools.islice(tier.sweep, _DRAWN))):
            found += fitting(more)
        tier.found = [node.name for node in found]
        return found

    def _crowd(self, node: Node, first: Node | None) -> tuple[int, int]:
        """A cluster goes where the app has the fewest, and its other members stay near."""
        zone, rack = node.machine.label("zone"), node.machine.label("rack")
        if first:
            return zone != first.machine.label("zone"), 0
        keys = (self._lean.version, zone, None), (self._lean.version, zone, rack)
        in_zone, in_rack = (self._lean.domains.get(key, 0) + self._domains.get(key, 0) for key in keys)
        return in_zone, in_rack

    def _tiers_for(self, need: Need, policy: Policy, network: str | None) -> list[_Tier]:
        if (need, policy, network) not in self._tiers:
            mine, servers = self._lean.turf if self._size >= _SLICED_FROM else (0, 1)
            ranked: dict[tuple[bool, float, bool, bool], dict[Shelf, Bag]] = defaultdict(dict)
            for shelf, bag in self._vacancies.shelves(need.selector).items():
                if shelf.free.covers(need.share) and not shelf.draining and network in (None, shelf.network):
                    second = shelf.stable != policy.startswith("stable")
                    if need.allows(shelf) and not (second and policy.endswith("only")):
                        speed = need.shape.speed_on(shelf.gpu_type, shelf.gpu_speed)
                        wasteful = shelf.capacity.gpus > 0 and not need.share.gpus
                        ranked[second, -speed, wasteful, shelf.slice % servers != mine][shelf] = bag
            self._tiers[need, policy, network] = [_Tier(ranked[rank]) for rank in sorted(ranked)]
        return self._tiers[need, policy, network]


def _bulk(share: Resources) -> tuple[float, ...]:
    return share.gpus, share.cpus, share.memory
