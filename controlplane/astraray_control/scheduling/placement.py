"""Choosing nodes, and saying why none will do."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from random import Random

from astraray.errors import InvalidInput
from astraray.manifest import HEAD, Manifest, Resources
from astraray_control.model.clusters import Claim
from astraray_control.model.nodes import Node

Need = tuple[str, Resources]
"""A role, and the share of a node that it takes."""


def needs_of(manifest: Manifest, counts: Mapping[str, int]) -> list[Need]:
    roles = [HEAD, *(group for group, count in counts.items() for _ in range(count))]
    return [(role, manifest.shape(role).needs) for role in roles]


class Placer:
    """Hands out room for one app, and remembers what it gave.

    Clusters keep away from each other, so that one lost node takes few of them. A cluster's members get a node each
    while there is one for everybody; otherwise they stay together, for the same reason.
    """

    def __init__(
        self,
        nodes: Collection[Node],
        silent: Collection[str],
        claims: Iterable[Claim],
        members: int,
        shunned: str,
        rng: Random,
    ) -> None:
        self._nodes = nodes
        self._silent = silent
        self._members = members
        self._shunned = shunned
        self._rng = rng
        claims = list(claims)
        self._of_app = Counter(claim.node for claim in claims)
        self._of_cluster = Counter((claim.cluster, claim.node) for claim in claims)

    @cached_property
    def _open(self) -> list[tuple[Node, Resources]]:
        nodes = [node for node in self._nodes if not (node.lost or node.draining or node.name in self._silent)]
        self._rng.shuffle(nodes)
        return [(node, node.free) for node in nodes]

    def place(self, cluster: str, needs: Sequence[Need], platform: str) -> list[Node] | str:
        """Return a node for each need, or the reason why they don't all fit."""
        chosen = self._try(cluster, needs, platform, pack=False)
        if isinstance(chosen, str):
            chosen = self._try(cluster, needs, platform, pack=True)
        if isinstance(chosen, str):
            return chosen
        for at, (_, share) in zip(chosen, needs, strict=True):
            node, free = self._open[at]
            self._open[at] = node, free - share
            self._of_app[node.name] += 1
            self._of_cluster[cluster, node.name] += 1
        return [self._open[at][0] for at in chosen]

    def _try(self, cluster: str, needs: Sequence[Need], platform: str, *, pack: bool) -> list[int] | str:
        free = [room for _, room in self._open]
        added: Counter[int] = Counter()
        apart = 1 if len(free) >= self._members else -1

        def rank(at: int) -> tuple[float, ...]:
            name, room = self._open[at][0].name, free[at]
            if pack:
                return room.gpus, room.cpus, room.memory
            own = self._of_cluster[cluster, name]
            return name == self._shunned, self._of_app[name] - own, apart * (own + added[at]), room.gpus, -room.cpus

        chosen = [0] * len(needs)
        for index, (role, share) in sorted(enumerate(needs), key=lambda need: _bulk(need[1][1]), reverse=True):
            fitting = [
                at
                for at, (node, _) in enumerate(self._open)
                if free[at].covers(share) and node.machine.platform == platform
            ]
            if not fitting:
                return f"{_title(role)} needs {share}: {self._obstacles(share, platform)}"
            chosen[index] = at = min(fitting, key=rank)
            free[at] -= share
            added[at] += 1
        return chosen

    def _obstacles(self, share: Resources, platform: str) -> str:
        def obstacle(node: Node) -> str:
            if node.machine.platform != platform:
                return f"not {platform}"
            if not node.machine.capacity.covers(share):
                return "too small"
            return "draining" if node.draining else "silent" if node.name in self._silent else "full"

        counts = Counter(obstacle(node) for node in self._nodes if not node.lost).most_common()
        return ", ".join(f"{n} node{' is' if n == 1 else 's are'} {why}" for why, n in counts) or "there is no node"


def _bulk(share: Resources) -> tuple[float, ...]:
    return share.gpus, share.cpus, share.memory


def _title(role: str) -> str:
    return "the head" if role == HEAD else f"a worker of [workers.{role}]"


def check_fit(nodes: Iterable[Node], manifest: Manifest, platform: str) -> None:
    """Raise if one cluster would not fit even with the fleet to itself."""
    empty = [Node(node.name, node.machine, "", "") for node in nodes if not node.lost]
    if not empty:
        raise InvalidInput("the fleet has no nodes; start one with `astraray up` or `astraray agent`")
    sizes = [node.machine.capacity for node in empty if node.machine.platform == platform]
    if not sizes:
        theirs = ", ".join(sorted({node.machine.platform for node in empty}))
        raise InvalidInput(f"runtimes built here are for {platform}, and the nodes are {theirs}; deploy from one such")
    for role in (HEAD, *manifest.workers):
        share = manifest.shape(role).needs
        if not any(size.covers(share) for size in sizes):
            raise InvalidInput(
                f"{_title(role)} needs {share}, which fits no node: the largest has {max(sizes, key=_bulk)}"
            )
    needs = needs_of(manifest, {name: group.count for name, group in manifest.workers.items()})
    if isinstance(Placer(empty, (), (), 0, "", Random(0)).place("", needs, platform), str):
        total = sum((share for _, share in needs), Resources())
        raise InvalidInput(
            f"one cluster needs {total} for its {len(needs)} members, which do not fit on the fleet's "
            f"{len(sizes)} node(s) with {sum(sizes, Resources())} in all"
        )
