"""Entities, events, and the state that they add up to. No I/O."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from msgspec import Struct
from msgspec.structs import replace

ROOT = "/astraray/"
EVENTS = ROOT + "events/"
ENDED = ROOT + "ended/"
FORMAT_KEY = ROOT + "format"
FORMAT = 1
SNAPSHOT = "snapshot"
common: Callable[[Any], Any] = lru_cache(4096)(lambda value: value)
"""Returns the first of the equal values that it was given lately. Most entities have most things in common."""


class Entity(Struct, frozen=True, kw_only=True, gc=False):
    kind: ClassVar[str]
    reborn: ClassVar[bool] = False
    """Its id may be used again after its removal. Its stream then goes on where it ended."""
    leased: ClassVar[bool] = False
    """It says who is alive, and goes with their lease. It has no events."""
    kept: ClassVar[int] = 16
    """Its stream keeps between this many events and twice as many. A snapshot stands for the older ones."""

    seq: int = 0
    """The number of the last event applied."""

    def group(self) -> str | None:
        """The app under which `State.of` finds it."""
        return None

    def share_memory(self, old: Any) -> None:
        """Swap the parts of one that was just decoded for equal ones that are in memory already."""

    def topics(self) -> Iterable[str]:
        """Whose watchers a change of it wakes, besides those of its kind."""
        return ()

    def as_recorded(self) -> Self:
        """What of it snapshots may hold, and so what its events replay to."""
        return self


class Conflict(Exception):
    """An event no longer fits the state. Decide again."""


class Event(Struct, frozen=True, tag_field="type", tag=True, gc=False):
    entity: ClassVar[type[Entity]]
    creates: ClassVar[bool] = False

    def apply(self, old: Any, /) -> Entity | None:
        """Return the entity as it is afterwards, or None if it is gone."""
        raise NotImplementedError

    def as_recorded(self) -> Self:
        """What of it the stream may hold."""
        return self


class Change(NamedTuple):
    id: str
    event: Event
    why: str


Step = Sequence[Change]
"""Changes that commit together or not at all."""
E = TypeVar("E", bound=Entity)
Ref = tuple[type[Entity], str]


def apply(old: Entity | None, event: Event) -> Entity | None:
    if old is None and not event.creates:
        raise Conflict(f"{type(event).__name__} names something that is gone")
    return event.apply(old)


def numbered(entity: Entity | None, seq: int) -> Entity | None:
    return None if entity is None else replace(entity, seq=seq)


class State:
    """What one store holds. A pool's keys carry its name, so that stores can share an etcd."""

    def __init__(self, kinds: Iterable[type[Entity]], pool: str = "") -> None:
        self.pool = pool
        self.kinds = {kind.kind: kind for kind in kinds}
        self._scope = f"{pool}/" if pool else ""
        self._tables: dict[type[Entity], dict[str, Any]] = {kind: {} for kind in self.kinds.values()}
        self._revisions: dict[type[Entity], dict[str, int]] = {kind: {} for kind in self._tables}
        self._groups: dict[tuple[type[Entity], str | None], dict[str, Any]] = defaultdict(dict)
        self._observers: dict[type[Entity], list[Callable[[Any, Any], None]]] = {kind: [] for kind in self._tables}

    def __getitem__(self, kind: type[E]) -> Mapping[str, E]:
        return self._tables[kind]

    @property
    def size(self) -> int:
        return sum(map(len, self._tables.values()))

    def of(self, kind: type[E], app: str) -> Mapping[str, E]:
        return self._groups.get((kind, app), {})

    def revision(self, kind: type[Entity], id: str) -> int:
        """When it was last written, or zero if it does not exist."""
        return self._revisions[kind].get(id, 0)

    def refs(self) -> Iterable[Ref]:
        return ((kind, id) for kind, table in self._tables.items() for id in table)

    def observe(self, kind: type[E], observer: Callable[[E | None, E | None], None]) -> None:
        """Have an index told of each entity before and after a change. The rest of its transaction may yet follow."""
        self._observers[kind].append(observer)

    def key(self, kind: type[Entity], id: str) -> str:
        return f"{ROOT}{kind.kind}/{self._scope}{id}"

    def stream(self, kind: type[Entity], id: str) -> str:
        return f"{EVENTS}{kind.kind}/{self._scope}{id}"

    @property
    def ended(self) -> str:
        """Under this prefix, in the order of their ends, are the streams of entities that are gone."""
        return f"{ENDED}pools/{self.pool}/" if self.pool else f"{ENDED}root/"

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
            self._revisions[kind][id] = revision
            if group := new.group():
                self._groups[kind, group][id] = new
        elif old is None:
            return None
        else:
            del table[id], self._revisions[kind][id]
            self._groups[kind, old.group()].pop(id, None)
            if not self._groups[kind, old.group()]:
                del self._groups[kind, old.group()]
        for observer in self._observers[kind]:
            observer(old, new)
        return old


class Draft:
    """Changes applied on top of a state, which stays as it is. They commit only if what they read is unchanged."""

    __slots__ = ("_state", "after", "before", "changes", "steps")

    def __init__(self, state: State) -> None:
        self._state = state
        self.changes: list[Change] = []
        self.steps: list[Step] = []
        self.before: dict[Ref, tuple[int, int]] = {}
        """The revision and the last event's number that the decision saw."""
        self.after: dict[Ref, Entity | None] = {}

    def add(self, step: Step) -> None:
        """Take all of a step, or raise `Conflict` and take none of it."""
        before: dict[Ref, tuple[int, int]] = {}
        after: dict[Ref, Entity | None] = {}
        for id, event, _ in step:
            ref = event.entity, id
            if ref in after:
                old = after[ref]
            elif ref in self.after:
                old = self.after[ref]
            else:
                old = self._state[event.entity].get(id)
                before[ref] = (self._state.revision(*ref), old.seq) if old else (0, 0)
            after[ref] = apply(old, event)
        self.before |= before
        self.after |= after
        self.changes += step
        self.steps.append(step)
