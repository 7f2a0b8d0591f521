"""How many nodes of each offer the waiting claims would take.

It packs them in thought: into the room that nodes have left, then onto nodes that are on their way, then onto new
ones. Each cluster goes to the one network where it costs least, or else where the fewest nodes are in use.
"""

import itertools
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from astraray_control.indexes.vacancies import Vacancies, matches, shelf_of
from astraray_control.model.nodes import Node, ShareTaken
from astraray_control.nodes.transitions import machine_of
from astraray_control.scheduling.growth import CLAIMS_IN_A_PLAN, needs_of
from astraray_control.scheduling.placement import Need, roles_of
from astraray_control.scheduling.scene import Scene
from astraray_control.scheduling.tending import gaps
from astraray_proto.providers_pb2 import Offer


def imagined(offer: Offer, number: int = 0) -> Node:
    machine = machine_of(offer.machine)
    return Node(f"{offer.name}#{number}", machine, "", "", machine.capacity, {})


def suits(node: Node, need: Need) -> bool:
    return need.allows(shelf_of(node)) and matches(node, need.selector)


class _Wish(NamedTuple):
    """Claims that are of use only together."""

    needs: Sequence[Need]
    uses_gpus: bool
    """Whether their cluster does. For no other is a node with GPUs added."""
    network: str | None = None
    stable: bool = False


@dataclass
class _Trial:
    network: str
    nodes: dict[str, Node] = field(default_factory=dict)
    opened: Counter[str] = field(default_factory=Counter)


def shortfall(
    vacancies: Vacancies, silent: Collection[str], waiting: Iterable[Scene], offers: Iterable[Offer]
) -> Counter[str]:
    """Beyond a plan's worth of claims, the rest are counted once those have nodes."""
    packing = _Packing(vacancies, silent, offers)
    for scene in waiting:
        _pack_gaps(scene, packing)
        _pack_clusters(scene, packing)
    return packing.needed()


def _pack_gaps(scene: Scene, packing: "_Packing") -> None:
    by_shape: dict[tuple[int, str], dict[str, Need]] = {}
    for id in itertools.islice(scene.roster.short, CLAIMS_IN_A_PLAN):
        cluster = scene.clusters.get(id)
        if cluster and cluster.node in scene.nodes and (blueprint := scene.world.blueprint(cluster)):
            needs = by_shape.setdefault((cluster.version, cluster.shape), needs_of(blueprint))
            network, uses_gpus = scene.nodes[cluster.node].machine.label("network"), _uses_gpus(needs.values())
            for group in gaps(scene, cluster):
                if not packing.add(_Wish([needs[group]], uses_gpus, network)):
                    break


def _pack_clusters(scene: Scene, packing: "_Packing") -> None:
    wishes = []
    for blueprint in scene.world.blueprints(scene.app.name, scene.app.version).values():
        by_role = needs_of(blueprint)
        needs = [by_role[role] for role in roles_of(scene.app.counts(blueprint.manifest))]
        needs.sort(key=lambda need: (need.share.gpus, need.share.cpus, need.share.memory), reverse=True)
        wishes.append(_Wish(needs, _uses_gpus(needs)))
    missing = scene.wanted - scene.count(True) + len(scene.moves)
    headroom = scene.allotment.most - scene.count()
    for _ in range(min(scene.allotment.stable - scene.count(True, tiers=["stable"]), headroom)):
        if not any(packing.add(wish._replace(stable=True)) for wish in wishes):
            break
        missing, headroom = missing - 1, headroom - 1
    for _ in range(min(missing, headroom)):
        if not any(map(packing.add, wishes)):
            break


def _uses_gpus(needs: Iterable[Need]) -> bool:
    return any(need.share.gpus for need in needs)


class _Packing:
    def __init__(self, vacancies: Vacancies, silent: Collection[str], offers: Iterable[Offer]) -> None:
        self._vacancies, self._silent = vacancies, silent
        self._offers = {offer.name: offer for offer in offers}
        self._blanks = {name: imagined(offer) for name, offer in self._offers.items()}
        self._coming = {
            name: sum(node not in vacancies.nodes for node in offer.nodes) for name, offer in self._offers.items()
        }
        self._opened: Counter[str] = Counter()
        self._taken: dict[str, Node] = {}
        """As they would be."""
        self._roomy: dict[tuple[Need, bool], dict[str, deque[str]]] = {}
        """By network, the nodes that may have room for a need."""
        self._in_use: Counter[str] = Counter()
        for name, offer in self._offers.items():
            joined = filter(None, map(vacancies.nodes.get, offer.nodes))
            self._in_use[self._blanks[name].machine.label("network")] += sum(bool(node.claimed) for node in joined)
        self._claims = 0
        self._ids = map(str, itertools.count())

    def needed(self) -> Counter[str]:
        idle = {
            name for name in self._taken if name in self._vacancies.nodes and not self._vacancies.nodes[name].claimed
        }
        return self._opened + Counter({name: len(idle & set(offer.nodes)) for name, offer in self._offers.items()})

    def add(self, wish: _Wish) -> bool:
        if self._claims >= CLAIMS_IN_A_PLAN:
            return False
        networks = {*self._in_use, *self._room_for(wish.needs[0], wish.stable)}
        trials = (self._try(wish, network) for network in sorted(networks) if wish.network in (None, network))
        best = min(filter(None, trials), key=self._cost, default=None)
        if best is None:
            return False
        for name in best.nodes.keys() - self._taken.keys() - self._vacancies.nodes.keys():
            for (need, stable), by_network in self._roomy.items():
                if self._welcomes(best.nodes[name], need, stable):
                    by_network.setdefault(best.network, deque()).append(name)
        self._taken |= best.nodes
        self._opened += best.opened
        self._in_use[best.network] += best.opened.total()
        self._claims += len(wish.needs)
        return True

    def _cost(self, trial: _Trial) -> tuple[float, ...]:
        prices = (
            self._price(name, self._opened[name] + at) for name, count in trial.opened.items() for at in range(count)
        )
        troubled, stable, _, new = map(any, zip((0, 0, 0, 0), *prices, strict=True))
        return troubled, stable, new, self._in_use[trial.network]

    def _price(self, name: str, opened: int) -> tuple[float, float, float, float]:
        """Of an offer's next node. One that is on its way is paid for."""
        machine, new = self._offers[name].machine, opened >= self._coming[name]
        return self._offers[name].troubled, new * machine.stable, new * machine.gpus, new * machine.cpus

    def _try(self, wish: _Wish, network: str) -> _Trial | None:
        trial = _Trial(network)
        for need in wish.needs:
            latest = [name for name in reversed(trial.nodes) if trial.nodes[name].free.covers(need.share)]
            mates = (node for node in map(trial.nodes.__getitem__, latest) if self._welcomes(node, need, wish.stable))
            others = (node for node in self._with_room(need, wish.stable, network) if node.name not in trial.nodes)
            node = next(mates, None) or next(others, None) or self._open(wish, need, trial)
            if node is None:
                return None
            taken = ShareTaken(next(self._ids), node.share_for(need.share), node.machine.boot, need.runtime)
            trial.nodes[node.name] = taken.apply(node)
        return trial

    def _open(self, wish: _Wish, need: Need, trial: _Trial) -> Node | None:
        opened = self._opened + trial.opened
        possible = [
            name
            for name, blank in self._blanks.items()
            if opened[name] < self._coming[name] + max(self._offers[name].most - len(self._offers[name].nodes), 0)
            and blank.machine.label("network") == trial.network
            and (wish.uses_gpus or not blank.machine.capacity.gpus)
            and self._welcomes(blank, need, wish.stable)
        ]
        if not possible:
            return None
        name = min(possible, key=lambda name: (self._price(name, opened[name]), name))
        trial.opened[name] += 1
        return imagined(self._offers[name], opened[name])

    def _welcomes(self, node: Node, need: Need, stable: bool) -> bool:
        return node.free.covers(need.share) and node.machine.stable >= stable and suits(node, need)

    def _with_room(self, need: Need, stable: bool, network: str) -> Iterator[Node]:
        def now(name: str) -> Node:
            return self._taken.get(name) or self._vacancies.nodes[name]

        names = self._room_for(need, stable).get(network, deque())
        while names and not now(names[0]).free.covers(need.share):
            names.popleft()
        return (node for node in map(now, names) if node.free.covers(need.share))

    def _room_for(self, need: Need, stable: bool) -> dict[str, deque[str]]:
        if (by_network := self._roomy.get((need, stable))) is None:
            by_network = self._roomy[need, stable] = {}
            for shelf, bag in self._vacancies.shelves(need.selector).items():
                if (
                    not shelf.draining
                    and shelf.stable >= stable
                    and shelf.free.covers(need.share)
                    and need.allows(shelf)
                ):
                    names = by_network.setdefault(shelf.network, deque())
                    heard = (name for name in bag if name not in self._silent)
                    names.extend(itertools.islice(heard, CLAIMS_IN_A_PLAN - len(names)))
            for name, node in self._taken.items():
                if name not in self._vacancies.nodes and self._welcomes(node, need, stable):
                    by_network.setdefault(node.machine.label("network"), deque()).append(name)
        return by_network
