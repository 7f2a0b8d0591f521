"""The agent's one stream to a resource server. Nothing that runs on the node depends on it."""

import asyncio
import contextlib
import logging
import math
import random
import time
from collections.abc import Callable

import grpc

from astraray.channels import Channels, error_of
from astraray.errors import InvalidInput, Unauthenticated
from astraray.grants import Revocations
from astraray_proto.internal_pb2 import Assignment, Machine, Report, Wanted
from astraray_proto.internal_pb2_grpc import NodesStub

log = logging.getLogger(__name__)
_PATIENCE = 8
"""Seconds. The first refusals may be only the shadow of our own earlier run, which the servers have yet to miss."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.3, 2


class Attendance:
    def __init__(self, channels: Channels, machine: Machine, revocations: Revocations | None = None) -> None:
        self._revocations = revocations or Revocations()
        self._channels = channels
        self._machine = machine
        self._changed = asyncio.Event()
        self._position = (0, 0)
        self._heartbeat = 1.0
        self.connected = False

    def changed(self) -> None:
        self._changed.set()

    async def run(self, report: Callable[[], Report], obey: Callable[[Wanted], None]) -> None:
        """Raises if the node's certificate is revoked, or its name is in use."""
        refused_since, pause, said = math.inf, _FIRST_PAUSE, ""
        while True:
            channel = self._channels.current
            try:
                await self._attend(channel, report, obey)
            except grpc.aio.AioRpcError as failure:
                error = error_of(failure, f"no server answers at {', '.join(sorted(self._channels.addresses))}")
                if isinstance(error, Unauthenticated):
                    raise error from None
                if self.connected or str(error) != said:
                    log.warning("%s", said := str(error))
                if isinstance(error, InvalidInput) and not self.connected:
                    refused_since, pause = min(refused_since, time.monotonic()), _FIRST_PAUSE
                    if time.monotonic() > refused_since + _PATIENCE:
                        raise error from None
            if self.connected:
                refused_since, pause, self.connected = math.inf, _FIRST_PAUSE, False
            self._channels.failed(channel)
            await asyncio.sleep(pause * random.uniform(0.2, 1))
            pause = min(1.3 * pause, _LONGEST_PAUSE)

    async def _attend(
        self, channel: grpc.aio.Channel, report: Callable[[], Report], obey: Callable[[Wanted], None]
    ) -> None:
        call = NodesStub(channel).Attend()
        reporting = asyncio.create_task(self._report(call, report))
        sent: dict[str, Assignment] = {}
        try:
            async for wanted in call:
                wanted.assignments.extend(sent[claim] for claim in wanted.unchanged)
                sent = {assignment.claim: assignment for assignment in wanted.assignments}
                self.connected, self._heartbeat = True, wanted.heartbeat or 1
                self._channels.learn(server.nodes for server in wanted.servers)
                self._revocations.learn(wanted.revoked)
                # A server that lags must not stop work that a newer one has asked for.
                if (wanted.epoch, wanted.revision) >= self._position:
                    self._position = wanted.epoch, wanted.revision
                    obey(wanted)
        finally:
            call.cancel()
            reporting.cancel()

    async def _report(self, call: "grpc.aio.StreamStreamCall[Report, Wanted]", report: Callable[[], Report]) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            first = report()
            first.machine.CopyFrom(self._machine)
            await call.write(first)
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._heartbeat):
                        await self._changed.wait()
                self._changed.clear()
                await call.write(report())
