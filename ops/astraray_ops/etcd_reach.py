"""How a command on a server's machine reaches all of a fleet's etcds, whether or not the fleet is running."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import filelock
import msgspec

from astraray import folders
from astraray.certificates import Authority
from astraray.credentials import LOCAL
from astraray.errors import InvalidInput, Unavailable
from astraray.progress import Progress
from astraray.tls import Identity
from astraray_control.keys import Keys
from astraray_control.model.fleet import Pool, Server
from astraray_control.store import own_etcd
from astraray_control.store.etcd import Etcd
from astraray_control.store.state import ROOT
from astraray_ops.etcd_access import child_etcd
from astraray_ops.key_parcels import has_keys
from astraray_ops.local_layout import Layout, free_ports
from astraray_ops.pidfile import PidFile, pid_file

_POOLS = f"{ROOT}{Pool.kind}/"
_START_TRIES = 300


@dataclass(frozen=True)
class Site:
    """A server's folders, and what the operator said about etcd."""

    state: Path
    keys: Path
    local: bool = False
    etcd: Sequence[str] = ()
    etcd_files: Sequence[Path] = ()

    @classmethod
    def choose(cls, state: Path | None, keys: Path | None, etcd: Sequence[str], files: Sequence[Path | None]) -> "Site":
        local, server = folders.home() / LOCAL / "server", folders.home() / "server"
        if not state and os.environ.get("ASTRARAY_FLEET", LOCAL) not in (LOCAL, "") and not server.exists():
            raise InvalidInput("another fleet than the local one is chosen; on its server's machine, give --state DIR")
        if any(files) and not all(files):
            raise InvalidInput("give all of --etcd-ca, --etcd-cert and --etcd-key, or none")
        if not state:
            remote = etcd or os.environ.get("ASTRARAY_FLEET", LOCAL) not in (LOCAL, "")
            state = server if remote or (server.exists() and not local.exists()) else local
        state = state.absolute()
        return cls(state, keys or state / "keys", state == local, etcd, [file for file in files if file])

    def existing_keys(self) -> Keys:
        if not has_keys(self.keys):
            raise InvalidInput(
                f"there are no keys in {self.keys}; run this on a server's machine, with its --state and --keys"
            )
        return Keys(self.keys)

    def hand_back(self) -> None:
        """What root has written in a service's folder would be closed to the service."""
        if os.geteuid() == 0 and self.state.exists() and (owner := self.state.stat()).st_uid:
            for _, inner, files, folder in os.fwalk(self.state):
                for name in (*inner, *files):
                    with contextlib.suppress(FileNotFoundError):
                        os.chown(name, owner.st_uid, owner.st_gid, dir_fd=folder, follow_symlinks=False)

    @property
    def shards(self) -> Path:
        return self.state / "shards"


class Reached(NamedTuple):
    endpoints: list[str]
    client: Etcd

    async def pools(self) -> list[str]:
        return [it.key.decode().removeprefix(_POOLS).partition("/")[0] async for it in self.client.scan(_POOLS, 0)]


class _Served(msgspec.Struct):
    pool: str
    pool_etcd: list[str] = []


class _Part(msgspec.Struct):
    clusters: int = 0


class _Allotted(msgspec.Struct):
    allotments: dict[str, _Part] = {}


class Reach:
    def __init__(self, site: Site, authority: Authority, stack: contextlib.AsyncExitStack, progress: Progress) -> None:
        self._site, self._authority, self._stack, self._progress = site, authority, stack, progress
        self._note = _note_in(site.state)
        self.started = False
        """Whether the fleet's own etcd was not running, so that we run it for now."""

    async def root(self, *, create: bool = False) -> Reached:
        """With `create`, a server that has never run gets an etcd of its own."""
        site, noted = self._site, _endpoints(self._note)
        if site.etcd:
            return self.at(site.etcd)
        folder = site.state.with_name("etcd") if site.local else site.state / "etcd"
        if site.local:
            self._stack.enter_context(filelock.FileLock(site.state.with_name("lock")))
            if PidFile(folder / "started").holder():
                layout = msgspec.json.decode(site.state.with_name("layout.json").read_bytes(), type=Layout)
                return self.at([own_etcd.endpoint(layout.port + 3)])
        elif noted and not (folder.exists() and len(noted) == 1 and noted[0].startswith("https://127.0.0.1:")):
            return self.at(noted)
        elif (lock := pid_file(site.state).lock()) is None:
            if not noted:
                raise InvalidInput(f"a server runs in {site.state}, but its note of etcd is gone; give --etcd")
            return self.at(noted)
        else:
            self._stack.callback(os.close, lock)
        if not (create or (folder / "data").exists()):
            raise InvalidInput(f"{folder} holds no etcd; give --etcd, or --state with a server's folder")
        return await self._start(folder)

    def at(self, endpoints: Sequence[str]) -> Reached:
        noted = [Path(self._note[name]) for name in ("CACERT", "CERT", "KEY") if name in self._note]
        files = self._site.etcd_files or (noted if all(path.exists() for path in noted) else [])
        identity = Identity(*files) if files and not all(url.startswith("http://") for url in endpoints) else None
        if not identity and any(endpoint.startswith("https://") for endpoint in endpoints):
            scratch = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
            identity = self._authority.issue(Identity.at(scratch), ["astraray-server"])
        client = Etcd(endpoints, identity)
        self._stack.push_async_callback(client.close)
        return Reached(list(endpoints), client)

    async def all(self, given: Mapping[str, Sequence[str]], without: Collection[str] = ()) -> list[Reached]:
        """The root store's etcd, then those of pools. A pool's servers say where its store is, unless it is `given`."""
        found = [root := await self.root()]
        places: dict[str, Sequence[str]] = {}
        async for record in root.client.scan(f"{ROOT}apps/", 0):
            with contextlib.suppress(msgspec.DecodeError):
                parts = msgspec.json.decode(record.value, type=_Allotted).allotments
                places |= {pool: () for pool, part in parts.items() if part.clusters}
        async for record in root.client.scan(f"{ROOT}{Server.kind}/", 0):
            server = msgspec.json.decode(record.value, type=_Served)
            places[server.pool] = server.pool_etcd
        covered = {*await root.pools(), *without}
        if (own := _endpoints(_note_in(self._site.state / "pool"))) and own != _endpoints(self._note):
            reached = self.at(own)
            with contextlib.suppress(Unavailable):  # if a pool that matters is there, we say so below
                places |= dict.fromkeys(await reached.pools(), own)
        for pool, endpoints in sorted({**places, **given}.items()):
            if pool in covered:
                continue
            if not endpoints or pool not in (held := await (reached := self.at(endpoints)).pools()):
                raise InvalidInput(
                    f"cannot find the store of pool {pool}; give --pool-etcd {pool}=URL, or --without-pool {pool}"
                )
            found.append(reached)
            covered.update(held)
        return found

    async def _start(self, folder: Path) -> Reached:
        port, self.started = free_ports(), True
        command = own_etcd.command(folder, self._authority, port, port + 1, self._progress)
        await self._stack.enter_async_context(child_etcd(command, folder))
        reached = self.at([own_etcd.endpoint(port)])
        await _await_answer(reached.client)
        return reached


async def _await_answer(client: Etcd) -> None:
    for _ in range(_START_TRIES):
        with contextlib.suppress(Unavailable):
            await client.get(ROOT)
            return
        await asyncio.sleep(0.1)
    await client.get(ROOT)


def _note_in(state: Path) -> dict[str, str]:
    try:
        return msgspec.json.decode((state / "etcd.json").read_bytes(), type=dict[str, str])
    except (FileNotFoundError, msgspec.DecodeError):
        return {}


def _endpoints(note: Mapping[str, str]) -> list[str]:
    return list(filter(None, note.get("ENDPOINTS", "").split(",")))


@contextlib.asynccontextmanager
async def reaching(site: Site, authority: Authority, progress: Progress) -> AsyncIterator[Reach]:
    async with contextlib.AsyncExitStack() as stack:
        yield Reach(site, authority, stack, progress)
