"""All that one node should be running."""

from collections.abc import Callable, Collection
from statistics import fmean

from astraray.manifest import HEAD
from astraray_control.model.apps import App
from astraray_control.model.clusters import Claim, Cluster
from astraray_control.model.nodes import Node
from astraray_control.model.stores import Blueprint, World
from astraray_control.vault.decisions import values_for
from astraray_proto.internal_pb2 import Assignment, Wanted


def assign(
    wanted: Wanted,
    world: World,
    node: Node,
    secret_of: Callable[[str], bytes],
    changed: Collection[str] | None = None,
    secrets_key: bytes = b"",
) -> None:
    """Fill in a node's assignments, or only those that have `changed`. The world must know their versions.

    This is the only place where secrets leave a server. Without their key, they don't.
    """
    claims, clusters = world.pool[Claim], world.pool[Cluster]
    for id, share in node.claimed.items():
        if changed is not None and id not in changed:
            wanted.unchanged.append(id)
            continue
        claim = claims[id]
        cluster = clusters[claim.cluster]
        blueprint = world.blueprints(cluster.app, cluster.version)[cluster.shape]
        assignment = wanted.assignments.add()
        assignment.MergeFromString(blueprint.assignment)
        assignment.claim, assignment.cluster, assignment.group = id, cluster.id, claim.role
        assignment.secret, assignment.stop = secret_of(cluster.id), claim.stopping
        if blueprint.version.secrets and secrets_key:
            assignment.secrets.update(values_for(world, secrets_key, blueprint.version))
        if share.devices:
            assignment.gpus.extend(share.devices)
        if claim.role == HEAD:
            _describe_cluster(assignment, world, cluster, blueprint)
        else:
            head = assignment.head
            head.node, head.address = cluster.node, cluster.address


def _describe_cluster(assignment: Assignment, world: World, cluster: Cluster, blueprint: Blueprint) -> None:
    manifest, speeds = blueprint.manifest, []
    for id in world.rosters[cluster.app].members[cluster.id]:
        member = world.pool[Claim][id]
        if member.role != HEAD:
            assignment.workers[id] = member.role
        if member.resources.gpus and (node := world.pool[Node].get(member.node)):
            speeds.append(manifest.shape(member.role).speed_on(node.machine.gpu_type, node.machine.gpu_speed))
    assignment.speed = fmean(speeds) if speeds else 1
    if manifest.workers:
        assignment.counts.update(world.root[App][cluster.app].counts(manifest))
