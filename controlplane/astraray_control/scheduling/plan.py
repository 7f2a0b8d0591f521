"""What a scheduler does next in its pool.

The stages run in order, and the first that has anything to do makes the plan. So each stage may count on the earlier
ones being done, and a plan that commits only in part breaks no limit.
"""

import math
import string
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from random import Random

from astraray.manifest import HEAD
from astraray_control.model.apps import App, Version
from astraray_control.model.clusters import (
    BackedOff,
    Claim,
    ClaimPlaced,
    ClaimReleased,
    ClaimStopping,
    Cluster,
    ClusterDraining,
    ClusterPlaced,
    ClusterReady,
    ClusterRemoved,
    Setback,
    SetbackCleared,
)
from astraray_control.model.nodes import Node, ShareFreed, ShareTaken
from astraray_control.model.stores import World
from astraray_control.scheduling.placement import Need, Placer, needs_of
from astraray_control.store.commits import MAX_STEP, Step
from astraray_control.store.state import Change

MAX_BACKOFF = 60
CALM = 120
"""After this many seconds without a failure, the next is a first one again."""
_CLAIMS_IN_A_STEP = (MAX_STEP - 1) // 2
_CLUSTERS_IN_A_PLAN = 100


@dataclass(frozen=True)
class Plan:
    steps: Sequence[Step] = ()
    waiting: str = ""
    """Why the app cannot have all that it wants yet."""


class Scene:
    """One app in one pool, as its scheduler sees it."""

    def __init__(self, world: World, app: App, silent: Collection[str], now: float) -> None:
        self.world, self.app, self.silent, self.now = world, app, silent, now
        self.nodes = world.pool[Node]
        self.version = world.version(app.name, app.version)
        self.wanted = app.sizing.allotments.get(world.pool.pool, 0) if self.version else 0
        self.claims = world.pool.of(Claim, app.name)
        self.clusters = world.pool.of(Cluster, app.name)
        self.live = [cluster for cluster in self.clusters.values() if cluster.state != "draining"]
        self.new = [cluster for cluster in self.live if cluster.version == app.version]
        self.old = [cluster for cluster in self.live if cluster.version != app.version]
        self.members: dict[str, list[Claim]] = defaultdict(list)
        for claim in self.claims.values():
            self.members[claim.cluster].append(claim)
        setback = world.pool[Setback].get(app.name)
        self.setback = setback if setback and setback.aim == app.aim else None

    def workers(self, cluster: Cluster) -> Iterator[tuple[Version, str, int, list[Claim]]]:
        """Yield each group of a cluster, with how many workers it should have and those that it has."""
        if version := self.world.version(cluster.app, cluster.version):
            for group, count in self.app.counts(version).items():
                staying = [claim for claim in self.members[cluster.id] if claim.role == group and not claim.stopping]
                yield version, group, count, staying


def plan(scene: Scene, rng: Random) -> Plan:
    for stage in (_release, _follow_heads, _evacuate, _retire):
        if steps := list(stage(scene)):
            return Plan(steps)
    return _grow(scene, rng)


def _release(scene: Scene) -> Iterator[Step]:
    """Give back the claims whose processes are gone, or out of reach."""
    noted = False
    for claim in scene.claims.values():
        node, cluster = scene.nodes[claim.node], scene.clusters[claim.cluster]
        if not (why := _why_gone(claim, node)):
            continue
        step = [Change(claim.id, ClaimReleased(), why)]
        if claim.id in node.claimed:
            step.append(Change(node.name, ShareFreed(claim.id), f"{claim.id} was released"))
        if claim.role == HEAD and cluster.state != "draining":
            step.append(Change(cluster.id, ClusterDraining(), f"its head is gone: {why}"))
        if claim.failure and not noted and _is_a_setback(scene, claim, cluster):
            noted = True
            step.append(_back_off(scene, claim))
        yield step


def _why_gone(claim: Claim, node: Node) -> str:
    if claim.id not in node.claimed:
        return f"the agent of {node.name} restarted"
    if node.lost:
        return f"{node.name} was lost"
    if claim.state == "ended":
        return f"it failed on {node.name}: {last_line(claim.failure)}" if claim.failure else "it has stopped"
    return ""


def _is_a_setback(scene: Scene, failed: Claim, cluster: Cluster) -> bool:
    if cluster.state == "draining" or cluster.version != scene.app.version:
        return False
    # A worker that fails beside a failed head says nothing new.
    head = scene.claims[cluster.head]
    return failed is head or not (head.node in scene.silent or _why_gone(head, scene.nodes[head.node]))


def _back_off(scene: Scene, claim: Claim) -> Change:
    last = scene.setback
    if last and scene.now < last.until:  # it started before the back-off did
        count, until = last.count, last.until
    else:
        count = last.count + 1 if last and scene.now < last.until + CALM else 1
        pause = 0 if count == 1 else min(2 ** min(count - 2, 10), MAX_BACKOFF)
        until = math.floor((scene.now + pause) * 1000) / 1000
    setback = Setback(claim.app, scene.app.aim, count, until, claim.node, claim.failure, claim.app_fault)
    return Change(claim.app, BackedOff(setback), f"failure {count} in a row; next try in {round(until - scene.now)} s")


def last_line(cause: str) -> str:
    """A traceback ends with its point."""
    return cause.strip().rpartition("\n")[2][:300]


def _follow_heads(scene: Scene) -> Iterator[Step]:
    for cluster in scene.clusters.values():
        head, members = scene.claims.get(cluster.head), scene.members[cluster.id]
        if not members:
            yield [Change(cluster.id, ClusterRemoved(), "its last claim was released")]
        elif head is None:
            yield from ([_stop(claim, "its head is gone")] for claim in members if not claim.stopping)
        elif cluster.state == "starting" and head.state == "ready":
            yield [Change(cluster.id, ClusterReady(), f"version {cluster.version} is loaded on {cluster.node}")]
    if scene.app.deleting and scene.app.name in scene.world.pool[Setback]:
        yield [Change(scene.app.name, SetbackCleared(), "the app was deleted")]


def _evacuate(scene: Scene) -> Iterator[Step]:
    for cluster in scene.live:
        if scene.nodes[cluster.node].draining:
            yield _drain(scene, cluster, f"its head's node {cluster.node} is draining")
            continue
        for _, group, count, workers in scene.workers(cluster):
            leaving = [claim for claim in workers if scene.nodes[claim.node].draining]
            yield from ([_stop(claim, f"{claim.node} is draining")] for claim in leaving)
            staying = sorted((claim for claim in workers if claim not in leaving), key=lambda c: c.state != "ready")
            yield from ([_stop(claim, f"{group} was scaled to {count}")] for claim in staying[count:])


def _retire(scene: Scene) -> Iterator[Step]:
    """Take away surplus clusters, and those of other versions as far as the rollout allows."""

    def worth(cluster: Cluster) -> tuple[bool, bool]:
        return cluster.node not in scene.silent, cluster.state == "ready"

    new = sorted(scene.new, key=worth, reverse=True)
    for cluster in new[scene.wanted :]:
        yield _drain(scene, cluster, f"the app needs only {scene.wanted}")
    serving = sum(all(worth(cluster)) for cluster in new[: scene.wanted])
    needed = max(scene.wanted - scene.app.rollout.unavailable(scene.wanted) - serving, 0)
    kept = sorted((cluster for cluster in scene.old if cluster.state == "ready"), key=worth, reverse=True)[:needed]
    why = f"version {scene.app.version} replaces it" if scene.version else "the app has no version to run"
    spared = {cluster.id for cluster in kept}
    yield from (_drain(scene, cluster, why) for cluster in scene.old if cluster.id not in spared)


def _drain(scene: Scene, cluster: Cluster, why: str) -> Step:
    # The workers stay until the head has finished its requests.
    return [Change(cluster.id, ClusterDraining(), why), _stop(scene.claims[cluster.head], why)]


def _stop(claim: Claim, why: str) -> Change:
    return Change(claim.id, ClaimStopping(), why)


def _grow(scene: Scene, rng: Random) -> Plan:
    """Fill up the running clusters, then add new ones."""
    gaps = [
        (cluster, version, group)
        for cluster in scene.live
        for version, group, count, workers in scene.workers(cluster)
        for _ in range(count - len(workers))
    ]
    ceiling = scene.wanted + scene.app.rollout.surge(scene.wanted)
    missing = min(scene.wanted - len(scene.new), ceiling - len(scene.live), _CLUSTERS_IN_A_PLAN)
    if scene.version is None or not (gaps or missing > 0):
        return Plan()
    if scene.setback and scene.now < scene.setback.until:
        pause = scene.setback.until - scene.now
        return Plan(waiting=f"backing off for {pause:.0f} s after {scene.setback.count} failures in a row")

    needs = needs_of(scene.version.manifest, scene.app.counts(scene.version))
    staying = (claim for cluster in scene.new for claim in scene.members[cluster.id] if not claim.stopping)
    shunned = scene.setback.node if scene.setback and not scene.setback.app_fault else ""
    placer = Placer(scene.nodes.values(), scene.silent, staying, scene.wanted * len(needs), shunned, rng)
    steps: list[Step] = []
    waiting = ""
    for cluster, version, group in gaps:
        need = group, version.manifest.shape(group).needs
        nodes = placer.place(cluster.id, [need], version.runtime.platform)
        if isinstance(nodes, str):
            waiting = nodes
        else:
            steps.append(_claim(cluster, need, nodes[0], f"its cluster is short of a {group} worker", rng))
    for _ in range(missing):
        id = f"{scene.app.name}.{_suffix(rng, 10)}"
        nodes = placer.place(id, needs, scene.version.runtime.platform)
        if isinstance(nodes, str):
            return Plan(steps, nodes + ("" if steps else _way_out(scene)))
        cluster = Cluster(id, scene.app.name, scene.app.version, nodes[0].name, nodes[0].machine.address)
        step = [Change(id, ClusterPlaced(cluster), f"version {cluster.version} should have {scene.wanted}")]
        # Workers that don't fit in one transaction are gaps for the next plan.
        for need, node in list(zip(needs, nodes, strict=True))[:_CLAIMS_IN_A_STEP]:
            step += _claim(cluster, need, node, "its cluster is new", rng)
        steps.append(step)
    return Plan(steps, waiting)


def _way_out(scene: Scene) -> str:
    """Advice for a rollout that will not go on by itself."""
    if not scene.old or any(cluster.state != "ready" for cluster in scene.clusters.values()):
        return ""
    more = scene.app.rollout.unavailable(scene.wanted) + 1
    return f". Add a node, or deploy with `max_unavailable = {more}` under [rollout] so that an old cluster makes room"


def _claim(cluster: Cluster, need: Need, node: Node, why: str, rng: Random) -> list[Change]:
    role, share = need
    id = cluster.head if role == HEAD else f"{cluster.id}.{role}.{_suffix(rng, 8)}"
    claim = Claim(id, cluster.app, cluster.id, role, node.name, cluster.node, share)
    return [
        Change(node.name, ShareTaken(id, share, node.machine.boot), f"{id} takes {share}"),
        Change(id, ClaimPlaced(claim), f"placed on {node.name}: {why}"),
    ]


def _suffix(rng: Random, length: int) -> str:
    return "".join(rng.choices(string.ascii_lowercase + string.digits, k=length))
