"""`astraray up` and `down`: a fleet in the background, whose state lives in the home folder."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from typing import Any

import filelock
import msgspec

import astraray
from astraray import folders
from astraray.credentials import LOCAL, find_fleet
from astraray.errors import AstraRayError, InvalidInput, Unavailable
from astraray.manifest import Resources
from astraray.progress import Progress, Step
from astraray_agent.hardware import detect
from astraray_agent.processes import log_tail, sweep
from astraray_control.keys import Keys
from astraray_ops.daemon import ready_file
from astraray_ops.local_layout import HOST, Layout, Part, are_free, free_ports
from astraray_ops.pidfile import PidFile

DEFAULT_NODES = 2
_START_SECONDS = 90
_STOP_SECONDS = {signal.SIGINT: 10, signal.SIGTERM: 35, signal.SIGKILL: 30}


def _process(part: Part) -> PidFile:
    """We lock it and hand the lock down, which works for etcd too."""
    return PidFile(part.folder / "started")


class LocalFleet:
    def __init__(self, progress: Progress) -> None:
        self._home = folders.home()
        self._file = self._home / LOCAL / "layout.json"
        self._progress = progress

    def up(self, nodes: int | None, cpus: float | None, memory: int | None, gpus: int | None) -> dict[str, Any]:
        """Start whatever is not running. A figure that is not given stays as it was."""
        self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._file.parent.mkdir(mode=0o700, exist_ok=True)
        with filelock.FileLock(self._file.with_name("lock")):
            old = self._saved() or Layout(free_ports(), DEFAULT_NODES, detect())
            size = Resources(cpus or old.size.cpus, memory or old.size.memory, old.size.gpus if gpus is None else gpus)
            movable = not any(_process(part).holder() for part in old.parts(self._home))
            port = free_ports() if movable and not are_free(old.port) else old.port
            layout = Layout(port, old.nodes if nodes is None else nodes, size)
            parts = layout.parts(self._home)
            agents = [part for part in old.parts(self._home) if part.role == "agent"]
            self._stop([part for part in agents if part not in parts or size != old.size], signal.SIGTERM)
            folders.write_private(self._file, msgspec.json.encode(layout))
            keys = layout.write_credentials(self._home)
            for part in parts:
                if not _process(part).holder():
                    self._start(layout, part, keys)
            self._await_ready(parts)
        processes = [{"role": part.role, "name": part.name, "pid": _process(part).holder()} for part in parts]
        grpc = f"{HOST}:{layout.port + 6}"
        return {"http": layout.http, "grpc": grpc, "token": find_fleet(LOCAL)[1].token, "processes": processes}

    def down(self) -> int:
        """Return how many processes were running."""
        if not (layout := self._saved()):
            return 0
        with filelock.FileLock(self._file.with_name("lock")):
            parts, count = layout.parts(self._home), 0
            # The server goes first, so that it does not replace what the agents stop.
            for roles in (("gateway", "server"), ("agent", "etcd")):
                count += self._stop([part for part in parts if part.role in roles], signal.SIGINT)
        return count

    def _saved(self) -> Layout | None:
        try:
            return msgspec.json.decode(self._file.read_bytes(), type=Layout)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            raise InvalidInput(f"{self._file} is damaged ({error}); remove it, which loses no app") from None

    def _start(self, layout: Layout, part: Part, keys: Keys) -> None:
        command = layout.command(part, keys, self._progress)
        inherited = {**os.environ, "ASTRARAY_HOME": str(self._home), "ASTRARAY_CACHE": str(folders.cache())}
        if (lock := _process(part).lock()) is None:
            return
        ready_file(part.folder).unlink(missing_ok=True)
        if part.log.exists():
            part.log.replace(part.log.with_suffix(".1"))
        with part.log.open("ab") as log, os.fdopen(lock):
            child = subprocess.Popen(
                command,
                cwd=part.folder,
                env=layout.environment(part, inherited),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock],
                start_new_session=True,
            )
            _process(part).name(child.pid)

    def _await_ready(self, parts: Sequence[Part]) -> None:
        end = time.monotonic() + _START_SECONDS
        with astraray.connect(LOCAL) as fleet:
            while late := _unready(parts) or _unheard(fleet, parts):
                self._progress(Step("fleet", f"waiting for {', '.join(part.name for part in late[:6])}"))
                for part in parts:
                    if not _process(part).holder():
                        raise Unavailable(f"{part.name} has stopped; {part.log} ends:\n{log_tail(part.log)}")
                if time.monotonic() > end:
                    raise Unavailable(f"{late[0].name} is not ready after {_START_SECONDS} s; see {late[0].log}")
                time.sleep(0.05)

    def _stop(self, parts: Sequence[Part], first: signal.Signals) -> int:
        running = [part for part in parts if _process(part).holder()]
        for number in (first, signal.SIGKILL):
            for part in running:
                _process(part).signal(number)
                _process(part).signal(signal.SIGCONT)
            end = time.monotonic() + _STOP_SECONDS[number]
            while any(_process(part).holder() for part in running) and time.monotonic() < end:
                time.sleep(0.02)
        for part in parts:
            sweep(part.folder / "ledger")
        return len(running)


def _unready(parts: Sequence[Part]) -> list[Part]:
    return [part for part in parts if part.role != "etcd" and not ready_file(part.folder).exists()]


def _unheard(fleet: astraray.Fleet, parts: Sequence[Part]) -> list[Part]:
    """Parts that kept running have yet to find those that were started again."""
    try:
        fleet.events(limit=1)
        heard = {node.name for node in fleet.nodes() if node.state in ("ready", "draining")}
    except AstraRayError:
        return [part for part in parts if part.role in ("etcd", "server")]
    return [part for part in parts if part.role == "agent" and part.name not in heard]
