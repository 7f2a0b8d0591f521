"""What a scheduler does next in its pool.

A plan looks only at the clusters that have changed, and is of bounded size. No step counts on another step of the
same plan, so a plan that commits only in part breaks no limit.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from random import Random

from astraray_control.model.clusters import BackedOff, Cluster, ClusterDraining, ClusterRemoved, Setback, SetbackCleared
from astraray_control.scheduling.growth import Growth
from astraray_control.scheduling.scene import Scene
from astraray_control.scheduling.tending import drain, gaps, tend
from astraray_control.store.state import Change, Step

_LOOKS = 4000
_STEPS = 1000


@dataclass(frozen=True)
class Plan:
    steps: Sequence[Step] = ()
    waiting: str = ""
    """Why the app cannot have all that it wants yet."""
    more: bool = False
    """Some clusters are still to be looked at."""


def plan(scene: Scene, rng: Random) -> Plan:
    roster, app = scene.roster, scene.app
    tended = _tend(scene, roster.due)
    steps = [step for own in tended.values() for step in own]
    waiting = ""
    if app.allotted or app.deleting:
        # What is about to go must not be counted among those that stay.
        leaving = any(isinstance(change.event, ClusterDraining | ClusterRemoved) for step in steps for change in step)
        retired = (
            {} if leaving or len(roster.due) > len(tended) else dict(itertools.islice(_retire(scene, tended), _STEPS))
        )
        steps += retired.values()
        if scene.version:
            growth = Growth(scene, rng, tended.keys() | retired.keys())
            growth.decide()
            steps, waiting = steps + growth.steps, growth.waiting
    if len(steps) < _STEPS:
        steps += [step for own in _tend(scene, roster.leaving).values() for step in own]
    if app.deleting and app.name in scene.world.pool[Setback] and not scene.clusters:
        steps.append([Change(app.name, SetbackCleared(), "the app was deleted")])
    return Plan(list(_with_one_setback(steps)), waiting, bool(roster.due or roster.leaving))


def _tend(scene: Scene, due: dict[str, None]) -> dict[str, list[Step]]:
    """A cluster stays due until it is found in order, so a step that is lost is made again."""
    roster, tended, count = scene.roster, {}, 0
    for id in list(itertools.islice(due, _LOOKS)):
        cluster = scene.clusters.get(id)
        if cluster and cluster.state == "draining" and due is roster.due:
            roster.leaving[id] = due.pop(id)
        elif cluster and (steps := tend(scene, cluster)):
            tended[id] = steps
            if (count := count + len(steps)) >= _STEPS:
                break
        elif cluster is None or cluster.state == "draining" or scene.world.blueprint(cluster):
            del due[id]
            if cluster and gaps(scene, cluster):
                roster.short[id] = None
            else:
                roster.short.pop(id, None)
    return tended


def _with_one_setback(steps: list[Step]) -> Iterator[Step]:
    noted = False
    for step in steps:
        backs_off = any(isinstance(change.event, BackedOff) for change in step)
        yield [change for change in step if not isinstance(change.event, BackedOff)] if noted and backs_off else step
        noted |= backs_off


def _retire(scene: Scene, busy: Collection[str]) -> Iterator[tuple[str, Step]]:
    """Take away surplus clusters, and those of other versions as far as the rollout allows."""
    for cluster, why in _unwanted(scene):
        if cluster.id not in busy:
            yield cluster.id, drain(cluster, why)


def _unwanted(scene: Scene) -> Iterator[tuple[Cluster, str]]:
    version, wanted = scene.app.version, scene.wanted
    surplus = scene.count(True) - len(scene.moves) - wanted
    if surplus > 0:
        # A move is given up first, since its two clusters count as one.
        spare = [new for new, _ in scene.moves] or itertools.islice(_least_useful(scene), surplus)
        yield from ((cluster, f"the app needs only {wanted}") for cluster in spare)
        return
    yield from ((old, f"{new.id} is ready on {new.tier} nodes") for new, old in scene.moves if new.state == "ready")
    if not scene.count(False):
        return
    why = f"version {version} replaces it" if scene.version else "the app has no version to run"
    yield from ((cluster, why) for cluster in scene.each(False, ["starting"]))
    unheard = [cluster for cluster in scene.unheard if cluster.version != version]
    serving = scene.count(True, ["ready"]) - (len(scene.unheard) - len(unheard))
    spare_old = scene.count(False, ["ready"]) - max(scene.allotment.fewest - serving, 0)
    heard = (cluster for cluster in scene.each(False, ["ready"]) if cluster.node not in scene.silent)
    yield from ((cluster, why) for cluster in itertools.islice(itertools.chain(unheard, heard), max(spare_old, 0)))


def _least_useful(scene: Scene) -> Iterator[Cluster]:
    """Those that serve nothing come first, then the costly. Those that make up the stable floor come last."""
    yield from (cluster for cluster in scene.unheard if cluster.version == scene.app.version)
    yield from scene.each(True, ["starting"])

    def heard(tier: str) -> Iterator[Cluster]:
        return _crowded_first(scene, (it for it in scene.each(True, ["ready"], [tier]) if it.node not in scene.silent))

    stable = heard("stable")
    yield from heard("mixed")
    yield from itertools.islice(stable, max(scene.count(True, ["ready"], ["stable"]) - scene.allotment.stable, 0))
    yield from heard("cheap")
    yield from stable


def _crowded_first(scene: Scene, clusters: Iterator[Cluster]) -> Iterator[Cluster]:
    """So that an app that shrinks stays in as many zones as it can."""
    gone: Counter[str] = Counter()

    def left_in_its_zone(cluster: Cluster) -> int:
        gone[cluster.zone] += 1
        return scene.roster.domains.get((cluster.version, cluster.zone, None), 0) - gone[cluster.zone]

    yield from sorted(itertools.islice(clusters, _LOOKS), key=left_in_its_zone, reverse=True)
    yield from clusters
