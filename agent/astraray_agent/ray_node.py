"""One Ray node, a head or a worker, run for one claim."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
from collections.abc import AsyncIterator
from pathlib import Path

import psutil

import astraray
from astraray.errors import Unavailable
from astraray.masking import Mask
from astraray_agent import inside, ray_gcs, ray_settings, ray_tls
from astraray_agent.logs.journal import Journal
from astraray_agent.logs.pipe import Pipe
from astraray_agent.processes import ProcessTree, describe_exit, log_tail, scratch_folder
from astraray_agent.ray_settings import RaySpec

__all__ = ["RayNode", "RaySpec", "run_ray"]

_START_TICK, _START_TICKS = 0.02, 6000
_WATCH_TICK, _STOPPED_TICKS = 0.5, 10
_SIGN_OFF_SECONDS = 3


@contextlib.asynccontextmanager
async def run_ray(spec: RaySpec, journal: Journal | None = None) -> AsyncIterator["RayNode"]:
    """Enter once the node is registered with its cluster. Leaving ends all its processes, hosts included."""
    with scratch_folder(spec.ledger) as scratch:
        node = RayNode(spec, scratch, journal or Journal(spec.claim, Mask.from_environment(spec.env)))
        try:
            await node._start()
            yield node
        finally:
            await node._stop()


class RayNode:
    address: str
    """The cluster's Ray address, for workers."""
    id: str
    """Ray's name for this node."""

    def __init__(self, spec: RaySpec, scratch: Path, journal: Journal) -> None:
        self.scratch = scratch
        self.journal = journal
        self._spec = spec
        self._plan = ray_settings.plan(spec, scratch)
        self._log = spec.folder / "ray.log"
        self._pipe = Pipe(self._plan.output_pipe, journal)
        self._trees: list[ProcessTree] = []
        self._essential: dict[str, int] = {}

    def pids(self) -> list[int]:
        """The launcher's and the host's. All the node's other processes descend from them."""
        return [tree.pid for tree in self._trees]

    def last_output(self) -> str:
        """The app's last lines, for a failure message."""
        self._pipe.drain()
        return self.journal.tail()

    async def ended(self) -> str:
        """Wait until the node is of no more use, and say why."""
        # Counting ticks, not seconds, keeps a pause of the whole machine from being blamed on Ray.
        stopped: dict[int, int] = {}
        while not (why := await self._ended_within(_WATCH_TICK)):
            watched = {*self._essential.values(), *_children(self._essential["raylet"])}
            stopped = {pid: stopped.get(pid, 0) + 1 for pid in watched if _is_stopped(pid)}
            overdue = {pid for pid, ticks in stopped.items() if ticks > _STOPPED_TICKS}
            for name, pid in self._essential.items():
                if pid in overdue:
                    return f"Ray's {name} has been stopped for {_STOPPED_TICKS * _WATCH_TICK:g} s"
            for pid in overdue:  # a task's or an actor's: Ray would wait for ever, but it mends a death
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        return why

    async def leave(self, grace: float) -> None:
        """Take no new tasks, and sign off when idle or after `grace` seconds. A node with an actor is never idle."""
        self._plan.grace_file.write_text(str(grace))
        await self._launcher.stop(grace + _SIGN_OFF_SECONDS)

    async def expel(self, node_id: str) -> None:
        """Have the cluster give up another of its nodes now."""
        await ray_gcs.unregister(self.address, self._cluster_id, node_id, self.scratch, self._spec.spans_machines)

    async def start_host(self, socket: Path) -> ProcessTree:
        """Start a host, which connects to `socket`. A node has one at a time, so an earlier one is ended."""
        while len(self._trees) > 1:
            await self._trees[-1].stop()
            self._trees.pop()
        return await self._run("host", self._plan.output_pipe, str(socket), self.address)

    async def _start(self) -> None:
        try:
            _furnish(self._spec, self.scratch)
            self._launcher = await self._run("launcher", self._log)
        except OSError as error:
            raise Unavailable(f"Ray did not start: {error}") from None
        for _ in range(_START_TICKS):
            if self._plan.started_file.exists():
                started = json.loads(self._plan.started_file.read_text())
                self.address, self._essential = started["address"], started["processes"]
                self.id, self._cluster_id = started["ids"]["node"], started["ids"]["cluster"]
                return
            if why := await self._ended_within(_START_TICK):
                break
        else:
            why = f"it was not up after {_START_TICK * _START_TICKS:g} s"
        raise Unavailable(f"Ray did not start: {why}\n{log_tail(self._log)}".rstrip())

    async def _stop(self) -> None:
        # Shielded, so that even a second cancellation leaves no tree running.
        with contextlib.closing(self._pipe):
            await asyncio.shield(asyncio.gather(*(tree.stop() for tree in self._trees)))
        for spilled in self._plan.ray_folder.glob("session_2*/ray_spilled_objects*"):
            await asyncio.to_thread(shutil.rmtree, spilled, ignore_errors=True)

    async def _run(self, program: str, log: Path, *arguments: str) -> ProcessTree:
        # `-m` would put the app's folder first on the path, where its modules could shadow those that Ray needs.
        script = f"import sys; sys.path[:] = filter(None, sys.path); import {inside.__name__}.{program} as p; p.main()"
        tree = await ProcessTree.start(
            [self._spec.prefix.absolute() / "bin" / "python", "-c", script, *arguments],
            env=ray_settings.environment(self._spec, self.scratch, os.environ),
            cwd=self._spec.code,
            log=log,
            ledger=self._spec.ledger,
        )
        self._trees.append(tree)
        return tree

    async def _ended_within(self, seconds: float) -> str | None:
        try:
            async with asyncio.timeout(seconds):
                status = await self._launcher.wait()
        except TimeoutError:
            return None
        try:
            return self._plan.ended_file.read_text()
        except FileNotFoundError:
            return f"Ray's launcher {describe_exit(status)}"


def _furnish(spec: RaySpec, scratch: Path) -> None:
    """Make the files that `ray_settings.environment` names."""
    (scratch / "tmp").mkdir()
    # Links, because the folders that hold our packages hold our dependencies too.
    (scratch / "lib/astraray_agent").mkdir(parents=True)
    (scratch / "lib/astraray_agent/__init__.py").touch()
    (scratch / "lib/astraray_agent/inside").symlink_to(Path(inside.__file__).parent)
    (scratch / "lib/astraray").symlink_to(Path(astraray.__file__).parent)

    home = spec.folder / "home"
    (home / "intel").mkdir(parents=True, exist_ok=True)
    (home / "intel/openvino_telemetry").write_text("0")  # OpenVINO's record that consent was refused
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # with this, Ray never asks which cloud it is on

    private = {"token": ray_tls.token(spec.secret).encode()}
    if spec.spans_machines:
        tls = ray_tls.member_tls(spec.secret, spec.address)
        private |= {"ca.pem": tls.authority, "cert.pem": tls.certificate, "key.pem": tls.key}
    for name, content in private.items():
        (scratch / name).touch(mode=0o600)
        (scratch / name).write_bytes(content)


def _children(pid: int) -> list[int]:
    """Linux only. psutil would read every process of the machine to find them."""
    try:
        return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    except OSError:
        return []


def _is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False
