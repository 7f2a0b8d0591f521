"""Process trees that cannot outlive their agent.

Each tree runs under a keeper (`inside/keeper.py`), which kills it when the agent's end of a socket closes. In case the
keeper is killed too, each tree also has a record in a folder, the ledger, from which `sweep` finds what is left.
"""

import asyncio
import contextlib
import hashlib
import marshal
import os
import re
import resource
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

MARK = "ASTRARAY_TREE"
"""The variable in which a tree's processes inherit its random id."""

_RLIMIT_LOCKS = 10
"""Linux has long ignored this limit but still hands it down, so it carries the id past a cleared environment."""

_KEEPER = Path(__file__).parent / "inside" / "keeper.py"
_KEEPER_PATIENCE = 3
_KILL_PATIENCE = 30
_SCRATCH_PREFIX = "astraray-"
_MAX_TEMP_PATH = 50  # a Unix socket's whole path must fit in about 100 bytes
_TAIL_BYTES = 4000
_TAIL_LINES = 30


class ProcessTree:
    """A command and everything that it ever starts. When the command exits, the rest is killed."""

    pid: int

    def __init__(self, keeper: subprocess.Popen[bytes], line: socket.socket, record: Path) -> None:
        self._keeper = keeper
        self._line = line
        self._record = record
        self._process: psutil.Process | None = None
        self._cpu_seconds = 0.0
        self._errno = 0
        self._status = -signal.SIGKILL.value
        self._started = asyncio.Event()
        self._exited = asyncio.Event()
        self._following = asyncio.create_task(self._follow())

    @classmethod
    async def start(
        cls, argv: Sequence[str | Path], *, env: Mapping[str, str], cwd: Path, log: Path, ledger: Path
    ) -> Self:
        """Start a command that appends its output to `log`. Raise `OSError` if it cannot be run."""
        ledger.mkdir(mode=0o700, parents=True, exist_ok=True)
        record = ledger / f"{secrets.token_hex(16)}.tree"
        mark = {MARK: record.stem}
        order = marshal.dumps(([str(word) for word in argv], {**env, **mark}, str(cwd), str(log.absolute())))
        line, keepers_end = socket.socketpair()
        try:
            record.touch()  # first, so that no process ever runs unrecorded
            with keepers_end, log.open("ab") as output:
                # The event loop's own subprocesses fork under uvloop, which is unsafe beside gRPC's threads.
                keeper = subprocess.Popen(
                    [sys.executable, "-I", "-S", _KEEPER],
                    env={name: value for name, value in os.environ.items() if name.endswith("LIBRARY_PATH")} | mark,
                    stdin=keepers_end.fileno(),
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
        except OSError:
            line.close()
            record.unlink(missing_ok=True)
            raise
        line.setblocking(False)
        if sys.platform == "linux":
            with contextlib.suppress(OSError, ValueError):
                resource.prlimit(keeper.pid, _RLIMIT_LOCKS, (_as_limit(record.stem), resource.RLIM_INFINITY))
        tree = cls(keeper, line, record)
        try:
            await asyncio.get_running_loop().sock_sendall(line, order)
            await tree._started.wait()
            if not hasattr(tree, "pid"):
                reason = os.strerror(tree._errno) if tree._errno else log_tail(log)
                raise OSError(tree._errno, f"cannot run {argv[0]} in {cwd}: {reason}")
        except BaseException:
            await tree.stop()
            raise
        return tree

    async def wait(self) -> int:
        """Return the command's exit status, which is negative for a signal."""
        await self._exited.wait()
        return self._status

    async def stop(self, grace: float = 0) -> None:
        """Ask the command to end, kill the whole tree after `grace` seconds, and return when none of it is left."""
        try:
            if grace > 0 and not self._exited.is_set():
                with contextlib.suppress(OSError):  # TimeoutError is one
                    self._line.send(b"t")
                    await asyncio.wait_for(self._exited.wait(), grace)
        finally:
            with contextlib.suppress(OSError):
                self._line.shutdown(socket.SHUT_WR)
            self._keeper.send_signal(signal.SIGCONT)
            done, _ = await asyncio.wait([self._following], timeout=_KEEPER_PATIENCE)
            if not done:
                self._keeper.kill()
            await asyncio.shield(self._following)

    def cpu_seconds(self) -> float:
        """Return the CPU time of the command itself. After its end, that is the last reading."""
        if self._process and not self._exited.is_set():
            with contextlib.suppress(psutil.Error):
                times = self._process.cpu_times()
                self._cpu_seconds = times.user + times.system
        return self._cpu_seconds

    async def _follow(self) -> None:
        try:
            unread = b""
            with contextlib.suppress(ConnectionError):
                while received := await asyncio.get_running_loop().sock_recv(self._line, 256):
                    *lines, unread = (unread + received).split(b"\n")
                    for word, number in map(bytes.split, lines):
                        self._hear(word, int(number))
            await asyncio.to_thread(self._clear_up)
        finally:
            self._line.close()
            self._started.set()
            self._exited.set()

    def _hear(self, word: bytes, number: int) -> None:
        if word == b"started":
            self.pid = number
            with contextlib.suppress(psutil.Error, OSError):  # it may be gone already
                self._process = psutil.Process(number)
                self._record.write_text(f"{_identity(self._keeper.pid)}\n{_identity(number)}\n")
            self._started.set()
        elif word == b"failed":
            self._errno = number
        else:
            self._status = number
            self._exited.set()

    def _clear_up(self) -> None:
        if self._keeper.wait() != 0 or sys.platform != "linux":
            _end_trees([self._record])
        self._record.unlink(missing_ok=True)


@contextlib.contextmanager
def scratch_folder(ledger: Path) -> Iterator[Path]:
    """Make a private folder with a path short enough for Unix sockets. If we die, `sweep` removes it."""
    temp = tempfile.gettempdir()
    folder = Path(temp if len(os.fsencode(temp)) <= _MAX_TEMP_PATH else "/tmp", _SCRATCH_PREFIX + secrets.token_hex(6))
    ledger.mkdir(mode=0o700, parents=True, exist_ok=True)
    record = ledger / f"{folder.name}.scratch"
    record.symlink_to(folder)
    try:
        folder.mkdir(mode=0o700)
        yield folder
    finally:
        _remove_scratch(record)


def sweep(ledger: Path) -> None:
    """End every tree in the ledger and remove its scratch folders. This blocks."""
    _end_trees(list(ledger.glob("*.tree")))
    for record in ledger.glob("*.scratch"):
        _remove_scratch(record)


def log_tail(log: Path) -> str:
    """Return a log's last lines, without colours, for a failure message."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
            text = file.read(_TAIL_BYTES).decode(errors="replace")
    except OSError:
        return ""
    return "\n".join(re.sub(r"\x1b\[[0-9;]*m", "", text).strip().splitlines()[-_TAIL_LINES:])


def describe_exit(status: int) -> str:
    """Finish a sentence about a process that ended with this status."""
    if status >= 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


@dataclass(frozen=True)
class Sighting:
    pid: int
    parent: int
    session: int
    identity: str
    mark: str


def members(sightings: Collection[Sighting], marks: Collection[str], identities: Collection[str]) -> set[int]:
    """Return the processes that belong to the trees with these marks and recorded identities.

    A tree starts in a session of its own and no process can join an existing one, so whoever shares a session with a
    member is one. A recorded session id alone would prove nothing, since it may have been reused.
    """
    found = [seen for seen in sightings if seen.mark in marks or seen.identity in identities]
    while True:
        pids, sessions = {seen.pid for seen in found}, {seen.session for seen in found}
        wider = [seen for seen in sightings if seen.session in sessions or seen.parent in pids]
        if len(wider) == len(found):
            return pids
        found = wider


def _end_trees(records: list[Path]) -> None:
    marks = {record.stem for record in records}
    identities: set[str] = set()
    for record in records:
        with contextlib.suppress(FileNotFoundError):
            identities.update(record.read_text().splitlines())
    deadline = time.monotonic() + _KILL_PATIENCE
    while records and (left := members(sightings := list(_look_around(marks)), marks, identities)):
        if time.monotonic() > deadline:
            return  # stuck in the kernel, so the records stay for the next sweep
        identities.update(seen.identity for seen in sightings if seen.pid in left)
        for pid in left:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)
    for record in records:
        record.unlink(missing_ok=True)


def _as_limit(mark: str) -> int:
    return int.from_bytes(hashlib.sha256(mark.encode()).digest()[:7])


def _look_around(marks: Collection[str]) -> Iterator[Sighting]:
    own_session, by_limit = os.getsid(0), {_as_limit(mark): mark for mark in marks}
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process, session, mark = psutil.Process(pid), os.getsid(pid), ""
            if session != own_session and process.status() != psutil.STATUS_ZOMBIE:
                with contextlib.suppress(psutil.AccessDenied):
                    mark = process.environ().get(MARK, "")
                if sys.platform == "linux":
                    with contextlib.suppress(OSError):
                        mark = by_limit.get(resource.prlimit(pid, _RLIMIT_LOCKS)[0], mark)
                yield Sighting(pid, process.ppid(), session, _identity(pid), mark)


def _identity(pid: int) -> str:
    """Name a process in a way that no later one can share, even with the same id or after a reboot."""
    if sys.platform == "linux":
        # psutil's start time moves when the clock is set.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        ticks = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
        return f"{pid} {int(ticks)} {boot}"
    return f"{pid} {psutil.Process(pid).create_time()}"


def _remove_scratch(record: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        folder = record.readlink()
        if folder.name.startswith(_SCRATCH_PREFIX):
            shutil.rmtree(folder, ignore_errors=True)
        record.unlink()
