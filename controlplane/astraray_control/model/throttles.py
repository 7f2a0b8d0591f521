"""Limits on the shard traffic of groups of nodes, in the root store. A throttle's id is its scope."""

from astraray_control.store.state import Entity, Event


class Throttle(Entity, frozen=True):
    kind, reborn = "throttles", True

    scope: str
    """`fleet`, `pool:NAME` or `label:KEY=VALUE`."""
    rate: int
    """Bytes a second, for all that its nodes receive, and again for all that they send."""


class ThrottleSet(Event, frozen=True):
    entity, creates = Throttle, True

    scope: str
    rate: int

    def apply(self, old: Throttle | None) -> Throttle:
        return Throttle(self.scope, self.rate)


class ThrottleLifted(Event, frozen=True):
    entity = Throttle

    def apply(self, throttle: Throttle) -> None:
        return None
