"""What each app holds of a pool's cheap and stable nodes, and for how long it has."""

from collections import Counter
from collections.abc import Collection

from astraray_control.model.nodes import Node, app_of

_PARTS = 10_000
"""Shares have four decimals. Counted in whole parts, a sum that is kept for months does not drift."""
TIERS = ("cheap", "stable")
Key = tuple[str, str]
"""An app and a tier."""


class Holdings:
    """Of one resource. A lost node's claims count for nothing, though its key names them until they are released."""

    def __init__(self, resource: str) -> None:
        self._resource = resource
        self._parts: Counter[Key] = Counter()
        self.seconds: dict[Key, float] = {}

    def held(self, key: Key) -> float:
        return self._parts[key] / _PARTS

    def on_node(self, old: Node | None, new: Node | None) -> None:
        for node, other, sign in ((old, new, -1), (new, old, 1)):
            if node is None or node.lost_at or not getattr(node.machine.capacity, self._resource):
                continue
            same = other.claimed if other and other.machine is node.machine and not other.lost_at else ()
            for claim in node.claimed.keys() - same:
                key = app_of(claim), TIERS[node.machine.stable]
                self._parts[key] += sign * round(getattr(node.claimed[claim], self._resource) * _PARTS)
                if not self._parts[key]:
                    del self._parts[key]

    def charge(self, apps: Collection[str], seconds: float) -> None:
        for key in ((app, tier) for app in apps for tier in TIERS):
            self.seconds[key] = self.seconds.get(key, 0) + seconds * self.held(key)

    def forget(self, app: str) -> None:
        for tier in TIERS:
            self.seconds.pop((app, tier), None)
