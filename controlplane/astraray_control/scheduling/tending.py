"""What one cluster needs after a change to it, its claims or their nodes."""

import math
from collections.abc import Iterator

from astraray.manifest import HEAD
from astraray_control.model.clusters import (
    BackedOff,
    Claim,
    ClaimReleased,
    ClaimStopping,
    Cluster,
    ClusterDraining,
    ClusterReady,
    ClusterRemoved,
    Setback,
)
from astraray_control.model.nodes import Node, NodeFailed, ShareFreed
from astraray_control.scheduling.scene import Scene
from astraray_control.store.state import Change, Step

MAX_BACKOFF = 60
CALM = 120
"""After this many seconds without a failure, the next is a first one again."""
LARGE = 20
"""With this many ready clusters some are always failing, and that says little about the app."""
_LARGE_BACKOFF = 2


def last_line(cause: str) -> str:
    """A traceback ends with its point."""
    return cause.strip().rpartition("\n")[2][:300]


def tend(scene: Scene, cluster: Cluster) -> list[Step]:
    """The first stage that has anything to do decides, so each may count on the earlier ones being done."""
    members = scene.members(cluster.id)
    for stage in (_make_way, _release, _follow_head, _evacuate):
        if steps := list(stage(scene, cluster, members)):
            return steps
    return []


def gaps(scene: Scene, cluster: Cluster) -> list[str]:
    """Return the group of each worker that a cluster lacks."""
    counts = scene.counts(cluster) if cluster.state != "draining" else {}
    staying = [claim.role for claim in scene.members(cluster.id) if not claim.stopping] if counts else []
    return [group for group, count in counts.items() for _ in range(count - staying.count(group))]


def drain(cluster: Cluster, why: str) -> Step:
    # The workers stay until the head has finished its requests.
    return [Change(cluster.id, ClusterDraining(), why), Change(cluster.head, ClaimStopping(), why)]


def _make_way(scene: Scene, cluster: Cluster, members: list[Claim]) -> Iterator[Step]:
    """The least that lets an evicted cluster be replaced. In a mass eviction, clearing up after it can wait."""
    head, node = scene.claims.get(cluster.head), scene.nodes.get(cluster.node)
    if cluster.state != "draining" and head and head.state == "ended" and not head.failure and node and node.draining:
        yield [Change(cluster.id, ClusterDraining(), f"its head's node {node.name} is draining")]


def _release(scene: Scene, cluster: Cluster, members: list[Claim]) -> Iterator[Step]:
    """Give back the claims whose processes are gone, or out of reach."""
    for claim in members:
        node = scene.nodes.get(claim.node)
        if not (why := _why_gone(claim, node)):
            continue
        step = [Change(claim.id, ClaimReleased(), why)]
        if node and claim.id in node.claimed:
            step.append(Change(node.name, ShareFreed(claim.id), f"{claim.id} was released"))
        if len(members) == 1:
            step.append(Change(cluster.id, ClusterRemoved(), why if cluster.state == "draining" else _headless(why)))
        elif claim.role == HEAD and cluster.state != "draining":
            step.append(Change(cluster.id, ClusterDraining(), _headless(why)))
        if claim.failure and _is_a_setback(scene, claim, cluster):
            step.append(_back_off(scene, claim))
            if node and not claim.app_fault:
                step.append(Change(node.name, NodeFailed(scene.now), last_line(claim.failure)))
        yield step


def _headless(why: str) -> str:
    return f"its head is gone: {why}"


def _why_gone(claim: Claim, node: Node | None) -> str:
    if node is None or node.lost_at:
        return f"{claim.node} was lost"
    if claim.id not in node.claimed:
        return f"the agent of {node.name} restarted"
    if claim.state == "ended":
        return f"it failed on {node.name}: {last_line(claim.failure)}" if claim.failure else "it has stopped"
    return ""


def _is_a_setback(scene: Scene, failed: Claim, cluster: Cluster) -> bool:
    if cluster.state == "draining" or cluster.version != scene.app.version:
        return False
    # A worker that fails beside a failed head says nothing new.
    head = scene.claims[cluster.head]
    return failed is head or not (head.node in scene.silent or _why_gone(head, scene.nodes.get(head.node)))


def _back_off(scene: Scene, claim: Claim) -> Change:
    last = scene.setback
    if last and scene.now < last.until:  # it started before the back-off did
        count, until = last.count, last.until
    else:
        count = last.count + 1 if last and scene.now < last.until + CALM else 1
        longest = _LARGE_BACKOFF if scene.count(True, ["ready"]) >= LARGE else MAX_BACKOFF
        pause = 0 if count == 1 else min(2 ** min(count - 2, 10), longest)
        until = math.floor((scene.now + pause) * 1000) / 1000
    setback = Setback(claim.app, scene.app.aim, count, until, claim.node, claim.failure, claim.app_fault)
    return Change(claim.app, BackedOff(setback), f"failure {count} in a row; next try in {round(until - scene.now)} s")


def _follow_head(scene: Scene, cluster: Cluster, members: list[Claim]) -> Iterator[Step]:
    head = scene.claims.get(cluster.head)
    if not members:
        yield [Change(cluster.id, ClusterRemoved(), "its last claim was released")]
    elif head is None:
        yield from ([_stop(claim, "its head is gone")] for claim in members if not claim.stopping)
    elif cluster.state == "starting" and head.state == "ready":
        yield [Change(cluster.id, ClusterReady(), f"version {cluster.version} is loaded on {cluster.node}")]


def _evacuate(scene: Scene, cluster: Cluster, members: list[Claim]) -> Iterator[Step]:
    if cluster.state == "draining":
        return
    if scene.nodes[cluster.node].draining:
        yield drain(cluster, f"its head's node {cluster.node} is draining")
        return
    for group, count in scene.counts(cluster).items():
        staying = []
        for claim in members:
            if claim.role == group and not claim.stopping:
                if scene.nodes[claim.node].draining:
                    yield [_stop(claim, f"{claim.node} is draining")]
                else:
                    staying.append(claim)
        staying.sort(key=lambda claim: claim.state != "ready")
        yield from ([_stop(claim, f"{group} was scaled to {count}")] for claim in staying[count:])


def _stop(claim: Claim, why: str) -> Change:
    return Change(claim.id, ClaimStopping(), why)
