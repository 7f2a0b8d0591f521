"""Which pods of one kind to create, drain and delete. No I/O.

A pod that has joined is deleted only once the servers say that it is draining and empty. So a claim that lands on it
just as it is chosen moves in good order, and a provider that restarts half-way carries on.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from astraray_ops.kubernetes.pods import Pod
from astraray_ops.kubernetes.settings import Kind
from astraray_proto.providers_pb2 import NodeUse

AT_ONCE = 50
LOST_FOR = 60
"""Seconds for which a lost node's pod is left, in case its container is only restarting."""
SLOW_AFTER, STUCK_AFTER, TROUBLED_FOR = 180, 10, 300


@dataclass
class Orders:
    create: int = 0
    drain: dict[str, str] = field(default_factory=dict)
    delete: dict[str, str] = field(default_factory=dict)
    """Each with the reason."""


@dataclass
class Stock:
    kind: Kind
    revision: str
    trouble: str = ""
    """Why its latest pods did not come."""
    _troubled_at: float = 0
    _surplus_since: float | None = None
    _absent_since: dict[str, float] = field(default_factory=dict)

    def note_trouble(self, why: str, now: float) -> None:
        """It is remembered after the pods are gone, or claims would keep coming back to a full Kubernetes cluster."""
        self.trouble, self._troubled_at = why, now

    def decide(self, pods: Sequence[Pod], uses: Mapping[str, NodeUse], needed: int, now: float) -> Orders:
        """`uses` has the pods that have joined, and `needed` is how many empty ones the waiting claims would take."""
        self._watch_absent(pods, uses, now)
        orders, kind = Orders(), self.kind
        for pod in pods:
            if not pod.deleted and (why := self._done_with(pod, uses.get(pod.name), now)):
                orders.delete[pod.name] = why
        usable = sorted(
            (pod for pod in pods if is_usable(pod, uses) and pod.name not in orders.delete),
            key=lambda pod: (pod.name in uses, _claims(pod, uses), pod.revision == self.revision, pod.name),
        )
        free = [pod for pod in usable if not _claims(pod, uses)]
        outdated = [pod for pod in usable if pod.revision != self.revision]
        wanted = kind.spare + needed + bool(outdated)  # the extra one shows that the new revision can join
        # Pods that are slow to go must not stop their replacements, nor pile up without end.
        room = min(kind.max - len(usable), 2 * kind.max - len(pods))
        orders.create = max(min(wanted - len(free), room, AT_ONCE), 0)

        self._surplus_since = None if len(free) <= wanted else self._surplus_since or now
        calm = not (orders.create or needed) and len(usable) == len(pods) and not self._absent_since
        calm = calm and not any(uses[pod.name].starting for pod in usable)
        step = max(len(usable) // 10, 1)
        if (excess := len(usable) - kind.max) > 0:
            going, why = free[:excess] or usable[: min(excess, step) * calm], "the provider has more pods than its max"
        elif self._surplus_since and now >= self._surplus_since + kind.idle_timeout:
            going, why = free[: len(free) - wanted], "its pod is idle, and not needed as a spare"
        else:
            going, why = outdated[: step * calm], "its pod's settings have changed"
        for pod in going:
            (orders.drain if pod.name in uses else orders.delete)[pod.name] = why
        return orders

    def _watch_absent(self, pods: Sequence[Pod], uses: Mapping[str, NodeUse], now: float) -> None:
        absent = [pod for pod in pods if not pod.doomed and (pod.name not in uses or uses[pod.name].state == "lost")]
        self._absent_since = {pod.name: self._absent_since.get(pod.name, now) for pod in absent}
        if now > self._troubled_at + TROUBLED_FOR:
            self.trouble = ""
        for pod in absent:
            if now > self._absent_since[pod.name] + (STUCK_AFTER if pod.stuck else SLOW_AFTER):
                self.note_trouble(pod.stuck or f"{pod.name} has not joined; see its log", now)

    def _done_with(self, pod: Pod, use: NodeUse | None, now: float) -> str:
        if pod.finished:
            return "it has ended"
        if use is None:
            return pod.doomed or "its settings have changed" * (pod.revision != self.revision)
        if use.state == "lost":
            return pod.doomed or "its node is lost" * (now >= self._absent_since[pod.name] + LOST_FOR)
        return "its node is drained" * (use.state == "draining" and not use.claims)


def is_usable(pod: Pod, uses: Mapping[str, NodeUse]) -> bool:
    """Whether it takes claims, or will."""
    return not (pod.doomed or pod.finished or (pod.name in uses and uses[pod.name].state in ("draining", "lost")))


def _claims(pod: Pod, uses: Mapping[str, NodeUse]) -> int:
    return uses[pod.name].claims if pod.name in uses else 0
