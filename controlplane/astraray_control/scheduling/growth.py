"""New claims: workers that clusters lack, new clusters, and clusters that move between cheap and stable nodes."""

import itertools
from collections.abc import Collection
from functools import cached_property
from random import Random

from astraray.manifest import HEAD
from astraray_control.model.clusters import Claim, ClaimPlaced, Cluster, ClusterMixed, ClusterPlaced, Tier
from astraray_control.model.nodes import short
from astraray_control.model.stores import Blueprint
from astraray_control.scheduling.capacity import obstacles
from astraray_control.scheduling.placement import Leanings, Need, Placer, Policy, Spot, needs_by_role, roles_of
from astraray_control.scheduling.scene import Scene
from astraray_control.scheduling.tending import gaps
from astraray_control.store.drafts import MAX_STEP
from astraray_control.store.state import Change, Step

CLAIMS_IN_A_PLAN = 1000
_CLAIMS_IN_A_STEP = (MAX_STEP - 1) // 2


def needs_of(blueprint: Blueprint) -> dict[str, Need]:
    runtime = blueprint.version.runtimes[blueprint.shape]
    return needs_by_role(blueprint.manifest, runtime.platform, short(runtime.artifact))


class Growth:
    def __init__(self, scene: Scene, rng: Random, busy: Collection[str]) -> None:
        """`busy` are the clusters that other steps of this plan change."""
        self._scene = scene
        self._rng = rng
        self._busy = busy
        self._needs: dict[tuple[int, str], dict[str, Need]] = {}
        self._no_room: set[tuple[str, Policy]] = set()
        self._reasons: dict[str, str] = {}
        self._claims = 0
        self.steps: list[Step] = []
        self.waiting = ""

    def decide(self) -> None:
        scene, allotment = self._scene, self._scene.allotment
        headroom = allotment.most - scene.count()
        missing = min(scene.wanted - scene.count(True) + len(scene.moves), headroom)
        if scene.setback and scene.now < scene.setback.until:
            if missing > 0 or scene.roster.short:
                pause = scene.setback.until - scene.now
                self.waiting = f"backing off for {pause:.0f} s after {scene.setback.count} failures in a row"
            return
        self._fill_gaps()
        # Until a move is complete, its two clusters count as the one that will stay.
        stable = scene.count(True, tiers=["stable"]) - sum(old.tier == "stable" for _, old in scene.moves)
        for _ in range(missing):
            if self._claims >= CLAIMS_IN_A_PLAN or self._placer.worn:
                return
            tier = self._add("stable first" if stable < allotment.stable else "cheap first")
            if tier is None:
                self.waiting = "; ".join(self._reasons.values()) + ("" if self.steps else self._way_out())
                return
            stable += tier == "stable"
        if missing <= 0 and not scene.count(False) and scene.count(True) - len(scene.moves) == scene.wanted:
            self._move(stable, headroom)

    @cached_property
    def _placer(self) -> Placer:
        scene, roster, version = self._scene, self._scene.roster, self._scene.app.version
        blueprints = scene.world.blueprints(scene.app.name, version).values()
        members = scene.wanted * max(1 + sum(scene.app.counts(it.manifest).values()) for it in blueprints)
        shunned = scene.setback.node if scene.setback and not scene.setback.app_fault else ""
        on_node = roster.on_node.get(version, {})
        leanings = Leanings(scene.silent, scene.now, shunned, members, on_node, roster.domains, version, scene.turf)
        return Placer(scene.world.vacancies, leanings, self._rng)

    def _needs_of(self, blueprint: Blueprint) -> dict[str, Need]:
        key = blueprint.version.number, blueprint.shape
        return self._needs.get(key) or self._needs.setdefault(key, needs_of(blueprint))

    def _fill_gaps(self) -> None:
        scene, short = self._scene, self._scene.roster.short
        for id in list(itertools.islice(short, CLAIMS_IN_A_PLAN)):
            short[id] = short.pop(id)  # to the back, so that clusters which find no room don't hold up the others
            cluster = scene.clusters[id]
            if id in self._busy or id in scene.roster.due or not (blueprint := scene.world.blueprint(cluster)):
                continue
            beside = [scene.nodes[claim.node] for claim in scene.members(id) if not claim.stopping]
            policy: Policy = "stable first" if cluster.tier == "stable" and scene.allotment.stable else "cheap first"
            for group in gaps(scene, cluster)[: max(CLAIMS_IN_A_PLAN - self._claims, 0)]:
                need = self._needs_of(blueprint)[group]
                spots = self._placer.place([(self._claim_id(id, group), need)], policy, beside)
                if spots is None:
                    self.waiting = self.waiting or obstacles(scene.world.vacancies, need, scene.silent)
                    break
                step = self._claim(cluster, need, spots[0], f"its cluster is short of a {group} worker")
                if cluster.tier not in ("mixed", _tier(spots)):
                    step.append(Change(id, ClusterMixed(), f"its new worker is on a {_tier(spots)} node"))
                self.steps.append(step)
                beside.append(spots[0].node)

    def _move(self, stable: int, headroom: int) -> None:
        """Raise the floor on stable nodes, or go back to cheap ones."""
        scene, floor = self._scene, self._scene.allotment.stable
        moving = {cluster.id for pair in scene.moves for cluster in pair}
        tiers = ["mixed", "cheap"] if stable < floor else ["mixed", "stable"] if stable > floor else ["mixed"]
        for cluster in scene.each(True, ["ready"], tiers):
            if cluster.id in moving or cluster.id in self._busy:
                continue
            at_floor = stable == floor and cluster.tier != "mixed"
            if at_floor or headroom <= 0 or self._claims >= CLAIMS_IN_A_PLAN:
                return
            tier = self._add("stable only" if stable < floor else "cheap only", cluster.id)
            if tier is None:
                if stable < floor:
                    self.waiting = (
                        f"{floor - stable} more belong on stable nodes, but {'; '.join(self._reasons.values())}"
                    )
                return
            stable += (tier == "stable") - (cluster.tier == "stable")
            headroom -= 1

    def _add(self, policy: Policy, replaces: str = "") -> Tier | None:
        """Place a cluster of the first shape that has room."""
        scene, app = self._scene, self._scene.app
        id = f"{app.name}.{self._rng.getrandbits(48):012x}"
        for shape, blueprint in scene.world.blueprints(app.name, app.version).items():
            if (shape, policy) in self._no_room:
                continue
            by_role = self._needs_of(blueprint)
            claims = [(self._claim_id(id, role), by_role[role]) for role in roles_of(app.counts(blueprint.manifest))]
            spots = self._placer.place(claims, policy)
            if spots is None:
                self._no_room.add((shape, policy))
                if policy != "cheap only" and self._placer.stuck:
                    why = obstacles(scene.world.vacancies, self._placer.stuck, scene.silent, stable=bool(replaces))
                    self._reasons[shape] = f"as {shape}, {why}" if shape else why
                continue
            head, tier = spots[0].node, _tier(spots)
            where = head.machine.label("zone"), head.machine.label("rack")
            cluster = Cluster(
                id, app.name, app.version, head.name, head.machine.address, "starting", tier, shape, *where, replaces
            )
            why = (
                f"{replaces} moves to {tier} nodes" if replaces else f"version {app.version} should have {scene.wanted}"
            )
            step = [Change(id, ClusterPlaced(cluster), why)]
            # Workers that don't fit in one transaction are gaps for the next plan.
            for (_, need), spot in zip(claims[:_CLAIMS_IN_A_STEP], spots, strict=False):
                step += self._claim(cluster, need, spot, "its cluster is new")
            self.steps.append(step)
            return tier
        return None

    def _claim_id(self, cluster: str, role: str) -> str:
        return f"{cluster}.{HEAD}" if role == HEAD else f"{cluster}.{role}.{self._rng.getrandbits(40):010x}"

    def _claim(self, cluster: Cluster, need: Need, spot: Spot, why: str) -> list[Change]:
        id, node = spot.taken.claim, spot.node.name
        claim = Claim(id, cluster.app, cluster.version, cluster.id, need.role, node, need.share, "starting")
        self._claims += 1
        return [Change(node, spot.taken, f"{id} was placed here"), Change(id, ClaimPlaced(claim), f"on {node}: {why}")]

    def _way_out(self) -> str:
        """Advice for a rollout that will not go on by itself."""
        scene = self._scene
        if not scene.count(False) or scene.count(states=["ready"]) < len(scene.clusters):
            return ""
        more = scene.app.rollout.unavailable(scene.app.sizing.clusters) + 1
        return (
            f". Add a node, or deploy with `max_unavailable = {more}` under [rollout] so that an old cluster makes room"
        )


def _tier(spots: list[Spot]) -> Tier:
    stable = {spot.node.machine.stable for spot in spots}
    return "mixed" if len(stable) > 1 else "stable" if True in stable else "cheap"
