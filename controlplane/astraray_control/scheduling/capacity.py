"""How much of an app a pool has room for, and why it has none."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from random import Random

from msgspec.structs import replace

from astraray.errors import InvalidInput
from astraray.manifest import HEAD, Manifest, Resources
from astraray_control.indexes.vacancies import Shelf, Vacancies, matches, shelf_of
from astraray_control.model.nodes import Machine, Node
from astraray_control.scheduling.placement import Leanings, Need, Placer, needs_by_role, roles_of


def title(role: str) -> str:
    return "the head" if role == HEAD else f"a worker of [workers.{role}]"


def obstacles(vacancies: Vacancies, need: Need, silent: Collection[str], *, stable: bool = False) -> str:
    """Say of every node why it does not take a claim, such as "40 nodes have no GPU, 3 nodes are full"."""

    def obstacle(shelf: Shelf) -> str:
        if shelf.platform != need.platform:
            return f"BE not {need.platform}"
        if need.share.gpus and not shelf.capacity.gpus:
            return "HAVE no GPU"
        if not need.shape.speed_on(shelf.gpu_type, shelf.gpu_speed):
            return f"HAVE no {' or '.join(need.shape.gpu_types)}"
        if not shelf.capacity.covers(need.share):
            return "BE too small"
        return "BE evictable" if stable and not shelf.stable else "BE draining" if shelf.draining else "BE full"

    counts: Counter[str] = Counter()
    for shelf, bag in vacancies.shelves(need.selector).items():
        counts[obstacle(shelf)] += len(bag)
    labels = ", ".join(f"{name}={value}" for name, value in need.selector)
    counts[f"BE without {labels}"] = len(vacancies.nodes) - len(vacancies.lost) - counts.total()
    for node in filter(None, map(vacancies.nodes.get, silent)):
        if not node.lost and matches(node, need.selector) and obstacle(shelf_of(node)) == "BE full":
            counts.update({"BE full": -1, "BE silent": 1})
    reasons = ", ".join(
        _counted(count, why) for why, count in sorted((+counts).items(), key=lambda it: (-it[1], it[0]))
    )
    return f"{title(need.role)} needs {need.share}: {reasons or 'there is no node'}"


def _counted(count: int, why: str) -> str:
    verb, _, rest = why.partition(" ")
    one, many = {"BE": ("is", "are"), "HAVE": ("has", "have")}[verb]
    return f"1 node {one} {rest}" if count == 1 else f"{count:,} nodes {many} {rest}"


def room(vacancies: Vacancies, needs: Mapping[str, Need], counts: Mapping[str, int], *, stable: bool) -> int:
    """Estimate how many more clusters fit on one tier. Each role uses up its part of the room that it could have."""
    used = 0.0
    for role, count in {HEAD: 1, **counts}.items():
        need = needs[role]
        places = sum(
            len(bag) * _times(need.share, shelf.free)
            for shelf, bag in vacancies.shelves(need.selector).items()
            if shelf.stable == stable and not shelf.draining and need.allows(shelf)
        )
        used += count / places if places else math.inf if count else 0
    return int(1 / used + 1e-6)


def _times(share: Resources, free: Resources) -> int:
    parts = (free.cpus, share.cpus), (free.memory, share.memory), (free.gpus, share.gpus)
    return min(int(have / want + 1e-6) for have, want in parts if want)


def misfit(vacancies: Vacancies, manifest: Manifest, platform: str) -> str:
    """Say why one cluster would not fit even with the pool to itself, or nothing if it would."""
    needs = needs_by_role(manifest, platform)
    roles = roles_of({name: group.count for name, group in manifest.workers.items()})
    platforms = {shelf.platform for shelf in vacancies.shelves()}
    if not platforms:
        return "the fleet has no nodes; start one with `astraray up` or `astraray agent`"
    if platform not in platforms:
        return f"its runtime is for {platform}, and the nodes are {', '.join(sorted(platforms))}"
    # No more than a cluster's worth of each kind of node is of any use.
    empty = Vacancies(nodes := {})
    for need in needs.values():
        shelves = vacancies.shelves(need.selector)
        if not any(map(need.allows, shelves)):
            sizes = [shelf.capacity for shelf in shelves if shelf.platform == platform]
            if sizes and not any(size.covers(need.share) for size in sizes):
                largest = max(sizes, key=lambda size: (size.gpus, size.cpus, size.memory))
                return f"{title(need.role)} needs {need.share}, which fits no node: the largest has {largest}"
            return obstacles(vacancies, need, ()).replace(": ", ", which fits no node: ", 1)
        kinds: Counter[tuple[object, ...]] = Counter()
        for shelf, bag in shelves.items():
            for name in bag.items[: (len(roles) - kinds[shelf[:6]]) * need.allows(shelf)]:
                kinds[shelf[:6]] += 1
                node = vacancies.nodes[name]
                nodes[name] = replace(node, claimed={}, free=node.machine.capacity, draining=False)
    for node in nodes.values():
        empty.on_node(None, node)
    if Placer(empty, Leanings(), Random(0)).place(
        [(str(at), needs[role]) for at, role in enumerate(roles)], "cheap first"
    ):
        return ""
    total = sum((needs[role].share for role in roles), Resources())
    offered = sum((node.machine.capacity for node in nodes.values()), Resources())
    return (
        f"one cluster needs {total} for its {len(roles)} members, in one network, which do not fit on the fleet's "
        f"{len(nodes)} node(s) with {offered} in all"
    )


def check_fit(count: int, size: Resources, platform: str, manifest: Manifest) -> None:
    """Raise if no shape would fit on so many equal nodes, whatever type their GPUs turn out to be."""
    wanted = (
        kind for it in manifest.variants().values() for role in (HEAD, *it.workers) for kind in it.shape(role).gpu_types
    )
    machine = Machine("", "", platform, size, " ".join(wanted))
    vacancies = Vacancies({str(at): Node(str(at), machine, "", "", size, {}) for at in range(count)})
    for node in vacancies.nodes.values():
        vacancies.on_node(None, node)
    problems = [misfit(vacancies, variant, platform) for variant in manifest.variants().values()]
    if all(problems):
        raise InvalidInput("; ".join(problems))
