"""Making a backup. It only reads, and needs no server to be running."""

from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import IO

import msgspec

from astraray.artifacts.shards import ShardStore
from astraray.errors import InvalidInput, NotFound, Unavailable
from astraray.progress import Progress, Step
from astraray_control.model.apps import Version
from astraray_control.model.deposits import Deposit
from astraray_control.store.drafts import now
from astraray_control.store.etcd import Etcd
from astraray_control.store.formats import number_in
from astraray_control.store.state import FORMAT, FORMAT_KEY, ROOT
from astraray_ops.backups.archive import HEADER, LAYOUT, Add, Header, Record, Source, Totals, writing
from astraray_ops.etcd_reach import Reached

_PAGE_BYTES = 2**22
_VERSIONS, _DEPOSITS = (f"{ROOT}{kind.kind}/" for kind in (Version, Deposit))


async def save(
    file: IO[bytes], etcds: Sequence[Reached], keys: Path, shards: ShardStore | None, progress: Progress
) -> Totals:
    """`etcds` starts with the root store's."""
    header = Header(LAYOUT, version("astra-ray"), now(), await _cut(etcds))
    totals = Totals(header.made, sorted(pool for source in header.etcds for pool in source.pools))
    with writing(file) as add:
        add(HEADER, msgspec.json.format(msgspec.json.encode(header)))
        for path in sorted(keys.iterdir()):
            if path.is_file() and not path.name.startswith("."):
                add(f"keys/{path.name}", path.read_bytes())
        for number, (reached, source) in enumerate(zip(etcds, header.etcds, strict=True)):
            progress(Step("backup", f"reading etcd at {', '.join(source.endpoints)}"))
            totals.keys += await _save_keys(add, f"state/{number}", reached.client, source.revision)
        if shards:
            progress(Step("backup", "reading the artifacts"))
            for name, data in _read(shards, await _artifacts(etcds[0].client, header.etcds[0], shards)):
                add(f"shards/{name}", data)
                totals.shards, totals.shard_bytes = totals.shards + 1, totals.shard_bytes + len(data)
    return totals


async def _cut(etcds: Sequence[Reached]) -> list[Source]:
    """Choose a revision of each etcd. All that a pool's store names in the root store is a version, and its app."""
    root = etcds[0].client

    async def versions() -> object:
        return (await root.first(_VERSIONS, 1))[1], await root.latest(_VERSIONS, 1)

    for _ in range(20):
        before, sources = await versions(), []
        for reached in etcds:
            found, revision = await reached.client.get(FORMAT_KEY)
            if not found:
                raise InvalidInput(f"etcd at {', '.join(reached.endpoints)} holds no fleet")
            sources.append(Source(reached.endpoints, await reached.pools(), number_in(found.value), revision))
        if await versions() == before:
            return sources
    raise Unavailable("versions are being deployed without a pause, so the stores cannot be read as one; try again")


async def _save_keys(add: Add, folder: str, client: Etcd, revision: int) -> int:
    page: list[Record] = []
    count = size = 0
    async for record in client.scan(ROOT, revision):
        if record.lease or record.key == FORMAT_KEY.encode():  # a leased key says who is alive now
            continue
        page.append(Record(record.key, record.value, record.mod_revision))
        count, size = count + 1, size + len(record.key) + len(record.value)
        if size > _PAGE_BYTES:
            add(f"{folder}/{count}", msgspec.msgpack.encode(page))
            page, size = [], 0
    if page:
        add(f"{folder}/{count}", msgspec.msgpack.encode(page))
    return count


async def _artifacts(root: Etcd, source: Source, shards: ShardStore) -> dict[str, str]:
    """Each with what names it. Of another format, whose values we may misread, we take all that the disk holds."""
    if source.format != FORMAT:
        return {artifact: "this server" for artifact in shards.marks() if shards.holds(artifact)}
    named: dict[str, str] = {}
    async for record in root.scan(_VERSIONS, source.revision):
        try:
            found = msgspec.json.decode(record.value, type=Version)
        except msgspec.DecodeError as error:
            raise InvalidInput(f"{record.key.decode()} is damaged ({error}); run `astraray admin verify`") from None
        named |= dict.fromkeys(found.artifacts(), f"version {found.number} of {found.app}")
    async for record in root.scan(_DEPOSITS, source.revision):
        named[record.key.decode().removeprefix(_DEPOSITS)] = "a deposit"
    return named


def _read(shards: ShardStore, artifacts: dict[str, str]) -> Iterator[tuple[str, bytes]]:
    done: set[str] = set()

    def fresh(names: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        for name in names:
            if name not in done:
                done.add(name)
                yield name, shards.get(name)

    for artifact, user in artifacts.items():
        try:
            yield from fresh([*shards.index(artifact), artifact])
        except NotFound as error:
            raise Unavailable(
                f"{shards.folder} lacks part of an artifact of {user} ({error}). A running server fetches it from "
                "another within a minute; if none has it, deploy it again, or give --no-artifacts"
            ) from None
