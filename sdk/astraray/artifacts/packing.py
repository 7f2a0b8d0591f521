"""An app's folder as an artifact: a tar that depends on nothing but the files' names, contents and exec bits."""

import io
import os
import tarfile
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from astraray.artifacts.shards import SHARD_SIZE, ShardStore
from astraray.errors import InvalidInput
from astraray.runtimes.extraction import extract
from astraray.runtimes.redaction import without_credentials, without_indexes, without_users
from astraray.runtimes.requirements import included_files
from astraray.runtimes.sources import Entry, decode, walk

_REQUIREMENTS = (
    "*requirements*.txt",
    "*requirements*.in",
    "*constraints*.txt",
    "requirements/*.txt",
    "requirements/*.in",
)
# Other tools' files in which people write the address of a private index.
_PROJECT_FILES = (
    *("pyproject.toml", "setup.cfg", "tox.ini", "pipfile", "pipfile.lock", "poetry.lock", "pdm.lock", "uv.lock"),
    *("pylock*.toml", "pixi.toml", "pixi.lock", "environment*.y*ml", "dockerfile*", ".gitmodules"),
)


@dataclass(frozen=True)
class PackedCode:
    artifact: str
    files: int
    size: int
    """Bytes as sent."""


def pack_folder(
    folder: Path, store: ShardStore, *, skip: Iterable[Path] = (), requirements: Iterable[Path] = ()
) -> PackedCode:
    """`requirements` are files to scrub as such, beside those that are named like one."""
    ignore_file = ".astrarayignore" if (folder / ".astrarayignore").is_file() else ".gitignore"
    entries = list(walk(folder, skip=[*skip, store.folder], ignore_file=ignore_file))
    # Large files go first, so that an edit to the code moves none of their shards.
    entries.sort(key=lambda entry: entry.size < SHARD_SIZE)
    requirements = _requirements_files(folder, entries, requirements)
    writer = store.writer()
    with tarfile.open(fileobj=writer, mode="w|", format=tarfile.PAX_FORMAT, encoding="utf-8") as archive:
        for entry in entries:
            _add(archive, entry, is_requirements=entry.path.resolve() in requirements)
    return PackedCode(writer.finish(), sum(not entry.is_folder for entry in entries), writer.size)


def unpack_folder(artifact: str, store: ShardStore, target: Path) -> None:
    """Raises `NotFound` at a missing or corrupt shard."""
    with store.reader(artifact) as stream:
        extract(stream, target, links=False)


def _requirements_files(folder: Path, entries: Iterable[Entry], given: Iterable[Path]) -> set[Path]:
    # An ignored requirements.txt is not among the entries, but the files that it includes may be.
    candidates = [*folder.iterdir(), *(entry.path for entry in entries)]
    named = [
        path
        for path in candidates
        if any(fnmatch("/".join(path.parts[-1 - pattern.count("/") :]).lower(), pattern) for pattern in _REQUIREMENTS)
    ]
    return {included for path in (*named, *given) for included in included_files(path, os.environ)}


def _add(archive: tarfile.TarFile, entry: Entry, *, is_requirements: bool) -> None:
    member = tarfile.TarInfo(entry.name)
    member.mode = 0o755 if entry.executable else 0o644
    if entry.is_folder:
        member.type = tarfile.DIRTYPE
        archive.addfile(member)
        return
    try:
        file = entry.path.open("rb")
    except OSError as error:
        raise InvalidInput(f"cannot read {entry.path}: {error.strerror}") from None
    with file:
        if is_requirements or any(fnmatch(entry.path.name.lower(), pattern) for pattern in _PROJECT_FILES):
            data = _scrub(file.read(), is_requirements=is_requirements)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
            return
        member.size = os.fstat(file.fileno()).st_size
        try:
            archive.addfile(member, file)
        except OSError:
            if os.fstat(file.fileno()).st_size < member.size:
                raise InvalidInput(f"{entry.path} changed while it was being packed: try again, or ignore it") from None
            raise


def _scrub(data: bytes, *, is_requirements: bool) -> bytes:
    text = decode(data)
    clean = without_credentials(without_indexes(text)) if is_requirements else without_users(text)
    return data if clean == text else clean.encode()
