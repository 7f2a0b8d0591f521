"""A backup file: a tar stream in Zstandard, written and read once from start to end.

Its members, in order: `backup.json`; `keys/NAME`; `state/ETCD/PAGE`, each a MessagePack list of records;
`shards/HASH`; and `digest`, the BLAKE3 of the names and contents of all the others.
"""

import contextlib
import io
import tarfile
from collections.abc import Callable, Iterator
from typing import IO

import msgspec
import zstandard
from blake3 import blake3

from astraray.errors import InvalidInput
from astraray.tars import read_tar

LAYOUT = 1
HEADER = "backup.json"
_DIGEST = "digest"
_LARGEST_MEMBER = 64 * 2**20
Add = Callable[[str, bytes], None]


class Record(msgspec.Struct, array_like=True, frozen=True, gc=False):
    key: bytes
    value: bytes
    revision: int


class Source(msgspec.Struct, frozen=True):
    """One etcd. The first holds the root store."""

    endpoints: list[str]
    pools: list[str]
    format: int
    revision: int


class Header(msgspec.Struct, frozen=True):
    layout: int
    release: str
    made: str
    etcds: list[Source]


class Totals(msgspec.Struct):
    made: str
    pools: list[str]
    keys: int = 0
    shards: int = 0
    shard_bytes: int = 0


def _absorb(digest: blake3, name: str, data: bytes) -> None:
    digest.update(f"{name} {len(data)}\n".encode()).update(data)


@contextlib.contextmanager
def writing(file: IO[bytes]) -> Iterator[Add]:
    """A body that fails leaves a stream without a digest, which no reader takes."""
    digest = blake3()
    with (
        zstandard.ZstdCompressor(write_checksum=True).stream_writer(file, closefd=False) as packed,
        tarfile.open(fileobj=packed, mode="w|") as tar,
    ):

        def add(name: str, data: bytes) -> None:
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o600
            tar.addfile(member, io.BytesIO(data))
            _absorb(digest, name, data)

        yield add
        add(_DIGEST, digest.hexdigest().encode())


def members(file: IO[bytes]) -> Iterator[tuple[str, bytes]]:
    """Nothing that this yields can be trusted until it has ended without an error."""
    digest = blake3()
    try:
        with zstandard.ZstdDecompressor().stream_reader(file, closefd=False) as unpacked:
            for member, content in read_tar(unpacked):
                if not content or member.size > _LARGEST_MEMBER or not member.name.isprintable():
                    raise damaged(f"{member.name[:80]!r} has no place in it")
                data = content.read()
                if member.name == _DIGEST:
                    if data != digest.hexdigest().encode():
                        raise damaged("its digest does not match")
                    return
                _absorb(digest, member.name, data)
                yield member.name, data
    except (zstandard.ZstdError, tarfile.TarError) as error:
        raise damaged(str(error)) from None
    raise damaged("it ends too soon")


def damaged(how: str) -> InvalidInput:
    return InvalidInput(f"this is not a whole backup from `astraray admin backup` ({how}); nothing was changed")
