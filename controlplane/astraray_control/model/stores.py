"""Which store holds what."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from astraray_control.model.apps import App, Version, version_id
from astraray_control.model.clusters import Claim, Cluster, Setback
from astraray_control.model.fleet import DEFAULT_POOL, Origin, Owner, Server, Token
from astraray_control.model.nodes import Node
from astraray_control.store.state import Event, State

ORIGIN = "root"


@dataclass(frozen=True)
class World:
    """All that a decision may read."""

    root: State = field(default_factory=lambda: State([Origin, Token, Server, App, Version]))
    pool: State = field(default_factory=lambda: State([Node, Cluster, Claim, Setback, Owner], DEFAULT_POOL))

    @property
    def epoch(self) -> int:
        return self.root[Origin][ORIGIN].epoch

    def version(self, app: str, number: int) -> Version | None:
        return self.root[Version].get(version_id(app, number))


def _concrete(base: type[Event]) -> Iterator[type[Event]]:
    for event in base.__subclasses__():
        yield from _concrete(event) if event.__subclasses__() else [event]


EVENT_TYPES = tuple(_concrete(Event))
EVENT_DECODER: "msgspec.json.Decoder[Any]" = msgspec.json.Decoder(functools.reduce(operator.or_, EVENT_TYPES))
