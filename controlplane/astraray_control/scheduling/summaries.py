"""What an app's scheduler in one pool tells all the servers, so that none has to read another pool's store."""

from astraray_control.model.clusters import Setback
from astraray_control.scheduling.capacity import room
from astraray_control.scheduling.growth import needs_of
from astraray_control.scheduling.plan import Plan
from astraray_control.scheduling.scene import Scene
from astraray_control.scheduling.tending import CALM, LARGE
from astraray_proto.internal_pb2 import Summary


def summarize(scene: Scene, upcoming: Plan, *, with_room: bool) -> Summary:
    app, roster, ready = scene.app, scene.roster, scene.count(states=["ready"])
    summary = Summary(
        app=app.name,
        seq=app.seq,
        new=scene.count(True) - len(scene.moves),
        new_ready=scene.count(True, ["ready"]),
        old=scene.count(False),
        ready=ready,
        unheard=len(scene.unheard),
        stable=scene.count(True, tiers=["stable"]),
        costly=scene.count(True, tiers=["stable", "mixed"]),
        versions=sorted({version for version, _, _ in roster.groups}),
        clean=not scene.clusters and app.name not in scene.world.pool[Setback],
        waiting=upcoming.waiting,
        settled=not (upcoming.steps or upcoming.more or roster.starting),
    )
    if scene.setback and scene.now < scene.setback.until + CALM:
        summary.failure = scene.setback.cause
        summary.crashing = scene.setback.count > 1 and ready < min(scene.wanted, LARGE)
    if roster.restarted:
        claim = scene.claims[next(reversed(roster.restarted))]
        summary.restart = f"the host of {claim.cluster} restarted {claim.restarts} time(s): {claim.restart_cause}"
    if with_room:
        _add_room(scene, upcoming, summary)
    return summary


def _add_room(scene: Scene, upcoming: Plan, summary: Summary) -> None:
    vacancies, blueprints = scene.world.vacancies, scene.world.blueprints(scene.app.name, scene.app.version)
    # An estimate that the planner could not make true would keep this pool's part from going elsewhere.
    stuck = upcoming.waiting and not upcoming.steps and summary.new < scene.wanted and not summary.failure
    for blueprint in blueprints.values():
        needs, counts = needs_of(blueprint), scene.app.counts(blueprint.manifest)
        summary.fits |= all(any(map(need.allows, vacancies.shelves(need.selector))) for need in needs.values())
        if not stuck:
            summary.cheap_room = max(summary.cheap_room, room(vacancies, needs, counts, stable=False))
            summary.stable_room = max(summary.stable_room, room(vacancies, needs, counts, stable=True))
    summary.stuck = bool(stuck)
