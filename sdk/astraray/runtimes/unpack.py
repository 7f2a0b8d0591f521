"""Turning a runtime's artifact into an environment that can run."""

import shutil
from pathlib import Path

import zstandard

from astraray.artifacts.shards import ShardStore
from astraray.errors import InvalidInput
from astraray.runtimes import this_platform
from astraray.runtimes.children import run_child
from astraray.runtimes.extraction import extract
from astraray.runtimes.locks import locked

# An environment is tied to its path, so it can't be made elsewhere and renamed. This file is written last instead.
COMPLETE = ".complete"


def unpacked(artifact: str, cache: Path) -> Path | None:
    """The runtime's prefix, if it is ready to use."""
    prefix = entry_for(artifact, cache / "unpacked")
    return prefix if (prefix / COMPLETE).exists() else None


def unpack_runtime(artifact: str, store: ShardStore, cache: Path) -> Path:
    """Return the runtime's prefix. Raises `NotFound` at a missing or corrupt shard, for the caller to fetch again."""
    if ready := unpacked(artifact, cache):
        return ready
    prefix = entry_for(artifact, cache / "unpacked")
    with locked(prefix):
        if unpacked(artifact, cache):
            return prefix
        shutil.rmtree(prefix, ignore_errors=True)
        try:
            with store.reader(artifact) as packed, zstandard.ZstdDecompressor().stream_reader(packed) as stream:
                extract(stream, prefix, links=True, reserved=COMPLETE)
            _relocate(prefix)
        except BaseException as error:
            shutil.rmtree(prefix, ignore_errors=True)
            if isinstance(error, zstandard.ZstdError):
                raise InvalidInput(f"artifact {artifact[:12]} is not a runtime: {error}") from None
            raise
        (prefix / COMPLETE).touch()
    return prefix


def entry_for(artifact: str, shelf: Path) -> Path:
    """The folder in which an artifact is unpacked."""
    if not artifact.isalnum():
        raise InvalidInput(f"{artifact[:80]!r} is not the id of an artifact")
    return shelf.absolute() / artifact[:16]


def _relocate(prefix: Path) -> None:
    outcome = run_child([prefix / "bin/python", "-E", "-s", prefix / "bin/conda-unpack"])
    if outcome.status:
        raise InvalidInput(f"the runtime does not run on this {this_platform()} machine:\n{outcome.output}")
