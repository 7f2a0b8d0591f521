"""Smooth weighted round-robin, at a cost that hardly depends on the number of choices.

Choices are kept in blocks of 16. Inside a block it is the classic algorithm: add each weight to its credit, take the
highest, and charge it the sum. Blocks take turns from a heap, each as often as its total weight says.
"""

import heapq
import itertools
import operator
from array import array
from collections.abc import Hashable
from random import Random
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)
_BLOCK = 16
_WARM_UP = 240


class _Block(Generic[T]):
    __slots__ = ("choices", "credits", "due", "fresh", "total", "turn", "weights")

    def __init__(self) -> None:
        self.choices: list[T] = []
        # Arrays, because among thousands of blocks a pick's cost is that of the memory that it touches.
        self.weights = array("d")
        self.credits = array("d")
        self.total = 0.0
        self.due = 0.0
        self.turn = -1
        self.fresh = True

    def pick(self) -> T:
        credits = list(map(operator.add, self.credits, self.weights))
        best = credits.index(max(credits))
        credits[best] -= self.total
        self.credits = array("d", credits)
        return self.choices[best]


class Picker(Generic[T]):
    """With `rng`, it starts at a random place, so that many routers don't all begin with the same choice."""

    def __init__(self, rng: Random | None = None) -> None:
        self._rng = rng
        self._block_of: dict[T, _Block[T]] = {}
        self._roomy: dict[_Block[T], None] = {}
        self._heap: list[tuple[float, int, _Block[T]]] = []
        self._turns = itertools.count()
        self._now = 0.0

    def __len__(self) -> int:
        return len(self._block_of)

    def pick(self) -> T | None:
        while self._heap:
            due, turn, block = self._heap[0]
            if turn != block.turn:
                heapq.heappop(self._heap)
                continue
            self._now, block.due = due, due + 1 / block.total
            heapq.heapreplace(self._heap, (block.due, turn, block))
            if block.fresh and self._rng:
                block.fresh = False
                for _ in range(self._rng.randrange(_WARM_UP)):
                    block.pick()
            return block.pick()
        return None

    def set(self, choice: T, weight: float) -> None:
        """Add a choice, or change its weight without losing anybody's place in the round."""
        block = self._block_of.get(choice)
        if block is None:
            block = self._block_of[choice] = next(iter(self._roomy)) if self._roomy else _Block()
            block.choices.append(choice)
            block.weights.append(weight)
            block.credits.append(0)
            block.fresh = True
            self._roomy[block] = None
            if len(block.choices) == _BLOCK:
                del self._roomy[block]
        block.weights[block.choices.index(choice)] = weight
        self._reschedule(block)

    def remove(self, choice: T) -> None:
        if block := self._block_of.pop(choice, None):
            at = block.choices.index(choice)
            del block.choices[at], block.weights[at]
            # Credits sum to zero; otherwise a newcomer, who starts at zero, would be favoured or starved.
            left = block.credits.pop(at)
            block.credits = array("d", [credit + left / len(block.credits) for credit in block.credits])
            self._roomy[block] = None
            self._reschedule(block)

    def _reschedule(self, block: _Block[T]) -> None:
        before, block.total = block.total, sum(block.weights)
        block.turn = next(self._turns)
        if not block.choices:
            return
        # Credit counts in rounds, so it keeps its meaning when all the weights change their scale.
        if before:
            block.credits = array("d", [credit * block.total / before for credit in block.credits])
        to_go = (block.due - self._now) * before if before else self._rng.random() if self._rng else 0.5
        block.due = self._now + to_go / block.total
        heapq.heappush(self._heap, (block.due, block.turn, block))
        if len(self._heap) > len(self._block_of) + 64:
            self._heap = [entry for entry in self._heap if entry[1] == entry[2].turn]
            heapq.heapify(self._heap)
