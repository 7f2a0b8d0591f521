"""All that one node should be running."""

from collections.abc import Callable
from statistics import fmean

from astraray.manifest import HEAD
from astraray_control.model.apps import App
from astraray_control.model.clusters import Claim, Cluster
from astraray_control.model.nodes import Node
from astraray_control.model.stores import Blueprint, World
from astraray_proto.internal_pb2 import Assignment, Wanted


def assign(wanted: Wanted, world: World, node: Node, secret_of: Callable[[str], bytes]) -> None:
    """Fill in a node's assignments. The world must know their versions."""
    for id, share in node.claimed.items():
        claim = world.pool[Claim][id]
        cluster = world.pool[Cluster][claim.cluster]
        blueprint = world.blueprints(cluster.app, cluster.version)[cluster.shape]
        version = blueprint.version
        assignment = wanted.assignments.add(
            claim=id,
            app=claim.app,
            version=version.number,
            cluster=cluster.id,
            group=claim.role,
            manifest=blueprint.encoded,
            code=version.code,
            runtime=version.runtimes[cluster.shape].artifact,
            secret=secret_of(cluster.id),
            stop=claim.stopping,
            gpus=share.devices,
        )
        for name, model in version.models.items():
            assignment.models[name] = model.artifact
        if claim.role == HEAD:
            _describe_cluster(assignment, world, cluster, blueprint)
        else:
            assignment.head.node, assignment.head.address = cluster.node, cluster.address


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
