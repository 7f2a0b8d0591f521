"""Packages that requirements name by a path: what they contain, and a copy to build them in."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from blake3 import blake3

from astraray.errors import InvalidInput
from astraray.runtimes.requirements import ARCHIVES
from astraray.runtimes.sources import Entry, walk

# Left by the user's own `pip install`. Ignore files are not read, because a build may need generated files.
_LITTER = ("*.egg-info/", "/build/lib*/", "/build/bdist.*/", "/build/temp.*/", "/dist/*.whl", "/dist/*.tar.gz")
_TAIL = 4 * 2**20


def check_package(path: Path) -> None:
    if not path.exists():
        raise InvalidInput(f"the requirements name the package {path}, which does not exist")
    if path.is_dir() and not any((path / name).exists() for name in ("pyproject.toml", "setup.py")):
        raise InvalidInput(f"the requirements name the folder {path}, which has no pyproject.toml or setup.py")


def package_digest(path: Path, skip: Sequence[Path]) -> str:
    """A hash of what a package's folder or archive holds, wherever it lies."""
    if not path.is_dir():
        return _file_digest(path)
    files = [(entry.name, entry.executable, _file_digest(entry.path)) for entry in _files(path, skip)]
    return blake3(ascii(files).encode()).hexdigest()


def links_digest(path: Path) -> str:
    """A hash of the archives that `--find-links` offers, from a folder or a page."""
    return blake3(" ".join(map(_file_digest, offered_files(path))).encode()).hexdigest()


def offered_files(path: Path) -> list[Path]:
    offered = sorted(file for file in path.iterdir() if file.name.endswith(ARCHIVES)) if path.is_dir() else [path]
    return [file for file in offered if file.is_file()]


def package_files(path: Path, skip: Sequence[Path]) -> dict[str, Path]:
    """The files in a package's folder, or its archive, by name."""
    return {entry.name: entry.path for entry in _files(path, skip)} if path.is_dir() else {path.name: path}


def copy_package(path: Path, scratch: Path, skip: Sequence[Path]) -> Path:
    """Copy a package, because a build writes into its source.

    Builds also read from around it: `../README.md`, or the repository for a version. Links stand in for all that.
    """
    top = next((folder for folder in (path, *path.parents) if (folder / ".git").exists()), path.parent)
    copy = scratch / path.relative_to(top.parent)
    copy.mkdir(parents=True)
    for entry in _files(path, skip):
        (copy / entry.name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(entry.path, copy / entry.name)
    if top == path:
        (copy / ".git").symlink_to(path / ".git")
    for folder in (folder for folder in path.parents if folder.is_relative_to(top)):
        for neighbour in folder.iterdir():
            if not path.is_relative_to(neighbour):
                (scratch / neighbour.relative_to(top.parent)).symlink_to(neighbour)
    return copy


def _files(path: Path, skip: Sequence[Path]) -> Iterator[Entry]:
    return (entry for entry in walk(path, skip=skip, ignore=_LITTER) if not entry.is_folder)


def _file_digest(path: Path) -> str:
    try:
        size = path.stat().st_size
        digest = blake3(f"{path.name!a} {size} ".encode())
        with path.open("rb") as file:
            # These end with checksums of all that they hold, so a wheel of gigabytes need not be read through.
            if path.name.endswith((".whl", ".zip", ".tar.gz")):
                file.seek(max(0, size - _TAIL))
            while chunk := file.read(_TAIL):
                digest.update(chunk)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    return digest.hexdigest()
