"""From one of `[models]` to an artifact in this machine's cache, reading no file that the cache already holds."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import msgspec

from astraray.artifacts.shards import SHARD_SIZE, ShardStore, name_of
from astraray.errors import Unavailable
from astraray.models import Item, Listing, PackedModel, Source
from astraray.models.addresses import Address
from astraray.models.layout import Contents, File, is_safe, write_model
from astraray.models.local import open_local
from astraray.progress import Progress, Step
from astraray.runtimes.locks import locked
from astraray.runtimes.records import Record
from astraray.sizes import format_size

T = TypeVar("T")
_PAUSES = (0.1, 1, 3)
"""Before each further try at a download that is not advancing."""
_SAVE_EVERY = 256


class _Cut(msgspec.Struct):
    """How far one file has been cut into shards."""

    version: str
    shards: list[str] = []
    size: int = 0
    whole: bool = False
    sha256: str = ""


def open_source(address: Address, folder: Path, cache: Path, progress: Progress) -> Source:
    """Learn what a source holds now, without reading it."""
    if not address.scheme:
        return open_local(address, folder)
    from astraray.models import buckets, hub, web  # urllib alone takes as long to load as a redeploy does

    if address.scheme == "hf":
        return hub.open_hub(address, cache, progress)
    return {"s3": buckets.open_s3, "gs": buckets.open_gcs}.get(address.scheme, web.open_web)(address)


def pinned(pin: str, cache: Path) -> Record[PackedModel]:
    return _record(f"pin {pin}", cache, PackedModel)


def last_fetched(address: Address, cache: Path) -> Record[PackedModel]:
    return _record(f"last {address.pin(address.model.source, address.model.revision)}", cache, PackedModel)


def pack_model(address: Address, source: Source, store: ShardStore, cache: Path, progress: Progress) -> PackedModel:
    if not source.pin:
        return _pack(address, source, store, cache, progress)
    record = pinned(source.pin, cache)
    with locked(record.path, lambda: progress(Step("models", f"{address.name}: waiting for another fetch of it"))):
        packed = record.read()
        if not packed or not store.holds(packed.artifact):
            record.write(packed := _pack(address, source, store, cache, progress))
        return packed


def _record(key: str, cache: Path, kind: type[T]) -> Record[T]:
    return Record(cache / "fetched" / f"{name_of(key.encode())[:32]}.json", kind)


def _pack(address: Address, source: Source, store: ShardStore, cache: Path, progress: Progress) -> PackedModel:
    listing = source.listing()
    items = _choose(address, listing)
    total, done = sum(item.size or 0 for item in items), 0
    news = f"{address.name}: {'fetching' if address.scheme else 'reading'} {format_size(total)}"
    files, shards = [], []

    def count(size: int) -> None:
        progress(Step("models", news, done + size, total))

    for item in items:
        cut = _cut(address, item, store, _record(f"file {item.place}", cache, _Cut), count)
        files.append(File(item.name, cut.size, item.executable))
        shards += cut.shards
        done += cut.size
    artifact = write_model(Contents(files, listing.one_file), shards, store)
    return PackedModel(artifact, source.pin or f"content#{artifact}", done)


def _choose(address: Address, listing: Listing) -> list[Item]:
    model = address.model
    if listing.one_file and model.include:
        raise address.refusal("include chooses among the files of a folder, and this is one file")
    if model.sha256 and not listing.one_file:
        raise address.refusal("sha256 is for a source that is one file, and this is not one")
    items = sorted((item for item in listing.items if address.wants(item.name)), key=lambda item: item.name)
    if not items:
        raise address.refusal("no file there matches include" if model.include else "there are no files there")
    for item in items:
        if not is_safe(item.name) or not item.name.isprintable():
            raise address.refusal(f"{item.name!a} cannot be the name of a file inside the model's folder")
    return [replace(item, sha256=model.sha256.lower() or item.sha256) for item in items]


def _cut(address: Address, item: Item, store: ShardStore, record: Record[_Cut], count: Callable[[int], None]) -> _Cut:
    cut = record.read()
    if not cut or not item.version or cut.version != item.version or store.renew(cut.shards):
        cut = _Cut(item.version)
    if cut.whole and item.sha256 in ("", cut.sha256):
        return cut
    digest = hashlib.sha256()
    for name in cut.shards if item.sha256 else ():
        digest.update(store.get(name))
    try:
        for data in () if cut.whole else _persistently(item, cut.size):
            name = name_of(data)
            cut.shards.append(store.put(data) if store.renew([name]) else name)
            cut.size += len(data)
            digest.update(data if item.sha256 else b"")
            if len(cut.shards) % _SAVE_EVERY == 0:
                record.write(cut)
            count(cut.size)
    except BaseException:
        with suppress(OSError):
            record.write(cut)
        raise
    cut.whole, cut.sha256 = True, item.sha256 and digest.hexdigest()
    if problem := _mismatch(item, cut):
        record.path.unlink(missing_ok=True)
        raise address.refusal(problem)
    record.write(cut)
    return cut


def _mismatch(item: Item, cut: _Cut) -> str:
    if cut.sha256 != item.sha256:
        return f"{item.name} has the sha256 {cut.sha256}, not {item.sha256}"
    return "" if item.size in (None, cut.size) else f"{item.name} has {cut.size:,} bytes, not {item.size:,}"


def _persistently(item: Item, offset: int) -> Iterator[bytes]:
    """Yield a file's shards. After a break, go on from the last whole one, if the content is sure to be the same."""
    pauses = iter(_PAUSES)
    while True:
        try:
            for shard in _shards(item.read(offset)):
                yield shard
                offset, pauses = offset + len(shard), iter(_PAUSES)
            return
        except Unavailable:
            if (offset and not item.version) or (pause := next(pauses, None)) is None:
                raise
        time.sleep(pause)


def _shards(parts: Iterable[bytes]) -> Iterator[bytes]:
    pending = b""
    for part in parts:
        pending += part
        whole = len(pending) - len(pending) % SHARD_SIZE
        yield from (pending[at : at + SHARD_SIZE] for at in range(0, whole, SHARD_SIZE))
        pending = pending[whole:]
    if pending:
        yield pending
