"""For how long the nodes that a server answers for have been silent.

Time is counted in ticks, so that a server that was itself paused blames no node.
"""

from collections.abc import Iterable

from astraray.links import TICK
from astraray_control.nodes.transitions import GRACE


class Silences:
    def __init__(self, heartbeat: float) -> None:
        self.grace = max(GRACE, 3 * heartbeat + 1)
        self._suspect_ticks = round((2 * heartbeat + 0.5) / TICK)
        self._scan_every = max(round(heartbeat / TICK / 2), 1)
        self._now = 0
        self._blind_until = 0
        self.heard: dict[str, int] = {}
        self.suspects: set[str] = set()

    def hear(self, nodes: Iterable[str]) -> set[str]:
        """Return those that were suspects."""
        fresh = dict.fromkeys(nodes, self._now)
        self.heard.update(fresh)
        back = self.suspects & fresh.keys() if self.suspects else set()
        self.suspects -= back
        return back

    def expect(self, node: str) -> None:
        """Answer for a node that is not connected. It gets a whole grace period."""
        if node not in self.heard:
            self.heard[node] = self._now
        self.suspects.add(node)

    def forget(self, node: str) -> None:
        self.heard.pop(node, None)
        self.suspects.discard(node)

    def tick(self, *, blind: bool) -> None:
        """While etcd is away we are `blind`: a node may have moved to another server that could not record it."""
        self._now += 1
        if blind:
            self._blind_until = self._now
        if self._now % self._scan_every == 0:
            limit = self._now - self._suspect_ticks
            self.suspects.update([node for node, tick in self.heard.items() if tick <= limit])

    def overdue(self) -> list[str]:
        limit = self._now - round(self.grace / TICK)
        return [] if self._blind_until > limit else [node for node in self.suspects if self.heard[node] <= limit]
