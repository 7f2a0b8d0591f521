"""The GPUs that a node offers."""

import os
from dataclasses import dataclass

from astraray.errors import InvalidInput


@dataclass(frozen=True)
class Gpus:
    ids: tuple[str, ...] = ()
    """As `CUDA_VISIBLE_DEVICES` names them."""
    type: str = ""
    speed: float = 1
    memory: int = 0
    """Of each."""

    def utilization(self) -> float:
        return 0


def find_gpus(count: int | None, type: str | None, speed: float | None) -> Gpus:
    """The arguments are the operator's figures, which win over what is detected."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    listed = visible.split(",") if visible else [str(number) for number in range(count or 0)]
    if len(listed) < (count or 0):
        raise InvalidInput(f"CUDA_VISIBLE_DEVICES must list {count} GPU(s), and is {visible!r}")
    return Gpus(tuple(listed[: count or 0]), type or "", speed or 1)
