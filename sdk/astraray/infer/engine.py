"""What an engine must provide. Another vendor's subclasses `Engine`, under the entry point `astraray.engines`."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from numpy.typing import NDArray

from astraray.errors import AstraRayError
from astraray.infer import cache
from astraray.infer.tensors import Arrays, Ranges, Tensor

log = logging.getLogger("astraray.infer")
T = TypeVar("T")


class CannotRun(AstraRayError):
    """An engine or a device cannot load a model, or failed while running it."""

    code, fault = "cannot_run", "app"


@dataclass(frozen=True)
class Setup:
    """How an engine is to open a model."""

    file: Path
    device: str
    """One of the engine's `devices`."""
    index: int
    """Which device of that kind, among those that this process can see."""
    threads: int
    reduced: bool
    """Whether it may compute in fewer bits than the model's file has."""
    ranges: Ranges
    example: Arrays | None
    compiled_file: Callable[[], Path] = field(repr=False)

    def compiled(self, build: Callable[[], bytes], restore: Callable[[bytes], T]) -> T:
        """Restore the model's compiled form. One process builds it, once for each model, setup and hardware."""
        file = self.compiled_file()
        with cache.lock(file):
            if (kept := cache.read(file)) is not None:
                try:
                    return restore(kept)
                except Exception as error:
                    log.warning("compiling %s again, since %s did not load: %s", self.file, file, reason(error))
            built = build()
            restored = restore(built)
            cache.write(file, built)
            return restored


@dataclass(frozen=True)
class Session:
    """A model that an engine has opened."""

    run: Callable[[Arrays], dict[str, NDArray[Any]]]
    """It gets inputs that fit, from any number of threads, and returns arrays that no later call overwrites."""
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    metadata: Mapping[str, str] = field(default_factory=dict)


class Engine(ABC):
    """Its module is imported whenever a model loads, so it must leave importing `package` to its methods."""

    package: ClassVar[str]
    """The top-level module that is present where the engine is installed."""
    suffixes: ClassVar[tuple[str, ...]]
    """Of the files that it reads, the best first."""
    devices: ClassVar[tuple[str, ...]]
    """The kinds that it can run on, given the hardware. All but "cpu" count as GPUs."""
    in_process: ClassVar[bool] = False
    """Whether it does all its work on the CPU in this process. It is then timed fairly on a busy machine."""

    def lacks(self, device: str) -> str:
        """Return why this machine or this build cannot use a kind of device, or "" if it can."""
        return ""

    @abstractmethod
    def open(self, setup: Setup) -> Session:
        """Load the model on exactly that device, or raise."""


def reason(error: BaseException) -> str:
    """Return an engine's error on one line. A traceback within it is cut from the middle."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) < 700 else f"{text[:300]} ... {text[-350:]}"
