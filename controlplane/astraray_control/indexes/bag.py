"""A set from which a random member can be drawn at once."""

from collections.abc import Iterator


class Bag:
    __slots__ = ("_places", "items")

    def __init__(self) -> None:
        self.items: list[str] = []
        """Those added last are mostly at the end."""
        self._places: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[str]:
        return iter(self.items)

    def __contains__(self, item: str) -> bool:
        return item in self._places

    def add(self, item: str) -> None:
        if item not in self._places:
            self._places[item] = len(self.items)
            self.items.append(item)

    def discard(self, item: str) -> None:
        if (place := self._places.pop(item, None)) is not None:
            last = self.items.pop()
            if place < len(self.items):
                self.items[place], self._places[last] = last, place
