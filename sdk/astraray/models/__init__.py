"""Models: from a source, to an artifact, to files on a node.

A source first says exactly what it holds, as a pin. Only a pin that nobody has met is then read, straight into shards.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Item:
    """One file at a source."""

    name: str
    size: int | None
    place: str
    """Tells this file from all others, in the cache's records."""
    version: str
    """Changes whenever the content does. Empty if the source cannot tell."""
    read: Callable[[int], Iterable[bytes]]
    """The content from an offset on. It raises `Unavailable` if another try may help."""
    executable: bool = False
    sha256: str = ""


@dataclass(frozen=True)
class Listing:
    items: Sequence[Item]
    one_file: bool
    """The source names a file, not a folder."""


@dataclass(frozen=True)
class Source:
    pin: str
    """Equal pins mean equal content. Empty if that can be known only by reading."""
    listing: Callable[[], Listing]


@dataclass(frozen=True)
class PackedModel:
    artifact: str
    pin: str
    size: int
    in_fleet: bool = False
    """The fleet holds it, and this machine may not."""
