"""The state, as `status` and `nodes` show it."""

import itertools
from collections.abc import Collection, Mapping

from astraray.manifest import HEAD
from astraray_control.model.apps import Allotment, App, Version
from astraray_control.model.clusters import Claim, Cluster
from astraray_control.model.nodes import Node
from astraray_control.model.stores import World
from astraray_control.scheduling.allotting import PoolView, allot
from astraray_control.scheduling.scene import Scene
from astraray_control.scheduling.tending import last_line
from astraray_proto import api_pb2
from astraray_proto.internal_pb2 import ClaimReport, Report, Summary

CLUSTERS_SHOWN = 200
_MEMBERS_SHOWN = 2000


def app_status(app: App, version: Version | None, pools: Mapping[str, PoolView], demand: float) -> api_pb2.AppStatus:
    """All but its clusters, from the pools' summaries."""
    wanted = app.sizing.clusters if version else 0
    told = {pool: view.summary or Summary() for pool, view in pools.items() if pool in app.allotments}
    current = [summary for summary in told.values() if summary.seq >= app.seq]
    ready = sum(summary.ready - summary.unheard for summary in told.values())
    old = any(summary.old for pool, summary in told.items() if not pools[pool].away)
    if app.deleting:
        state = "deleting"
    elif version is None:
        state = "failed"
    elif wanted == 0:
        state = "idle"
    elif any(summary.crashing for summary in current):
        state = "crashing"
    elif old or not app.proven:
        state = "deploying"
    else:
        state = "serving" if ready else "waiting"

    at_rest = all(pools[pool].away or (it.seq >= app.seq and it.settled) for pool, it in told.items())
    at_rest = at_rest and app.allotted and not old and not allot(app, version, pools)
    failures = [*(it.failure for it in current), app.failure, *(it.restart for it in told.values())]
    low, high = app.sizing.scale.bounds
    status = api_pb2.AppStatus(
        name=app.name,
        state=state,
        version=app.version,
        ready=ready,
        wanted=wanted,
        min_clusters=low,
        max_clusters=high,
        waiting=_waiting(app, wanted, pools, told),
        failure=next(filter(None, failures), ""),
        failed_version=app.failed_version,
        settled=at_rest and (wanted == 0 or (app.proven and ready > 0)),
        demand=demand,
        updated=sum(summary.new_ready for summary in current),
        outdated=sum(summary.old for summary in told.values()),
    )
    for pool, summary in told.items():
        status.pools.add(
            pool=pool,
            wanted=app.allotments.get(pool, Allotment()).clusters,
            ready=summary.ready - summary.unheard,
            starting=max(summary.new - summary.new_ready, 0),
            up=not pools[pool].away,
        )
    if version:
        runtime = next(iter(version.runtimes.values()))
        status.python, status.ray = runtime.python, runtime.ray
        for manifest in reversed(version.manifest.variants().values()):
            status.workers.update(app.counts(manifest))
    return status


def _waiting(app: App, wanted: int, pools: Mapping[str, PoolView], told: Mapping[str, Summary]) -> str:
    reasons = []
    for pool, summary in told.items():
        if pools[pool].away:
            if app.allotments[pool].clusters or not summary.clean:
                reasons.append(f"the servers of pool {pool} do not answer, or have lost their etcd")
        elif summary.waiting and summary.seq >= app.seq:
            reasons.append(f"in pool {pool}, {summary.waiting}" if len(pools) > 1 else summary.waiting)
    if app.allotted and sum(part.clusters for part in app.allotments.values()) < wanted:
        reasons.append("no pool that it may use has a server")
    return "; ".join(reasons[:5])


def clusters_shown(scene: Scene) -> list[Cluster]:
    """Of a large app, those that are not simply serving come first."""
    every = itertools.chain(*(scene.each(states=[state]) for state in ("starting", "draining", "ready")))
    shown, members = [], 0
    for cluster in itertools.islice(every, CLUSTERS_SHOWN):
        shown.append(cluster)
        if (members := members + len(scene.roster.members.get(cluster.id, ()))) > _MEMBERS_SHOWN:
            break
    return shown


def cluster_status(scene: Scene, cluster: Cluster, reports: Mapping[str, ClaimReport]) -> api_pb2.Cluster:
    head = reports.get(cluster.head, ClaimReport())
    members = sorted(scene.members(cluster.id), key=lambda claim: (claim.role != HEAD, claim.id))
    told = [reports.get(claim.id, ClaimReport()) for claim in members]
    return api_pb2.Cluster(
        id=cluster.id,
        version=cluster.version,
        state=cluster.state,
        members=[_member(scene, claim, report) for claim, report in zip(members, told, strict=True)],
        running=head.running,
        queued=head.queued,
        weight=head.weight,
        pool=scene.world.pool.pool,
        shape=cluster.shape,
        tier=cluster.tier,
        engines=sorted({engine for report in told for engine in report.engines}),
    )


def _member(scene: Scene, claim: Claim, report: ClaimReport) -> api_pb2.Member:
    return api_pb2.Member(
        claim=claim.id,
        group=claim.role,
        node=claim.node,
        state="stopping" if claim.stopping else claim.state,
        detail="its node is silent" if claim.node in scene.silent else last_line(report.detail),
    )


def node_state(node: Node, silent: Collection[str]) -> str:
    return "lost" if node.lost_at else "draining" if node.draining else "suspect" if node.name in silent else "ready"


def node_status(
    node: Node, pool: str, silent: Collection[str], now: float, report: Report | None = None
) -> api_pb2.Node:
    machine, used = node.machine, node.used
    return api_pb2.Node(
        name=node.name,
        pool=pool,
        state=node_state(node, silent),
        address=machine.address,
        platform=machine.platform,
        cpus=machine.capacity.cpus,
        memory=machine.capacity.memory,
        gpus=machine.capacity.gpus,
        claimed_cpus=used.cpus,
        claimed_memory=used.memory,
        claimed_gpus=used.gpus,
        claims=sorted(node.claimed),
        boot=machine.boot,
        stable=machine.stable,
        labels=machine.labels,
        gpu_type=machine.gpu_type,
        gpu_speed=machine.gpu_speed,
        gpu_memory=machine.gpu_memory,
        gpu_utilization=report.gpu_utilization if report else 0,
        builder=machine.builder,
        avoided=node.avoided_until > now,
    )


def node_totals(world: World, silent: Collection[str]) -> list[api_pb2.NodeTotal]:
    """From the shelves, so that it reads only the nodes that are silent or have GPUs."""
    nodes, pool = world.pool[Node], world.pool.pool
    totals = {state: api_pb2.NodeTotal(pool=pool, state=state) for state in ("ready", "suspect", "draining", "lost")}

    def add(state: str, node: Node, times: int) -> None:
        total, capacity = totals[state], node.machine.capacity
        total.nodes += times
        total.cpus += times * capacity.cpus
        total.claimed_cpus += times * (capacity.cpus - node.free.cpus)
        total.gpus += times * capacity.gpus
        total.claimed_gpus += times * node.used.gpus if capacity.gpus else 0

    for shelf, bag in world.vacancies.shelves().items():
        for name in bag if shelf.capacity.gpus else bag.items[:1]:
            add("draining" if shelf.draining else "ready", nodes[name], 1 if shelf.capacity.gpus else len(bag))
    for node in filter(None, map(nodes.get, silent)):
        if node_state(node, silent) == "suspect":
            add("ready", node, -1)
            add("suspect", node, 1)
    totals["lost"].nodes = len(world.vacancies.lost)
    return [total for total in totals.values() if total.nodes]
