"""The agent's one stream to a resource server. Nothing that runs on the node depends on it."""

import asyncio
import contextlib
import logging
import random
from collections.abc import Callable

import grpc

from astraray.channels import Channels, error_of
from astraray.errors import InvalidInput
from astraray_proto.internal_pb2 import Machine, Report, Wanted
from astraray_proto.internal_pb2_grpc import NodesStub

log = logging.getLogger(__name__)
_PATIENCE = 40
"""The first refusals may be only the shadow of our own earlier run, which the servers have yet to miss."""


class Attendance:
    def __init__(self, channels: Channels, machine: Machine) -> None:
        self._channels = channels
        self._machine = machine
        self._changed = asyncio.Event()
        self._position = (0, 0)
        self.connected = False

    def changed(self) -> None:
        self._changed.set()

    async def run(self, report: Callable[[], Report], obey: Callable[[Wanted], None]) -> None:
        refusals, said = 0, ""
        while True:
            channel = self._channels.current
            try:
                await self._attend(channel, report, obey)
            except grpc.aio.AioRpcError as failure:
                error = error_of(failure, f"no server answers at {', '.join(sorted(self._channels.addresses))}")
                if self.connected or str(error) != said:
                    log.warning("%s", said := str(error))
                refusals += isinstance(error, InvalidInput)
                if refusals > _PATIENCE:
                    raise error from None
            refusals = 0 if self.connected else refusals
            self.connected = False
            self._channels.failed(channel)
            await asyncio.sleep(random.uniform(0.05, 0.3))

    async def _attend(
        self, channel: grpc.aio.Channel, report: Callable[[], Report], obey: Callable[[Wanted], None]
    ) -> None:
        call = NodesStub(channel).Attend()
        reporting = asyncio.create_task(self._report(call, report))
        try:
            async for wanted in call:
                self.connected = True
                self._channels.learn(server.nodes for server in wanted.servers)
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
                    async with asyncio.timeout(1):
                        await self._changed.wait()
                self._changed.clear()
                await call.write(report())
