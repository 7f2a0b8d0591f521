"""A node that is marked as a builder makes runtimes for clients on other platforms, one at a time."""

import asyncio
import contextlib
import json
import logging
import shutil
import sys
from asyncio.subprocess import PIPE
from pathlib import Path
from typing import Any, TypeVar

from astraray import folders
from astraray.artifacts.shards import MAX_INDEX, SHARD_SIZE, ShardStore
from astraray.errors import AstraRayError, DeadlineExceeded, InvalidInput, Overloaded, PermissionDenied
from astraray.links import Link
from astraray.routing.tickets import BUILDERS, Tickets
from astraray.runtimes import Runtime
from astraray.runtimes.builders import (
    PULSE,
    STALL,
    Build,
    BuildFailed,
    BuildNews,
    BuildOrder,
    BuildPart,
    BuildTurn,
    BuildWant,
    Built,
    FromClient,
    check_size,
)
from astraray.runtimes.orders import PACKAGES
from astraray_agent.roles import Site, first_error

__all__ = ["Build", "Visit", "receive"]

log = logging.getLogger(__name__)
Visit = FromClient
M = TypeVar("M")
MAX_SECONDS = 3600


async def receive(link: Link[Any], greeting: Build, site: Site, tickets: Tickets) -> None:
    try:
        with tickets.admitting(greeting.ticket, BUILDERS, link.abort):
            if not site.builder:
                raise PermissionDenied("this node is not a builder; start its agent with --builder")
            if site.workshop.places.locked():
                raise Overloaded("too many builds are waiting; try again later")
            async with site.workshop.places:
                await _Job(link, site).run()
    except* ConnectionError:
        log.info("a client left before its runtime was built")
    except* (AstraRayError, OSError) as errors:
        error = first_error(errors)
        error = error if isinstance(error, AstraRayError) else AstraRayError(str(error) or "the client stalled")
        log.warning("a build was refused or failed: %s", error.message.partition("\n")[0])
        link.send(BuildFailed(error.to_dict()))
        # Closing on unread frames would reset the connection, and the refusal with it.
        with contextlib.suppress(OSError):
            async with asyncio.timeout(PULSE):
                while True:
                    await link.receive(SHARD_SIZE)


class _Job:
    def __init__(self, link: Link[Any], site: Site) -> None:
        self._link, self._site = link, site
        self._folder = site.state / "building"
        self._inbox: asyncio.Queue[tuple[Any, bytes]] = asyncio.Queue(1)
        self._news = "waiting for another build" if site.workshop.turn.locked() else ""

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            duties = [tasks.create_task(self._listen()), tasks.create_task(self._pulse())]
            async with self._site.workshop.turn:
                runtime = await self._take_turn()
            await self._deliver(runtime, self._site.supplies.store)
            for duty in duties:
                duty.cancel()

    async def _listen(self) -> None:
        """Always reading, so that a client who hangs up ends its build."""
        while True:
            await self._inbox.put(await self._link.receive(MAX_INDEX))

    async def _pulse(self) -> None:
        while True:
            if not self._link.congested:
                self._link.send(BuildNews(self._news))
            await asyncio.sleep(PULSE)

    async def _expect(self, kind: type[M]) -> tuple[M, bytes]:
        async with asyncio.timeout(STALL):
            message, body = await self._inbox.get()
        if not isinstance(message, kind):
            raise InvalidInput(f"expected {kind.__name__}, not {type(message).__name__}")
        return message, body

    async def _take_turn(self) -> Runtime:
        self._news = ""
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)
        self._folder.mkdir(mode=0o700)
        try:
            async with asyncio.timeout(MAX_SECONDS) as limit:
                return await self._build(await self._take_order())
        except TimeoutError:
            if limit.expired():
                raise DeadlineExceeded(f"the build was stopped at its limit of {MAX_SECONDS:g} s") from None
            raise
        finally:
            self._news = ""
            await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)

    async def _take_order(self) -> bytes:
        self._link.send(BuildTurn())
        order, text = await self._expect(BuildOrder)
        check_size(order.size)
        with (self._folder / PACKAGES).open("wb") as packages:
            while packages.tell() < order.size:
                await asyncio.to_thread(packages.write, (await self._expect(BuildPart))[1])
        return text

    async def _build(self, order: bytes) -> Runtime:
        log.info("building a runtime")
        command: list[str | Path] = [sys.executable, "-P", "-m", "astraray.runtimes.orders"]
        child = await asyncio.create_subprocess_exec(
            *command, self._folder, folders.cache(), stdin=PIPE, stdout=PIPE, limit=SHARD_SIZE
        )
        assert child.stdin and child.stdout
        try:
            child.stdin.write(order + b"\n")
            async for line in child.stdout:
                told = json.loads(line)
                if "error" in told:
                    raise AstraRayError.from_dict(told["error"])
                if "runtime" in told:
                    return Runtime(**told["runtime"])
                if told["news"] != self._news:
                    self._news = told["news"]
                    self._link.send(BuildNews(self._news))
            raise AstraRayError(f"the build ended with status {await child.wait()}; see the agent's log")
        finally:
            # Whatever it has started is tethered to it.
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            await child.wait()

    async def _deliver(self, runtime: Runtime, store: ShardStore) -> None:
        self._link.send(Built(runtime), await asyncio.to_thread(store.get, runtime.artifact))
        _, wanted = await self._expect(BuildWant)
        for name in wanted.hex(" ", 32).split():
            self._link.send(BuildPart(), await asyncio.to_thread(store.get, name))
            async with asyncio.timeout(STALL):
                await self._link.flush()
        log.info("delivered the runtime %s", runtime.artifact[:12])
