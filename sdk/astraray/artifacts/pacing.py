"""Keeping one node's transfers to its share of its bandwidth and CPU, and to what the throttles allow it."""

import asyncio
import math
import random
import time

from astraray.artifacts.messages import Rates
from astraray.artifacts.shards import SHARD_SIZE

_BURST = 0.25
"""For how many seconds an unused rate is saved up."""
_SLACK = 0.02
_RECHECK = 0.2
_HEADROOM = 1.25
_DEAREST_BYTE = 0.02 / SHARD_SIZE
"""CPU time beyond this is the process's other work, which must not bring transfers to a halt."""


class Bucket:
    """A token bucket that may be overdrawn, so that any amount can be spent at any rate."""

    def __init__(self, rate: float = math.inf) -> None:
        self.rate = rate
        self._debt = 0.0
        self._at = self._since = self._spent = 0.0
        self._pinched = False

    def wait(self, now: float) -> float:
        """Return the seconds until more may be spent."""
        self._settle(now)
        if self._debt <= self.rate * _SLACK:
            return 0
        self._pinched = True
        return self._debt / self.rate if self.rate else math.inf

    def spend(self, amount: float, now: float) -> None:
        self._settle(now)
        self._debt += amount
        self._spent += amount

    def change(self, rate: float, now: float, debt: float = 0) -> None:
        """`debt` is what a bucket starts with if it had no limit."""
        self._settle(now)
        self._debt, self.rate = debt if self.rate == math.inf else self._debt, rate

    def demand(self, now: float) -> float:
        """Return the rate that it could have used since the last call."""
        hungry = self.wait(now) or self._pinched or self.rate == math.inf
        used = max(self._spent, 0) / max(now - self._since, _SLACK)
        self._spent, self._since, self._pinched = 0, now, False
        return math.inf if hungry else used * _HEADROOM

    def _settle(self, now: float) -> None:
        limited = self.rate < math.inf
        self._debt = max(self._debt - (now - self._at) * self.rate, -_BURST * self.rate) if limited else 0
        self._at = now


class Pace:
    """Sending waits before each piece. Receiving takes no new shard while it is ahead."""

    def __init__(self, cpus: float = math.inf) -> None:
        self._up, self._down, self._cpu = Bucket(), Bucket(), Bucket(cpus)
        self.own = self._allowed = Rates()
        self._cpu_seen = time.process_time()
        self._cpu_ours = 0.0

    @property
    def throttled(self) -> bool:
        return self._allowed != Rates()

    def keep_to(self, own: Rates) -> None:
        self.own = own
        self.allow(self._allowed)

    def allow(self, rates: Rates) -> None:
        now, self._allowed = time.monotonic(), rates
        self._up.change(min(self.own.up, rates.up), now)
        # Or a thousand nodes under one tight throttle would each take their first shard at the same moment.
        self._down.change(min(self.own.down, rates.down), now, debt=random.uniform(0, SHARD_SIZE))

    def demand(self) -> Rates:
        now = time.monotonic()
        return Rates(min(self._up.demand(now), self.own.up), min(self._down.demand(now), self.own.down))

    async def send(self, size: int) -> None:
        while seconds := self._wait(self._up):
            await asyncio.sleep(seconds)
        self._up.spend(size, time.monotonic())
        self.moved(size)

    def rest(self) -> float:
        """Return 0 if a shard may be taken now, or else when to ask again."""
        return self._wait(self._down)

    def take(self, size: int) -> None:
        """A negative size gives back what a short shard did not use."""
        self._down.spend(size, time.monotonic())

    def moved(self, size: int) -> None:
        seen, self._cpu_seen = self._cpu_seen, time.process_time()
        most = min(self._cpu_ours + size * _DEAREST_BYTE, 4 * SHARD_SIZE * _DEAREST_BYTE)
        used = min(self._cpu_seen - seen, most)
        self._cpu_ours = most - used
        self._cpu.spend(used, time.monotonic())

    def _wait(self, bucket: Bucket) -> float:
        now = time.monotonic()
        return min(max(bucket.wait(now), self._cpu.wait(now)), _RECHECK)
