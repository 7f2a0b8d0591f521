"""Nodes, in a pool's store. A node's key carries what is claimed on it, which is why none can be overbooked."""

from collections.abc import Mapping
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from astraray.manifest import Resources
from astraray_control.model.apps import app_topic
from astraray_control.store.state import Conflict, Entity, Event, common

_KEPT_RUNTIMES = 8
_STRIKES_FADE = 600
_LONGEST_AVOIDANCE = 3600
_common_labels = lru_cache(4096)(dict[str, str])


def app_of(id: str) -> str:
    """A cluster's id is `APP.RANDOM`, and its claims' ids go on from there."""
    return id.partition(".")[0]


def short(artifact: str) -> str:
    return artifact[:16]


class Machine(Struct, frozen=True, omit_defaults=True, gc=False):
    boot: str
    """New each time that the agent starts. The claims of an earlier boot died with it."""
    address: str
    platform: str
    capacity: Resources
    gpu_type: str = ""
    gpu_speed: float = 1
    gpu_memory: int = 0
    labels: dict[str, str] | None = None
    stable: bool = False
    builder: bool = False

    def label(self, name: str) -> str:
        return self.labels.get(name, "") if self.labels else ""


class Share(Struct, frozen=True, omit_defaults=True, gc=False):
    cpus: float
    memory: int
    gpus: float = 0
    devices: tuple[int, ...] = ()
    """Which of the node's GPUs it has, or has a part of."""

    @property
    def resources(self) -> Resources:
        return Resources(self.cpus, self.memory, self.gpus)


def spare_gpus(machine: Machine, claimed: Mapping[str, Share]) -> list[float]:
    spare = [1.0] * int(machine.capacity.gpus)
    for share in claimed.values():
        for device in share.devices:
            spare[device] = round(spare[device] - min(share.gpus, 1), 4)
    return spare


def free_of(machine: Machine, claimed: Mapping[str, Share]) -> Resources:
    """Its `gpus` is the most that one claim could get: the untouched GPUs, or else the largest part of one."""
    spare = spare_gpus(machine, claimed)
    return Resources(
        round(machine.capacity.cpus - sum(share.cpus for share in claimed.values()), 4),
        machine.capacity.memory - sum(share.memory for share in claimed.values()),
        spare.count(1) or max(spare, default=0),
    )


class Node(Entity, frozen=True, omit_defaults=True):
    kind, reborn, kept = "nodes", True, 8

    name: str
    machine: Machine
    server: str
    connection: str
    free: Resources
    claimed: dict[str, Share]
    draining: bool = False
    lost_at: float = 0
    runtimes: tuple[str, ...] = ()
    """Those that it most likely holds."""
    strikes: int = 0
    """Its failures in a row."""
    struck_at: float = 0

    @property
    def lost(self) -> bool:
        return self.lost_at > 0

    @property
    def used(self) -> Resources:
        return sum((share.resources for share in self.claimed.values()), Resources())

    @property
    def avoided_until(self) -> float:
        """One failure is bad luck. From the second on it is avoided, for a minute and then twice as long each time."""
        return self.struck_at + min(15 * 2 ** min(self.strikes, 10), _LONGEST_AVOIDANCE) if self.strikes > 1 else 0

    def share_for(self, need: Resources) -> Share:
        """A part of a GPU goes on the fullest one that has room, which keeps the others whole."""
        if not need.gpus:
            return Share(need.cpus, need.memory)
        spare = spare_gpus(self.machine, self.claimed)
        fitting = sorted((at for at, room in enumerate(spare) if room >= min(need.gpus, 1)), key=spare.__getitem__)
        return Share(need.cpus, need.memory, need.gpus, tuple(fitting[: max(int(need.gpus), 1)]))

    def share_memory(self, old: "Node | None") -> None:
        machine = self.machine
        if old and old.machine == machine:
            force_setattr(self, "machine", old.machine)
        else:
            force_setattr(machine, "platform", common(machine.platform))
            force_setattr(machine, "capacity", common(machine.capacity))
            if machine.labels:
                force_setattr(machine, "labels", _common_labels(tuple(machine.labels.items())))
        force_setattr(self, "server", common(self.server))
        force_setattr(self, "free", common(self.free))

    def topics(self) -> list[str]:
        return [app_topic(app_of(claim)) for claim in self.claimed] if self.lost or self.draining else []


class NodeEvent(Event, frozen=True, omit_defaults=True):
    entity = Node


class NodeJoined(NodeEvent, frozen=True):
    creates = True

    name: str
    machine: Machine
    server: str
    connection: str
    runtimes: tuple[str, ...] = ()

    def apply(self, old: Node | None) -> Node:
        if old and old.machine.boot == self.machine.boot:
            return replace(old, server=self.server, connection=self.connection, lost_at=0)
        node = Node(self.name, self.machine, self.server, self.connection, self.machine.capacity, {})
        node = replace(node, runtimes=self.runtimes[-_KEPT_RUNTIMES:]) if self.runtimes else node
        return replace(node, strikes=old.strikes, struck_at=old.struck_at) if old else node


class NodeDrained(NodeEvent, frozen=True, omit_defaults=False):
    draining: bool = True

    def apply(self, node: Node) -> Node:
        return replace(node, draining=self.draining)


class NodeFailed(NodeEvent, frozen=True):
    at: float

    def apply(self, node: Node) -> Node:
        in_a_row = self.at < max(node.struck_at, node.avoided_until) + _STRIKES_FADE
        return replace(node, strikes=node.strikes + 1 if in_a_row else 1, struck_at=self.at)


class NodeLost(NodeEvent, frozen=True):
    connection: str
    at: float

    def apply(self, node: Node) -> Node:
        if node.lost or node.connection != self.connection:
            raise Conflict(f"{node.name} is lost already, or has connected again")
        return replace(node if node.draining else NodeFailed(self.at).apply(node), lost_at=self.at)


class NodeForgotten(NodeEvent, frozen=True):
    def apply(self, node: Node) -> None:
        if not node.lost or node.claimed:
            raise Conflict(f"{node.name} is back, or still has claims")


class ShareTaken(NodeEvent, frozen=True):
    claim: str
    share: Share
    boot: str
    runtime: str

    def apply(self, node: Node) -> Node:
        share, free = self.share, node.free
        claimed = {**node.claimed, self.claim: share}
        free = Resources(round(free.cpus - share.cpus, 4), free.memory - share.memory, free.gpus)
        fits = free.cpus >= 0 and free.memory >= 0 and node.machine.boot == self.boot
        if fits and share.gpus:
            fits, free = min(spare_gpus(node.machine, claimed)) >= 0, free_of(node.machine, claimed)
        if not fits or node.lost_at or node.draining:
            raise Conflict(f"{node.name} no longer has room for {self.claim}")
        runtimes = node.runtimes if self.runtime in node.runtimes else (*node.runtimes, self.runtime)[-_KEPT_RUNTIMES:]
        return replace(node, claimed=claimed, free=free, runtimes=runtimes)


class ShareFreed(NodeEvent, frozen=True):
    claim: str

    def apply(self, node: Node) -> Node:
        claimed = {claim: share for claim, share in node.claimed.items() if claim != self.claim}
        return replace(node, claimed=claimed, free=free_of(node.machine, claimed))
