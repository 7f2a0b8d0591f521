"""How long work tells its caller what it is doing."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    """The latest news of one stage. `done` and `total` count bytes or clusters, where the stage has a measure."""

    stage: str
    message: str
    done: int = 0
    total: int = 0


Progress = Callable[[Step], None]


def silent(step: Step) -> None:
    """The `Progress` of a caller who does not want any."""
