"""Where a request goes next.

It is offered to a few clusters, picked by weight, each of which takes it only if a slot is free. If all are busy,
it queues where the wait is shortest.
"""

from collections.abc import Iterable
from random import Random
from statistics import fmean

from astraray.routing.heads import Head, Request
from astraray.routing.picker import Picker

_FEW = 16
_LARGE = 2**20
_FLOOR = 0.02
"""Even the slowest cluster keeps this share of a typical weight, or it could never show that it has recovered."""


class Chooser:
    def __init__(self, rng: Random) -> None:
        self._picker: Picker[Head] = Picker(rng)
        self._serving: dict[Head, float] = {}
        self._impaired: set[Head] = set()
        self._typical_capacity = 1.0
        self.typical_service = 1.0
        self.tries = 4

    @property
    def slots(self) -> int:
        return sum(head.status.slots for head in self._serving)

    def update(self, head: Head) -> None:
        """Take in a head's state and weight."""
        (self._impaired.add if head.state == "impaired" else self._impaired.discard)(head)
        if head.state != "serving":
            self._serving.pop(head, None)
            self._picker.remove(head)
            return
        typical = head.status.slots * self._typical_capacity
        weight = max((head.status.capacity or typical) * head.status.factor, _FLOOR * typical)
        if weight != self._serving.get(head):
            self._serving[head] = weight
            self._picker.set(head, weight)

    def recalibrate(self) -> None:
        """Work out what to assume of clusters that have served nothing yet."""
        known = [head.status for head in self._serving]
        self.typical_service = fmean([status.service for status in known if status.service] or [1])
        self._typical_capacity = fmean([status.capacity / status.slots for status in known if status.capacity] or [1])
        for head in list(self._serving):
            self.update(head)

    def choose(self, request: Request) -> tuple[Head, bool] | None:
        """Return a head, and whether the request should queue there if it must."""
        invited, request.invited = request.invited, None
        if invited in self._serving and invited not in request.open:
            return invited, False
        # A large request is sent once, to where it most likely fits.
        may_ask = self.tries > 1 and len(self._serving) > 1 and len(request.body) <= _LARGE
        while len(request.tried) < self.tries and (head := self._picker.pick()):
            worth_asking = may_ask and head not in request.tried and len(head.attempts) < head.status.slots
            request.tried.append(head)
            if worth_asking and head not in request.open and head not in request.failed_on:
                return head, False
        nearby = self._serving if self.tries > 1 and len(self._serving) <= _FEW else request.tried
        head = self._best(request, (head for head in nearby if head in self._serving and head not in request.failed_on))
        head = head or self._best(request, self._serving)
        if head is None and not request.open:
            head = self._best(request, self._impaired)
        return (head, True) if head else None

    def _best(self, request: Request, heads: Iterable[Head]) -> Head | None:
        def rank(head: Head) -> tuple[bool, bool, float]:
            return head in request.failed_on, self.tries > 1 and head.status.failing, head.wait(self.typical_service)

        return min(
            (head for head in heads if head not in request.open and head not in request.full), key=rank, default=None
        )
