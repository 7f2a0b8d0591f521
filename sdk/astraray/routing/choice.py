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
_PROBE_SECONDS = 1
_FLOOR = 0.02
"""Even the slowest cluster keeps this share of a typical weight, or it could never show that it has recovered."""


class Chooser:
    def __init__(self, rng: Random) -> None:
        self._picker: Picker[Head] = Picker(rng)
        self._serving: dict[Head, float] = {}
        self._impaired: dict[Head, None] = {}
        self._slots: dict[Head, int] = {}
        self._typical_capacity = 1.0
        self.typical_service = 1.0
        self.tries = 4
        self.slots = 0
        """Of all the serving clusters."""

    def update(self, head: Head) -> None:
        """Take in a head's state and weight."""
        state, status = head.state, head.status
        self._impaired.pop(head, None)
        self.slots -= self._slots.pop(head, 0)
        if state != "serving":
            self._serving.pop(head, None)
            self._picker.remove(head)
            if state == "impaired":
                self._impaired[head] = None
            return
        self._slots[head] = status.slots
        self.slots += status.slots
        typical = status.slots * self._typical_capacity
        capacity = status.capacity or typical
        if status.failing:  # its headroom comes from doing no work
            capacity = min(capacity, typical)
        weight = max(capacity * status.factor, _FLOOR * typical)
        if weight != self._serving.get(head):
            self._serving[head] = weight
            self._picker.set(head, weight)

    def recalibrate(self) -> None:
        """Work out what to assume of clusters that have served nothing yet."""
        known = [head.status for head in self._serving if not head.status.failing]
        self.typical_service = fmean([status.service for status in known if status.service] or [1])
        self._typical_capacity = fmean([status.capacity / status.slots for status in known if status.capacity] or [1])
        for head in list(self._serving):
            self.update(head)

    def choose(self, request: Request) -> tuple[Head, bool] | None:
        """Return a head, and whether the request should queue there if it must."""
        invited, request.invited = request.invited, None
        if invited in self._serving and invited not in request.open:
            return invited, False
        if len(self._serving) > 1 and (head := self._offer(request)):
            # A large request is sent once, to where it most likely fits.
            return head, self.tries == 1 or len(request.body) > _LARGE
        head = None
        if len(self._serving) > _FEW:
            tried = (head for head in request.tried if head in self._serving and _promising(head, request))
            head = self._best(request, tried)
        head = head or self._best(request, self._serving)
        if head is None and not request.open:
            head = self._best(request, self._impaired)
        return (head, True) if head else None

    def _offer(self, request: Request) -> Head | None:
        """Pick by weight until a cluster may have room, or the tries are used up."""
        while len(request.tried) < self.tries and (head := self._picker.pick()):
            suitable = _promising(head, request) or (not request.tried and self._may_probe(head, request))
            fresh = head not in request.tried and head not in request.open
            request.tried.append(head)
            known_load = len(head.attempts) + (head.others if len(request.body) > _LARGE else 0)
            if suitable and fresh and (self.tries == 1 or known_load < head.status.slots):
                return head
        return None

    def _may_probe(self, head: Head, request: Request) -> bool:
        """A cluster that fails fast is always free, and its weight gains as the others fill. So it is rationed."""
        if head in request.failed_on or request.born < head.probed + _PROBE_SECONDS:
            return False
        head.probed = request.born
        return True

    def _best(self, request: Request, heads: Iterable[Head]) -> Head | None:
        def rank(head: Head) -> tuple[bool, bool, float]:
            wait = head.wait(self.typical_service, live=not request.batch)
            return head in request.failed_on, head.status.failing, wait

        return min(
            (head for head in heads if head not in request.open and head not in request.full), key=rank, default=None
        )


def _promising(head: Head, request: Request) -> bool:
    return not head.status.failing and head not in request.failed_on
