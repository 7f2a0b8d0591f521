"""Which of a node's reports, and which of its silences, are worth an event."""

from collections.abc import Sequence

from astraray_control.model.clusters import Claim, ClaimEnded, ClaimReady, HostRestarted
from astraray_control.model.nodes import Machine, Node, NodeDrained, NodeJoined, NodeLost
from astraray_control.model.stores import World
from astraray_control.scheduling.plan import last_line
from astraray_control.store.commits import Step
from astraray_control.store.state import Change
from astraray_proto.internal_pb2 import ClaimReport, Report

GRACE = 10
SUSPECT_AFTER = 2.5
_MAX_CAUSE = 8000


def on_report(world: World, name: str, machine: Machine, server: str, connection: str, report: Report) -> list[Step]:
    node = world.pool[Node].get(name)
    steps: list[Step] = []
    if node is None or node.lost or node.connection != connection:
        same = node is not None and node.machine.boot == machine.boot
        why = f"it connected to {server}" if same else f"its agent started, with {machine.capacity}"
        steps.append([Change(name, NodeJoined(name, machine, server, connection), why)])
        if not same:
            return steps
    assert node is not None
    if report.draining and not node.draining:
        steps.append([Change(name, NodeDrained(), "its agent announced that it is leaving")])
    for told in report.claims:
        if told.claim in node.claimed and (changes := _on_claim(world.pool[Claim][told.claim], told)):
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


def losses(overdue: Sequence[Node], silent: int, pool: int) -> list[Step]:
    """Return the losses to declare this second, given how many of the pool's nodes are silent unannounced.

    When many fall silent together, the fault is more likely ours than theirs, so we go slowly.
    """
    unannounced = [node for node in overdue if not node.draining]
    if silent >= 5 and silent > 0.3 * pool:
        unannounced = unannounced[: max(1, pool // 100)]
    return [
        [Change(node.name, NodeLost(node.connection), f"it has been silent for over {GRACE} s")]
        for node in (*unannounced, *(node for node in overdue if node.draining))
    ]
