"""How many clusters an app should have: enough for its highest demand of the last `down_after` seconds.

So it grows at once, shrinks late, and cannot flap: it never drops below what it needed a moment ago.
"""

import math
from collections import deque

from astraray_control.commands import resize
from astraray_control.model.apps import App, Scaled, Version
from astraray_control.store.state import Change

_BLIND_AFTER = 5
"""After this many seconds without a decision, we no longer know what the demand has been."""


class Autoscaler:
    def __init__(self) -> None:
        self._peaks: deque[tuple[float, int]] = deque()
        self._last: int | None = None
        self._decided = 0.0

    def decide(self, app: App, version: Version | None, demand: float, starting: bool, now: float) -> list[Change]:
        """`demand` counts the app's running and queued requests."""
        sizing = app.sizing
        if version is None:
            return []
        need = math.ceil(demand / version.manifest.slots - 1e-6)
        # A size that we did not choose, or that has yet to start, gets a whole period to prove its use.
        unchosen = sizing.clusters != self._last or now > self._decided + _BLIND_AFTER
        if unchosen or starting:
            need = max(need, sizing.clusters)
        if not app.proven:
            need = max(need, 1)
        while self._peaks and self._peaks[-1][1] <= need:
            self._peaks.pop()
        self._peaks.append((now, need))
        while self._peaks[0][0] < now - sizing.scale.down_after:
            self._peaks.popleft()
        resized = resize(sizing, self._peaks[0][1])
        self._last, self._decided = resized.clusters, now
        if resized == sizing:
            return []
        why = f"{demand:.1f} requests are running or queued, so {sizing.clusters} clusters become {resized.clusters}"
        return [Change(app.name, Scaled(resized), why)]
