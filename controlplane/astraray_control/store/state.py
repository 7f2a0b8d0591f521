"""Entities, events, and the state that they add up to. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, TypeVar

from msgspec import Struct, json, structs

ROOT = "/astraray/"
EVENTS = ROOT + "events/"
FORMAT_KEY = ROOT + "format"
FORMAT = 1


class Entity(Struct, frozen=True, kw_only=True):
    kind: ClassVar[str]
    reborn: ClassVar[bool] = False
    """Its id may be used again after its removal. Its stream then goes on where it ended."""
    leased: ClassVar[bool] = False
    """It says who is alive, and goes with their lease. It has no events."""

    seq: int = 0
    """The number of the last event applied."""

    def group(self) -> str | None:
        """The app under which `State.of` finds it."""
        return None

    def topics(self) -> Iterable[str]:
        """Whose watchers a change of it wakes, besides those of its kind."""
        return ()


class Conflict(Exception):
    """An event no longer fits the state. Decide again."""


class Event(Struct, frozen=True, tag_field="type", tag=True):
    entity: ClassVar[type[Entity]]
    creates: ClassVar[bool] = False

    def apply(self, old: Any, /) -> Entity | None:
        """Return the entity as it is afterwards, or None if it is gone."""
        raise NotImplementedError


class Change(NamedTuple):
    id: str
    event: Event
    why: str


E = TypeVar("E", bound=Entity)
Ref = tuple[type[Entity], str]


def apply(old: Entity | None, event: Event, seq: int) -> Entity | None:
    if old is None and not event.creates:
        raise Conflict(f"{type(event).__name__} names something that is gone")
    new = event.apply(old)
    return None if new is None else structs.replace(new, seq=seq)


class State:
    """What one store holds. A pool's keys carry its name, so that stores can share an etcd."""

    def __init__(self, kinds: Iterable[type[Entity]], pool: str = "") -> None:
        self.pool = pool
        self.kinds = {kind.kind: kind for kind in kinds}
        self._scope = f"{pool}/" if pool else ""
        self._tables: dict[type[Entity], dict[str, Any]] = {kind: {} for kind in self.kinds.values()}
        self._groups: dict[tuple[type[Entity], str | None], dict[str, Any]] = defaultdict(dict)
        self.revisions: dict[Ref, int] = {}

    def __getitem__(self, kind: type[E]) -> Mapping[str, E]:
        return self._tables[kind]

    def of(self, kind: type[E], app: str) -> Mapping[str, E]:
        return self._groups.get((kind, app), {})

    def key(self, kind: type[Entity], id: str) -> str:
        return f"{ROOT}{kind.kind}/{self._scope}{id}"

    def stream(self, kind: type[Entity], id: str) -> str:
        return f"{EVENTS}{kind.kind}/{self._scope}{id}"

    def locate(self, key: str) -> Ref | None:
        name, _, rest = key.removeprefix(ROOT).partition("/")
        if name in self.kinds and rest.startswith(self._scope):
            return self.kinds[name], rest.removeprefix(self._scope)
        return None

    def set(self, kind: type[Entity], id: str, new: Entity | None, revision: int = 0) -> Entity | None:
        """Put or remove an entity, and return the one that was there."""
        table = self._tables[kind]
        old: Entity | None = table.get(id)
        if new is not None:
            table[id] = new
            self.revisions[kind, id] = revision
            if new.group():
                self._groups[kind, new.group()][id] = new
        elif old is not None:
            del table[id], self.revisions[kind, id]
            self._groups[kind, old.group()].pop(id, None)
            if not self._groups[kind, old.group()]:
                del self._groups[kind, old.group()]
        return old

    def clear(self) -> None:
        for table in self._tables.values():
            table.clear()
        self._groups.clear()
        self.revisions.clear()


class Draft:
    """Changes applied on top of a state, which stays as it is: the content of one transaction."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.changes: list[Change] = []
        self.before: dict[Ref, tuple[int, int]] = {}
        """The revision and the last event's number that the decision saw."""
        self.after: dict[Ref, Entity | None] = {}
        self.steps = 0
        self.size = 0
        """At least as many bytes as the changes and the entities take."""

    def add(self, step: Iterable[Change]) -> None:
        """Take all of a step, or raise `Conflict` and take none of it."""
        step = list(step)
        after: dict[Ref, Entity | None] = {}
        for id, event, _ in step:
            ref = event.entity, id
            old = after[ref] if ref in after else self.after.get(ref, self._state[event.entity].get(id))
            after[ref] = apply(old, event, old.seq + 1 if old else 1)
        for ref in after.keys() - self.before.keys():
            seen = self._state[ref[0]].get(ref[1])
            self.before[ref] = self._state.revisions.get(ref, 0), seen.seq if seen else 0
        self.after |= after
        self.changes += step
        self.steps += 1
        self.size += len(json.encode((step, list(after.values()))))
