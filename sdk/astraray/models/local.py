"""Models that are files or folders on this machine."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from astraray import folders
from astraray.artifacts.shards import SHARD_SIZE
from astraray.errors import InvalidInput
from astraray.models import Item, Listing, Source
from astraray.models.addresses import Address
from astraray.runtimes.sources import stamp, walk


def local_path(address: Address, folder: Path) -> Path:
    path = (folder / os.path.expanduser(address.model.source)).absolute()  # noqa: PTH111 (this never raises)
    if not path.is_file() and not path.is_dir():
        raise address.refusal(f"there is no file or folder {path}. For a model on Hugging Face, write hf://OWNER/NAME")
    if folder.resolve().is_relative_to(path.resolve()) and not address.model.include:
        raise address.refusal("that folder holds the app itself; name the model's own folder, or set include")
    return path


def own_paths(address: Address, folder: Path) -> list[Path]:
    """What belongs to the model, and so is not code."""
    path = local_path(address, folder)
    return list(_files(address, path).values()) if address.model.include and path.is_dir() else [path]


def open_local(address: Address, folder: Path) -> Source:
    path = local_path(address, folder)
    files = _files(address, path) if path.is_dir() else {path.name: path}
    return Source("", lambda: Listing([_item(name, file) for name, file in files.items()], path.is_file()))


def read_file(path: Path, offset: int) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            before = os.fstat(file.fileno())
            file.seek(offset)
            yield from iter(partial(file.read, SHARD_SIZE), b"")
            after = os.fstat(file.fileno())
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise InvalidInput(f"{path} changed while it was being read: try again when it is complete")


def _files(address: Address, path: Path) -> dict[str, Path]:
    # `hf download --local-dir` keeps its notes there, and they change with every download.
    entries = walk(path, skip=(folders.cache(), folders.home()), ignore=["/.cache/huggingface/"])
    return {entry.name: entry.path for entry in entries if not entry.is_folder and address.wants(entry.name)}


def _item(name: str, path: Path) -> Item:
    status = path.stat()
    read = partial(read_file, path)
    return Item(name, status.st_size, ascii(path.resolve()), stamp(status), read, bool(status.st_mode & 0o100))
