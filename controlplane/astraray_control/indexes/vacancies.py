"""A pool's nodes, shelved by what placement can tell apart. There are few shelves, however many nodes there are."""

import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from astraray.manifest import Resources
from astraray_control.indexes.bag import Bag
from astraray_control.model.nodes import Node

SLICES = 12
_KEPT_SELECTORS = 64
Selector = tuple[tuple[str, str], ...]
"""Labels that a node must have."""


class Shelf(NamedTuple):
    platform: str
    capacity: Resources
    gpu_type: str
    gpu_speed: float
    stable: bool
    network: str
    draining: bool
    free: Resources
    slice: int
    """An arbitrary part of the pool. Servers that keep to different slices seldom want the same node."""


def shelf_of(node: Node) -> Shelf:
    machine = node.machine
    return Shelf(
        machine.platform,
        machine.capacity,
        machine.gpu_type,
        machine.gpu_speed,
        machine.stable,
        machine.label("network"),
        node.draining,
        node.free,
        zlib.crc32(node.name.encode()) % SLICES,
    )


def matches(node: Node, selector: Selector) -> bool:
    return all(node.machine.label(name) == value for name, value in selector)


class Vacancies:
    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self.nodes = nodes
        self._shelves: dict[Selector, dict[Shelf, Bag]] = {(): defaultdict(Bag)}
        self.warm: dict[str, Bag] = defaultdict(Bag)
        """For each runtime, the nodes that hold it and are not full."""
        self.lost: dict[str, None] = {}
        self.builders: dict[str, None] = {}

    def shelves(self, selector: Selector = ()) -> Mapping[Shelf, Bag]:
        """Of the nodes that are not lost. The first use of a set of labels reads every node, and later ones none."""
        if selector not in self._shelves:
            if len(self._shelves) > _KEPT_SELECTORS:
                del self._shelves[next(other for other in self._shelves if other)]
            shelves = self._shelves[selector] = defaultdict(Bag)
            for node in self.nodes.values():
                if not node.lost and matches(node, selector):
                    shelves[shelf_of(node)].add(node.name)
        return self._shelves[selector]

    def on_node(self, old: Node | None, new: Node | None) -> None:
        if old and old.lost_at:
            del self.lost[old.name]
        elif old:
            self._unshelve(old)
        if new and new.lost_at:
            self.lost[new.name] = None
        elif new:
            self._shelve(new)

    def _shelve(self, node: Node) -> None:
        shelf = shelf_of(node)
        for selector, shelves in self._shelves.items():
            if not selector or matches(node, selector):
                shelves[shelf].add(node.name)
        for runtime in node.runtimes if node.free.cpus and not node.draining else ():
            self.warm[runtime].add(node.name)
        if node.machine.builder:
            self.builders[node.name] = None

    def _unshelve(self, node: Node) -> None:
        shelf = shelf_of(node)
        for shelves in self._shelves.values():
            if bag := shelves.get(shelf):
                bag.discard(node.name)
                if not bag.items:
                    del shelves[shelf]
        for runtime in node.runtimes:
            if bag := self.warm.get(runtime):
                bag.discard(node.name)
                if not bag.items:
                    del self.warm[runtime]
        self.builders.pop(node.name, None)
