"""Choices and compiled forms, kept for all of a machine's processes. A model still loads if nothing can be kept."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import logging
import zlib
from collections.abc import Iterator
from pathlib import Path

from astraray import folders

log = logging.getLogger("astraray.infer")

_FORMAT = 1
"""Raise it when a choice or a compiled form that was made before would no longer be right."""


def file_for(kind: str, *facts: object) -> Path:
    """Return the place of what depends on exactly these facts."""
    key = hashlib.sha256(json.dumps([_FORMAT, *facts], sort_keys=True).encode()).hexdigest()[:32]
    return folders.cache() / "infer" / kind / key


@contextlib.contextmanager
def lock(file: Path) -> Iterator[None]:
    """Wait for whoever is making this file. The lock ends with its holder, however that ends."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            handle = held.enter_context(file.with_suffix(".lock").open("a"))
            fcntl.flock(handle, fcntl.LOCK_EX)
            # Closing is not enough if a child that was forked meanwhile has the file open.
            held.callback(fcntl.flock, handle, fcntl.LOCK_UN)
        yield


def read(file: Path) -> bytes | None:
    """Return nothing for a damaged file, which could crash an engine or change its weights."""
    try:
        with file.open("rb", buffering=0) as source:
            checksum, data = source.read(9), source.read()
    except OSError:
        return None
    return data if checksum == _checksum(data) else None


def write(file: Path, data: bytes) -> None:
    try:
        folders.write_private(file, _checksum(data) + data, durable=False)
    except OSError as error:
        log.warning("the next load will be as slow as this one, since %s cannot be written: %s", file.parent, error)


def _checksum(data: bytes) -> bytes:
    return b"%08x\n" % zlib.crc32(data)
