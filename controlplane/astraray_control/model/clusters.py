"""Clusters, their claims, and an app's latest failure, in a pool's store."""

from typing import Literal

from msgspec.structs import force_setattr, replace

from astraray.manifest import HEAD, Resources
from astraray_control.model.apps import app_topic
from astraray_control.store.state import Conflict, Entity, Event, common

Tier = Literal["cheap", "stable", "mixed"]


class Cluster(Entity, frozen=True, omit_defaults=True):
    kind = "clusters"

    id: str
    app: str
    version: int
    node: str
    address: str
    """Of its head's agent, which takes its requests."""
    state: Literal["starting", "ready", "draining"]
    tier: Tier
    """Whether its nodes are evictable, stable, or some of each."""
    shape: str = ""
    """Which of the manifest's."""
    zone: str = ""
    rack: str = ""
    replaces: str = ""
    """A cluster on the wrong tier, which goes once this one is ready."""

    @property
    def head(self) -> str:
        return f"{self.id}.{HEAD}"

    def group(self) -> str:
        return self.app

    def topics(self) -> list[str]:
        return [app_topic(self.app)]


class ClusterEvent(Event, frozen=True):
    entity = Cluster


class ClusterPlaced(ClusterEvent, frozen=True):
    creates = True

    cluster: Cluster

    def apply(self, old: Cluster | None) -> Cluster:
        if old:
            raise Conflict(f"the id {old.id} is taken")
        return self.cluster


class ClusterReady(ClusterEvent, frozen=True):
    def apply(self, cluster: Cluster) -> Cluster:
        return replace(cluster, state="ready")


class ClusterMixed(ClusterEvent, frozen=True):
    def apply(self, cluster: Cluster) -> Cluster:
        return replace(cluster, tier="mixed")


class ClusterDraining(ClusterEvent, frozen=True):
    def apply(self, cluster: Cluster) -> Cluster:
        return replace(cluster, state="draining")


class ClusterRemoved(ClusterEvent, frozen=True):
    def apply(self, cluster: Cluster) -> None:
        return None


class Claim(Entity, frozen=True, omit_defaults=True):
    kind = "claims"

    id: str
    app: str
    version: int
    cluster: str
    role: str
    """ "head", or a worker group."""
    node: str
    resources: Resources
    state: Literal["starting", "ready", "ended"]
    stopping: bool = False
    failure: str = ""
    """Why it ended, if nobody told it to."""
    app_fault: bool = False
    restarts: int = 0
    restart_cause: str = ""

    def share_memory(self, old: "Claim | None") -> None:
        if old:
            for name in ("id", "cluster", "node"):
                force_setattr(self, name, getattr(old, name))
        force_setattr(self, "app", common(self.app))
        force_setattr(self, "resources", common(self.resources))

    def group(self) -> str:
        return self.app

    def topics(self) -> list[str]:
        return [app_topic(self.app)]


class ClaimEvent(Event, frozen=True):
    entity = Claim


class ClaimPlaced(ClaimEvent, frozen=True):
    creates = True

    claim: Claim

    def apply(self, old: Claim | None) -> Claim:
        if old:
            raise Conflict(f"the id {old.id} is taken")
        return self.claim


class ClaimReady(ClaimEvent, frozen=True):
    def apply(self, claim: Claim) -> Claim:
        if claim.state != "starting":
            raise Conflict(f"{claim.id} is {claim.state}")
        return replace(claim, state="ready")


class HostRestarted(ClaimEvent, frozen=True):
    restarts: int
    cause: str

    def apply(self, claim: Claim) -> Claim:
        return replace(claim, restarts=self.restarts, restart_cause=self.cause)


class ClaimStopping(ClaimEvent, frozen=True):
    def apply(self, claim: Claim) -> Claim:
        return replace(claim, stopping=True)


class ClaimEnded(ClaimEvent, frozen=True):
    failure: str
    app_fault: bool

    def apply(self, claim: Claim) -> Claim:
        return replace(claim, state="ended", failure=self.failure, app_fault=self.app_fault)


class ClaimReleased(ClaimEvent, frozen=True):
    def apply(self, claim: Claim) -> None:
        return None


class Setback(Entity, frozen=True):
    """The latest of an app's failures in a row. Nothing of the app is placed before `until`."""

    kind, reborn, kept = "setbacks", True, 64

    app: str
    aim: int
    count: int
    until: float
    node: str
    cause: str
    app_fault: bool

    def topics(self) -> list[str]:
        return [app_topic(self.app)]


class BackedOff(Event, frozen=True):
    entity, creates = Setback, True

    setback: Setback

    def apply(self, old: Setback | None) -> Setback:
        return self.setback


class SetbackCleared(Event, frozen=True):
    entity = Setback

    def apply(self, setback: Setback) -> None:
        return None
