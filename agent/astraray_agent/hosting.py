"""One host process, from its start to its end, as its agent sees it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from astraray.errors import ClusterLost, DeployFailed, HostCrashed, Unavailable
from astraray.links import SILENT_TICKS, TICK, Link
from astraray.manifest import Manifest
from astraray.values import MAX_PACKED, keep_buffers
from astraray_agent.host_messages import FROM_HOST, Beat, Done, FromHost, Load, Loaded, LoadFailed, Raised
from astraray_agent.processes import ProcessTree, describe_exit
from astraray_agent.ray_node import RayNode
from astraray_agent.serving.admission import Admission

_HUNG_TICKS = 40
_BUSY_SHARE = 0.05
_START_SECONDS = 120


@contextlib.asynccontextmanager
async def run_host(node: RayNode, has_vanished: Callable[[str], bool]) -> AsyncIterator["Host"]:
    keep_buffers()
    connected: asyncio.Future[Link[FromHost]] = asyncio.get_running_loop().create_future()
    path = node.scratch / "host"
    path.unlink(missing_ok=True)
    server = await connected.get_loop().create_unix_server(lambda: Link(FROM_HOST, connected.set_result), path)
    with contextlib.closing(server):
        tree = await node.start_host(path)
        exiting = asyncio.create_task(tree.wait())
        try:
            either: list[asyncio.Future[Any]] = [connected, exiting]
            await asyncio.wait(either, timeout=_START_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if not (connected.done() or exiting.done()):
                raise Unavailable(f"the host hung for {_START_SECONDS} s as it started")
            if not connected.done():
                raise DeployFailed(f"{node.last_output()}\nthe host {describe_exit(exiting.result())} as it started")
            with contextlib.closing(connected.result()) as link:
                yield Host(tree, link, node.last_output, has_vanished)
        finally:
            exiting.cancel()
            await tree.stop()


class Host:
    def __init__(
        self,
        tree: ProcessTree,
        link: Link[FromHost],
        last_output: Callable[[], str],
        has_vanished: Callable[[str], bool],
    ) -> None:
        self._has_vanished = has_vanished
        self._tree = tree
        self._link = link
        self._last_output = last_output
        self._cpu_when_heard = 0.0
        self._replaced = ""
        self.silent = False
        self.claims: frozenset[str] = frozenset()
        """Those whose Ray nodes are alive."""

    async def load(self, manifest: Manifest) -> None:
        """Return once the entry point is loaded and warm, and Ray has been heard of."""
        self._link.send(Load(manifest.entrypoint, manifest.warmup, manifest.concurrency))
        loaded = False
        try:
            async with asyncio.timeout(manifest.startup_timeout):
                while not (loaded and self.claims):
                    match (await self._link.receive())[0]:
                        case Beat(claims):
                            if why := self._hear_of(claims):
                                raise Unavailable(f"{manifest.entrypoint} was being loaded when {why}")
                        case LoadFailed(cause, lost):
                            raise (Unavailable if lost else DeployFailed)(cause)
                        case Loaded():
                            loaded = True
        except TimeoutError:
            why = f"was not loaded within the `startup_timeout` of {manifest.startup_timeout:g} s"
        except ConnectionError:
            why = f"was being loaded when its host {await self._exit()}"
        else:
            return
        raise DeployFailed(f"{self._last_output()}\n{manifest.entrypoint} {why}".lstrip())

    async def serve(self, admission: Admission, on_change: Callable[[], None]) -> tuple[str, bool]:
        """Run requests until the host is gone. Return why, and whether it died with no request to blame."""

        def hear(message: FromHost, body: bytes) -> bool:
            if isinstance(message, (Done, Raised)):
                admission.on_host(message, body)
            elif isinstance(message, Beat) and self.claims != set(message.claims):
                self._replaced = self._replaced or self._hear_of(message.claims)
                if not self._replaced:
                    on_change()
            return bool(self._replaced)

        admission.open(self._link)
        with contextlib.suppress(ConnectionError):
            await self._link.deliver(hear, MAX_PACKED)
        if self._replaced:
            admission.lose_host(ClusterLost(f"its host was replaced: {self._replaced}"))
            return self._replaced, False
        unprovoked = not admission.runs
        admission.retire_host("it has died")
        why = f"the app's process {await self._exit()}"
        admission.lose_host(HostCrashed(f"{why} while it ran the request"))
        return f"{self._last_output()}\n{why}".lstrip(), unprovoked

    def _hear_of(self, alive: list[str]) -> str:
        """Return why this host is of no more use, if it isn't.

        Ray never fails the calls that it has made to a node whose connections stay open, even once it has given that
        node up. Later tasks queue behind those calls.
        """
        gone, self.claims = self.claims.difference(alive), frozenset(alive)
        return next((f"the worker {claim} vanished" for claim in sorted(gone) if self._has_vanished(claim)), "")

    def tick(self, admission: Admission) -> None:
        quiet = self._link.tick()
        if quiet <= 1:
            self._cpu_when_heard = self._tree.cpu_seconds()
        # Native code that holds the GIL stops the beats too. Its limit is the request's timeout.
        self.silent = quiet >= SILENT_TICKS and not (
            admission.runs and self._tree.cpu_seconds() - self._cpu_when_heard > _BUSY_SHARE * quiet * TICK
        )
        if self.silent and quiet >= _HUNG_TICKS:
            self._replaced = f"the app's process hung for {_HUNG_TICKS * TICK:g} s"
        elif admission.stale and admission.idle:
            self._replaced = admission.stale
        if self._replaced:
            self._link.abort()

    async def _exit(self) -> str:
        try:
            async with asyncio.timeout(2):
                return describe_exit(await self._tree.wait())
        except TimeoutError:
            return "closed its socket to the agent"
