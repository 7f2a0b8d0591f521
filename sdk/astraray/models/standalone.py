"""`astraray.model_path` for a script that runs on its own."""

import functools
import logging
import os
import sys
from pathlib import Path

from astraray import folders
from astraray.artifacts.shards import ShardStore
from astraray.context import no_such_model
from astraray.errors import NotFound, Unavailable
from astraray.manifest import FILE, parse_manifest, read_manifest
from astraray.models.addresses import Address
from astraray.models.fetching import last_fetched, open_source, pack_model, pinned
from astraray.models.layout import unpack_model, unpacked_model
from astraray.models.local import local_path
from astraray.progress import Progress, Step

log = logging.getLogger(__name__)


@functools.cache
def find_model(name: str, caller: Path) -> Path:
    """`caller` is the source file that asks."""
    folder = _app_folder(caller)
    models = parse_manifest(read_manifest(folder)).models
    if name not in models:
        raise no_such_model(name, list(models))
    address = Address(name, models[name], os.environ)
    return _fetch(address, folder, folders.cache()) if address.scheme else local_path(address, folder)


def _app_folder(caller: Path) -> Path:
    scripts = [path.absolute().parent for path in (caller, Path(sys.argv[0] if sys.argv else "")) if path.is_file()]
    starts = [*scripts, Path.cwd()]
    for folder in (folder for start in starts for folder in (start, *start.parents)):
        if os.access(folder, os.R_OK) and any(path.name.lower() == FILE for path in folder.iterdir()):
            return folder
    raise NotFound(f"there is no {FILE} in or above {' or '.join(dict.fromkeys(map(str, starts)))}")


def _fetch(address: Address, folder: Path, cache: Path) -> Path:
    last, progress = last_fetched(address, cache), _first_news()
    try:
        source = open_source(address, folder, cache, progress)
    except Unavailable as error:
        if not (packed := last.read()) or not (path := unpacked_model(packed.artifact, cache)):
            raise
        log.warning("%s; using the copy that was fetched before", error)
        return path
    packed = pinned(source.pin, cache).read()
    if not packed or not (path := unpacked_model(packed.artifact, cache)):
        store = ShardStore(cache / "shards")
        try:
            packed = pack_model(address, source, store, cache, progress)
            path = unpack_model(packed.artifact, store, cache)
        except NotFound:  # a shard was corrupt, and is gone now
            packed = pack_model(address, source, store, cache, progress)
            path = unpack_model(packed.artifact, store, cache)
    last.write(packed)
    return path


def _first_news() -> Progress:
    """One line, so that a script which is fetching gigabytes does not seem to hang."""
    told: list[Step] = []

    def tell(step: Step) -> None:
        if not told:
            told.append(step)
            print(f"astraray: model {step.message}", file=sys.stderr, flush=True)

    return tell
