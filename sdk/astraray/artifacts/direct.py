"""A client's own dealings with the servers' shard ports: `put`, `get` and throttles."""

import asyncio
import math
import os
import shutil
import tempfile
from pathlib import Path

from astraray import folders, tls
from astraray.artifacts.orders import Keep, Throttles, check_throttle, order
from astraray.artifacts.shards import ShardStore, is_name
from astraray.artifacts.transfer import Sources
from astraray.control import Control
from astraray.errors import InvalidInput, NotFound, Unavailable
from astraray.models.layout import Contents, File, unpack_model, write_model
from astraray.models.local import read_file
from astraray.progress import Progress, Step
from astraray.runtimes.sources import walk
from astraray.sizes import format_size
from astraray_proto import api_pb2 as pb

_DAY = 86_400
_MOST_DAYS = 36_500
_COPY_SECONDS = 3600
_TRIES = 10


async def put(control: Control, path: Path, keep_days: float, progress: Progress) -> str:
    if not (math.isfinite(keep_days) and 0 <= keep_days <= _MOST_DAYS):
        raise InvalidInput(f"an artifact is kept for 0 to {_MOST_DAYS:,} days, not {keep_days}")
    if not (path.is_file() or path.is_dir()):
        raise InvalidInput(f"there is no file or folder {path}")
    server, sources = (await _servers(control))[0], _sources(control)
    artifact = await asyncio.to_thread(_pack, path.absolute(), sources.store, progress)
    try:
        sent = await sources.send(
            artifact, server, lambda done, total: progress(Step("upload", "sending", done, total))
        )
    except ConnectionError as error:
        raise Unavailable(f"cannot send {path} to {server}: {error}; run it again to resume") from None
    progress(Step("upload", f"sent {format_size(sent)}"))
    keep = Keep(control.credentials.token, artifact, int(keep_days * _DAY))
    await order(server, control.credentials.ca, keep, _COPY_SECONDS)
    return artifact


async def get(control: Control, artifact: str, path: Path, progress: Progress) -> Path:
    if not is_name(artifact):
        raise InvalidInput(f"{artifact[:80]!r} is not the id of an artifact, which is 64 hexadecimal digits")
    if os.path.lexists(path):
        raise InvalidInput(f"{path} exists already")
    if not path.absolute().parent.is_dir():
        raise InvalidInput(f"there is no folder {path.parent}")
    servers, sources = await _servers(control), _sources(control)
    for tries_left in reversed(range(_TRIES)):
        await sources.fetch(artifact, servers, lambda done, total: progress(Step("download", "receiving", done, total)))
        try:
            await asyncio.to_thread(_unpack, artifact, sources.store, path)
            break
        except NotFound:  # a shard that was corrupt in the cache is gone now
            if not tries_left:
                raise
    return path


async def throttles(control: Control, scope: str = "", rate: int = 0) -> dict[str, int]:
    """Set a scope's throttle, or lift it with a rate of 0. Return all that are then in force."""
    if scope:
        check_throttle(scope, rate)
    wish = Throttles(control.credentials.token, scope, rate)
    return (await order((await _servers(control))[0], control.credentials.ca, wish)).throttles


async def _servers(control: Control) -> list[str]:
    return [server.shards for server in (await control.ask("Describe", pb.DescribeRequest())).servers]


def _sources(control: Control) -> Sources:
    store = ShardStore(folders.cache() / "shards")
    return Sources(store, tls.client_context(control.credentials.ca), control.credentials.token)


def _pack(path: Path, store: ShardStore, progress: Progress) -> str:
    """It has a model's layout, so a later deploy of the same files as a model sends nothing."""
    found = {path.name: path} if path.is_file() else _files_in(path)
    if not found:
        raise InvalidInput(f"there are no files in {path}")
    files, shards, done, total = [], [], 0, sum(file.stat().st_size for file in found.values())
    for name, file in sorted(found.items()):
        if not name.isprintable():
            raise InvalidInput(f"{name!a} cannot be the name of a file in an artifact")
        start = done
        for data in read_file(file, 0):
            shards.append(store.put(data))
            progress(Step("read", f"reading {format_size(total)}", done := done + len(data), total))
        files.append(File(name, done - start, bool(file.stat().st_mode & 0o100)))
    return write_model(Contents(files, path.is_file()), shards, store)


def _files_in(folder: Path) -> dict[str, Path]:
    entries = walk(folder, skip=(folders.cache(), folders.home()))
    return {entry.name: entry.path for entry in entries if not entry.is_folder}


def _unpack(artifact: str, store: ShardStore, path: Path) -> None:
    scratch = Path(tempfile.mkdtemp(dir=path.absolute().parent, prefix=".partial-"))
    try:
        made = unpack_model(artifact, store, scratch)
        for file in filter(Path.is_file, [made, *made.rglob("*")]):
            file.chmod(file.stat().st_mode | 0o200)
        made.rename(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
