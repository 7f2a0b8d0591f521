"""All that one node should be running."""

from collections.abc import Callable

import msgspec

from astraray.manifest import HEAD
from astraray_control.model.apps import App
from astraray_control.model.clusters import Claim, Cluster
from astraray_control.model.nodes import Node
from astraray_control.model.stores import World
from astraray_control.routes import route_to
from astraray_proto.internal_pb2 import Assignment


def assignments(world: World, node: Node, secret_of: Callable[[str], bytes]) -> list[Assignment]:
    return [_assignment(world, world.pool[Claim][id], secret_of) for id in sorted(node.claimed)]


def _assignment(world: World, claim: Claim, secret_of: Callable[[str], bytes]) -> Assignment:
    cluster = world.pool[Cluster][claim.cluster]
    version = world.version(cluster.app, cluster.version)
    assert version, "an app's versions outlive its clusters"
    assignment = Assignment(
        claim=claim.id,
        app=claim.app,
        version=version.number,
        cluster=cluster.id,
        group=claim.role,
        manifest=msgspec.json.encode(version.manifest),
        code=version.code,
        runtime=version.runtime.artifact,
        secret=secret_of(cluster.id),
        stop=claim.stopping,
        head=route_to(cluster),
    )
    if claim.role == HEAD and version.manifest.workers:
        members = (other for other in world.pool.of(Claim, claim.app).values() if other.cluster == cluster.id)
        assignment.workers.update({other.id: other.role for other in members if other.role != HEAD})
        assignment.counts.update(world.root[App][claim.app].counts(version))
    return assignment
