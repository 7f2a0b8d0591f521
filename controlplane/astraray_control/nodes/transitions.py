"""Which of a node's reports, and which of its silences, are worth an event."""

import re
from collections.abc import Sequence

from astraray.errors import InvalidInput
from astraray.manifest import Resources
from astraray_control.model.clusters import Claim, ClaimEnded, ClaimReady, HostRestarted
from astraray_control.model.nodes import Machine, Node, NodeDrained, NodeJoined, NodeLost
from astraray_control.model.stores import World
from astraray_control.scheduling.tending import last_line
from astraray_control.store.state import Change, Step
from astraray_proto import internal_pb2
from astraray_proto.internal_pb2 import ClaimReport, Report

GRACE = 10
"""Seconds, for nodes that report each second. Slower heartbeats get three of theirs, and no less than this."""
_MAX_CAUSE = 8000
_MAX_MACHINE = 8192
_HOST = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?(\.[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?){0,7}")


def check_node_name(name: str) -> None:
    if not _HOST.fullmatch(name):
        raise InvalidInput(f"node name {name[:80]!r} must be like a host name: a-z, 0-9, '-' and '.'")


def check_machine(name: str, told: internal_pb2.Machine, pool: str) -> None:
    check_node_name(name)
    if told.pool != pool:
        raise InvalidInput(f"this server keeps the pool {pool}, and {name} belongs to {told.pool[:60]!r}")
    sane = 0 <= told.cpus <= 1e6 and 0 <= told.gpus <= 1024 and 0 <= told.gpu_speed <= 1e6
    if not sane or told.ByteSize() > _MAX_MACHINE:
        raise InvalidInput(f"{name} describes itself with impossible figures, or in over {_MAX_MACHINE:,} bytes")


def machine_of(told: internal_pb2.Machine) -> Machine:
    gpus = (told.gpu_type, told.gpu_speed or 1, told.gpu_memory) if told.gpus else ("", 1, 0)
    capacity = Resources(told.cpus, told.memory, int(told.gpus))
    labels = dict(sorted(told.labels.items())) or None
    return Machine(told.boot, told.address, told.platform, capacity, *gpus, labels, told.stable, told.builder)


def on_report(
    world: World, name: str, told: internal_pb2.Machine, server: str, connection: str, report: Report
) -> list[Step]:
    node = world.pool[Node].get(name)
    steps: list[Step] = []
    if node is None or node.lost_at or node.connection != connection:
        machine = machine_of(told)
        same = node is not None and node.machine.boot == machine.boot
        why = f"it connected to {server}" if same else f"its agent started, with {machine.capacity}"
        steps.append([Change(name, NodeJoined(name, machine, server, connection, tuple(told.runtimes)), why)])
        if not same:
            return steps
    assert node is not None
    if report.draining and not node.draining:
        steps.append([Change(name, NodeDrained(), "its agent announced that it is leaving")])
    for claim in report.claims:
        if claim.claim in node.claimed and (changes := _on_claim(world.pool[Claim][claim.claim], claim)):
            steps.append(changes)
    return steps


def _on_claim(claim: Claim, told: ClaimReport) -> list[Change]:
    changes = []
    if told.restarts > claim.restarts:
        restarted = HostRestarted(told.restarts, told.restart_cause[-_MAX_CAUSE:])
        changes.append(Change(claim.id, restarted, last_line(told.restart_cause)))
    if told.phase == ClaimReport.READY and claim.state == "starting":
        changes.append(Change(claim.id, ClaimReady(), f"it runs on {claim.node}"))
    if told.phase == ClaimReport.ENDED and claim.state != "ended":
        ended = ClaimEnded(told.detail[-_MAX_CAUSE:], told.app_fault)
        changes.append(Change(claim.id, ended, last_line(told.detail) or "it finished its work"))
    return changes


def losses(overdue: Sequence[Node], silent: int, pool: int, now: float, grace: float) -> list[Step]:
    """Return the losses to declare this second, given how many of the pool's nodes are silent unannounced.

    When many fall silent together, the fault is more likely ours than theirs, so we go slowly.
    """
    unannounced = [node for node in overdue if not node.draining]
    if silent >= 5 and silent > 0.3 * pool:
        unannounced = unannounced[: max(1, pool // 100)]
    return [
        [Change(node.name, NodeLost(node.connection, now), f"it has been silent for over {grace:g} s")]
        for node in (*unannounced, *(node for node in overdue if node.draining))
    ]
