"""Who holds what, and whom each peer should meet. No I/O, and nothing stored: it all comes from the peers' reports."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from random import Random

from astraray.artifacts.messages import Contact
from astraray.artifacts.trading import NEIGHBOURS

IDLE_SEEDS = 256
"""Of the nodes that hold an artifact and have hung up, the tracker remembers the latest."""
_Place = tuple[str, ...]


def _places(contact: Contact) -> list[tuple[_Place, int]]:
    """From near to far, each with how many contacts may come from no further. The far ones join the racks up."""
    rack: list[tuple[_Place, int]] = [((contact.zone, contact.rack), NEIGHBOURS // 2)] if contact.rack else []
    zone: list[tuple[_Place, int]] = [((contact.zone,), NEIGHBOURS - 2)] if contact.zone else []
    return [*rack, *zone, ((), NEIGHBOURS)]


class _Bag:
    """A set that can be sampled in constant time."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._at: dict[str, int] = {}

    def add(self, name: str) -> None:
        self._at[name] = len(self.names)
        self.names.append(name)

    def remove(self, name: str) -> None:
        at, last = self._at.pop(name), self.names.pop()
        if last != name:
            self.names[at], self._at[last] = last, at


class _Crowd:
    """The peers of one artifact."""

    def __init__(self) -> None:
        self.contacts: dict[str, Contact] = {}
        self.idle: dict[str, None] = {}
        self.bags: dict[_Place, _Bag] = defaultdict(_Bag)

    def add(self, contact: Contact) -> None:
        self.remove(contact.name)
        self.contacts[contact.name] = contact
        for place, _ in _places(contact):
            self.bags[place].add(contact.name)

    def remove(self, name: str) -> None:
        self.idle.pop(name, None)
        if contact := self.contacts.pop(name, None):
            for place, _ in _places(contact):
                self.bags[place].remove(name)


class Tracker:
    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self._crowds: dict[str, _Crowd] = {}
        self._attending: dict[str, set[str]] = {}

    def report(self, contact: Contact, artifacts: Iterable[str]) -> None:
        """A peer seeds or fetches these, and no others."""
        before, now = self._attending.get(contact.name, set()), set(artifacts)
        self._attending[contact.name] = now
        for artifact in before - now:
            self._remove(artifact, contact.name)
        for artifact in now - before:
            self._crowds.setdefault(artifact, _Crowd()).add(contact)

    def lose(self, name: str) -> None:
        """Its heartbeats have stopped."""
        for artifact in self._attending.pop(name, ()):
            self._remove(artifact, name)

    def rest(self, name: str) -> None:
        """It has hung up, and still seeds."""
        for artifact in self._attending.pop(name, ()):
            crowd = self._crowds[artifact]
            crowd.idle[name] = None
            if len(crowd.idle) > IDLE_SEEDS:
                crowd.remove(next(iter(crowd.idle)))

    def doubt(self, artifact: str, names: Iterable[str]) -> None:
        """A peer could not reach these. That is all that we ever hear of an idle seed's death."""
        for name in names:
            if artifact in self._crowds and name in self._crowds[artifact].idle:
                self._remove(artifact, name)

    def forget_idle(self, keep: Collection[str]) -> None:
        for artifact in [artifact for artifact in self._crowds if artifact not in keep]:
            self.doubt(artifact, list(self._crowds[artifact].idle))

    def contacts(self, seeker: Contact, artifact: str, known: Collection[str]) -> list[Contact]:
        """Return a few peers that the seeker does not know yet, near ones first."""
        crowd, avoid = self._crowds.get(artifact), {seeker.name, *known}
        chosen: list[Contact] = []
        for place, most in _places(seeker):
            if crowd and place in crowd.bags:
                names = crowd.bags[place].names
                sample = self._rng.sample(names, min(len(names), most + len(avoid)))
                new = [name for name in sample if name not in avoid][: most - len(chosen)]
                chosen += [crowd.contacts[name] for name in new]
                avoid.update(new)
        return chosen

    def _remove(self, artifact: str, name: str) -> None:
        self._crowds[artifact].remove(name)
        if not self._crowds[artifact].contacts:
            del self._crowds[artifact]
