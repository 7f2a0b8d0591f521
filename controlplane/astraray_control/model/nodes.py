"""Nodes, in a pool's store. A node's key carries what is claimed on it, which is why none can be overbooked."""

from msgspec import Struct
from msgspec.structs import replace

from astraray.manifest import Resources
from astraray_control.model.apps import app_topic
from astraray_control.store.state import Conflict, Entity, Event


def node_topic(node: str) -> str:
    return f"node:{node}"


def app_of(id: str) -> str:
    """A cluster's id is `APP.RANDOM`, and its claims' ids go on from there."""
    return id.partition(".")[0]


class Machine(Struct, frozen=True):
    boot: str
    """New each time that the agent starts. The claims of an earlier boot died with it."""
    address: str
    platform: str
    capacity: Resources


class Node(Entity, frozen=True):
    kind = "nodes"

    name: str
    machine: Machine
    server: str
    connection: str
    draining: bool = False
    lost: bool = False
    claimed: dict[str, Resources] = {}

    @property
    def used(self) -> Resources:
        return sum(self.claimed.values(), Resources())

    @property
    def free(self) -> Resources:
        return self.machine.capacity - self.used

    def topics(self) -> list[str]:
        return [node_topic(self.name), *(app_topic(app_of(claim)) for claim in self.claimed)]


class NodeEvent(Event, frozen=True):
    entity = Node


class NodeJoined(NodeEvent, frozen=True):
    creates = True

    name: str
    machine: Machine
    server: str
    connection: str

    def apply(self, old: Node | None) -> Node:
        node = Node(self.name, self.machine, self.server, self.connection)
        if old is None or old.machine.boot != self.machine.boot:
            return node
        return replace(node, draining=old.draining, claimed=old.claimed)


class NodeDrained(NodeEvent, frozen=True):
    draining: bool = True

    def apply(self, node: Node) -> Node:
        return replace(node, draining=self.draining)


class NodeLost(NodeEvent, frozen=True):
    connection: str

    def apply(self, node: Node) -> Node:
        if node.lost or node.connection != self.connection:
            raise Conflict(f"{node.name} is lost already, or has connected again")
        return replace(node, lost=True)


class ShareTaken(NodeEvent, frozen=True):
    claim: str
    resources: Resources
    boot: str

    def apply(self, node: Node) -> Node:
        if node.lost or node.draining or node.machine.boot != self.boot or not node.free.covers(self.resources):
            raise Conflict(f"{node.name} no longer has room for {self.claim}")
        return replace(node, claimed={**node.claimed, self.claim: self.resources})


class ShareFreed(NodeEvent, frozen=True):
    claim: str

    def apply(self, node: Node) -> Node:
        return replace(node, claimed={claim: share for claim, share in node.claimed.items() if claim != self.claim})
