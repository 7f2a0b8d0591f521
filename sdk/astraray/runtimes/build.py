"""From an app's folder to its packed runtime, built once for each recipe."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

import zstandard
from filelock import FileLock, Timeout

from astraray import folders
from astraray.artifacts.shards import SHARD_SIZE, ShardStore
from astraray.errors import InvalidInput
from astraray.progress import Progress, Step, silent
from astraray.runtimes import Runtime, this_platform
from astraray.runtimes.children import run_child
from astraray.runtimes.conda import create_environment
from astraray.runtimes.installer import install, installed
from astraray.runtimes.locks import locked
from astraray.runtimes.recipe import Recipe, cache_key, read_recipe
from astraray.runtimes.versions import python_spec


def build_runtime(folder: Path, python: str, store: ShardStore, cache: Path, progress: Progress = silent) -> Runtime:
    """Put the runtime for a folder's requirements.txt in the store, unless it is there already."""
    cache = cache.absolute()
    recipe = read_recipe(folder, python, os.environ, skip=(cache, store.folder, folders.home()))
    key = cache_key(recipe)
    record = cache / "runtimes" / f"{key}.json"
    if runtime := _recall(record, store):
        return runtime
    workshop = cache / "building" / key
    with locked(workshop, on_wait=lambda: progress(Step("runtime", "waiting for another build of this runtime"))):
        if runtime := _recall(record, store):
            return runtime
        with _scratch(workshop) as scratch:
            runtime = _build(recipe, scratch, store, cache, progress)
        # The record comes last, so that an interrupted build leaves nothing that a later one would use.
        folders.write_private(record, json.dumps(asdict(replace(runtime, built=False))).encode())
    return runtime


def _recall(record: Path, store: ShardStore) -> Runtime | None:
    try:
        runtime = Runtime(**json.loads(record.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    return runtime if store.holds(runtime.artifact) else None


@contextmanager
def _scratch(workshop: Path) -> Iterator[Path]:
    """An empty folder. What killed builds left behind goes too: nobody holds their locks."""
    shutil.rmtree(workshop, ignore_errors=True)
    for other in filter(Path.is_dir, workshop.parent.iterdir()):
        with suppress(Timeout), FileLock(f"{other}.lock", blocking=False):
            shutil.rmtree(other, ignore_errors=True)
    workshop.mkdir(mode=0o700)
    try:
        # A new name each time, or uv would reuse the wheel that it built from a package at the same path.
        yield Path(tempfile.mkdtemp(dir=workshop)).resolve()
    finally:
        shutil.rmtree(workshop, ignore_errors=True)


def _build(recipe: Recipe, scratch: Path, store: ShardStore, cache: Path, progress: Progress) -> Runtime:
    prefix, tar = scratch / "env", scratch / "env.tar"
    progress(Step("runtime", f"installing Python {recipe.python}"))
    create_environment(prefix, [python_spec(recipe.python)], cache)
    progress(Step("runtime", "installing Ray and the requirements" if recipe.app.packages else "installing Ray"))
    install(recipe, prefix, scratch, cache)

    progress(Step("runtime", "compiling bytecode"))
    interpreter: list[str | Path] = [prefix / "bin/python", "-I"]
    # Checked by hash, since unpacking changes every file's time. Packages ship files that don't compile, such as
    # templates, so the exit status says nothing.
    compile_all = ["-m", "compileall", "-qq", "-f", "-j0", "--invalidation-mode=checked-hash"]
    run_child([*interpreter, *compile_all, *{path.resolve() for path in prefix.glob("lib/python3*")}])
    python = _run([*interpreter, "-c", "import platform; print(platform.python_version())"])

    progress(Step("runtime", "packing"))
    _run([sys.executable, "-P", "-m", "astraray.runtimes.packer", prefix, tar])
    artifact, size = _compress(tar, store, progress)
    return Runtime(artifact, python, installed(prefix)["ray"], this_platform(), size, built=True)


def _run(command: list[str | Path]) -> str:
    outcome = run_child(command)
    if outcome.status:
        raise InvalidInput(f"the runtime could not be packed:\n{outcome.output}")
    return outcome.output


def _compress(tar: Path, store: ShardStore, progress: Progress) -> tuple[str, int]:
    writer, total = store.writer(), tar.stat().st_size
    compressor = zstandard.ZstdCompressor(level=3, threads=min(8, os.cpu_count() or 1)).compressobj()
    with tar.open("rb") as file:
        while chunk := file.read(16 * SHARD_SIZE):
            writer.write(compressor.compress(chunk))
            progress(Step("runtime", "compressing", file.tell(), total))
    writer.write(compressor.flush())
    return writer.finish(), writer.size
