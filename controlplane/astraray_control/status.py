"""The state, as `status` and `nodes` show it."""

from collections.abc import Collection, Mapping
from random import Random

from astraray.manifest import HEAD
from astraray_control.model.clusters import Claim, Cluster
from astraray_control.model.nodes import Node
from astraray_control.scheduling.plan import CALM, Scene, last_line, plan
from astraray_proto import api_pb2
from astraray_proto.internal_pb2 import ClaimReport

_CLUSTERS_SHOWN = 200


def app_status(scene: Scene, demand: float, reports: Mapping[str, ClaimReport] | None) -> api_pb2.AppStatus:
    """Without `reports`, the clusters are left out."""
    app, version = scene.app, scene.version
    upcoming = plan(scene, Random(0))
    ready = [cluster for cluster in scene.live if cluster.state == "ready" and cluster.node not in scene.silent]
    claims = [claim for cluster in scene.live for claim in scene.members[cluster.id] if not claim.stopping]
    starting = any(claim.state == "starting" for claim in claims)
    setback = scene.setback if scene.setback and scene.now < scene.setback.until + CALM else None
    restarted = max(claims, key=lambda claim: claim.restarts, default=None)
    failure = app.failure
    if setback:
        failure = setback.cause
    elif restarted and restarted.restarts and not failure:
        failure = f"the host of {restarted.cluster} restarted {restarted.restarts} time(s): {restarted.restart_cause}"

    if app.deleting:
        state = "deleting"
    elif version is None:
        state = "failed"
    elif scene.wanted == 0:
        state = "idle"
    elif setback and setback.count > 1 and len(ready) < scene.wanted:
        state = "crashing"
    elif scene.old or not app.proven:
        state = "deploying"
    else:
        state = "serving" if ready else "waiting"

    low, high = app.sizing.scale.bounds
    status = api_pb2.AppStatus(
        name=app.name,
        state=state,
        version=app.version,
        ready=len(ready),
        wanted=scene.wanted,
        min_clusters=low,
        max_clusters=high,
        waiting=upcoming.waiting,
        failure=failure,
        failed_version=app.failed_version,
        settled=not (upcoming.steps or scene.old or starting) and (scene.wanted == 0 or (app.proven and bool(ready))),
        demand=demand,
    )
    if version:
        status.python, status.ray = version.runtime.python, version.runtime.ray
        status.workers.update(app.counts(version))
    if reports is not None:
        shown = sorted(scene.clusters.values(), key=lambda cluster: (-cluster.version, cluster.node, cluster.id))
        status.clusters.extend(_cluster(scene, cluster, reports) for cluster in shown[:_CLUSTERS_SHOWN])
    return status


def _cluster(scene: Scene, cluster: Cluster, reports: Mapping[str, ClaimReport]) -> api_pb2.Cluster:
    head = reports.get(cluster.head, ClaimReport())
    members = sorted(scene.members[cluster.id], key=lambda claim: (claim.role != HEAD, claim.id))
    return api_pb2.Cluster(
        id=cluster.id,
        version=cluster.version,
        state=cluster.state,
        members=[_member(scene, claim, reports.get(claim.id, ClaimReport())) for claim in members],
        running=head.running,
        queued=head.queued,
        weight=head.weight,
    )


def _member(scene: Scene, claim: Claim, report: ClaimReport) -> api_pb2.Member:
    return api_pb2.Member(
        claim=claim.id,
        group=claim.role,
        node=claim.node,
        state="stopping" if claim.stopping else claim.state,
        detail="its node is silent" if claim.node in scene.silent else last_line(report.detail),
    )


def node_status(node: Node, pool: str, silent: Collection[str]) -> api_pb2.Node:
    capacity, used = node.machine.capacity, node.used
    return api_pb2.Node(
        name=node.name,
        pool=pool,
        state="lost" if node.lost else "draining" if node.draining else "suspect" if node.name in silent else "ready",
        address=node.machine.address,
        platform=node.machine.platform,
        cpus=capacity.cpus,
        memory=capacity.memory,
        gpus=capacity.gpus,
        claimed_cpus=used.cpus,
        claimed_memory=used.memory,
        claimed_gpus=used.gpus,
        claims=sorted(node.claimed),
        boot=node.machine.boot,
    )
