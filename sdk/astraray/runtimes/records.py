"""Small notes in the cache, of work that need not be done again."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from astraray import folders

T = TypeVar("T")


@dataclass(frozen=True)
class Record(Generic[T]):
    path: Path
    kind: type[T]

    def read(self) -> T | None:
        """A record that is missing or damaged only costs the work again."""
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=self.kind)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def write(self, value: T) -> None:
        folders.write_private(self.path, msgspec.json.encode(value), durable=False)
