"""Sends journals to the server that the agent attends, on the same connection. A quiet claim makes no call."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator

import grpc

from astraray.channels import Channels, honour_cancellation
from astraray_agent.logs.journal import Journal
from astraray_proto.logs_pb2 import LogBatch, LogReceipt
from astraray_proto.logs_pb2_grpc import LogKeepingStub

_BATCH_BYTES = 2**16
_GATHER_SECONDS = 0.1
_LONGEST_PAUSE = 60
_MAX_JOURNALS = 256
_LAST_CHANCE = 2
_FINAL = (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.UNIMPLEMENTED)


class Shipper:
    def __init__(self, channels: Channels) -> None:
        self._channels = channels
        self._sending: dict[Journal, asyncio.Task[None]] = {}
        self._turn = asyncio.Lock()
        """Heartbeats share the connection, so only one batch at a time may be ahead of them."""

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["Shipper"]:
        try:
            yield self
            if self._sending:
                await asyncio.wait(self._sending.values(), timeout=_LAST_CHANCE)
        finally:
            for task in (tasks := list(self._sending.values())):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def ship(self, journal: Journal) -> None:
        """Start to send its lines. While no server answers, only the claims that printed last keep theirs."""
        task = self._sending.pop(journal, None) or asyncio.create_task(self._ship(journal))
        self._sending[journal] = task
        if len(self._sending) > _MAX_JOURNALS:
            self._sending.pop(next(iter(self._sending))).cancel()

    async def _ship(self, journal: Journal) -> None:
        try:
            while journal.has_news:
                await asyncio.sleep(_GATHER_SECONDS)
                if lines := journal.next_batch(_BATCH_BYTES):
                    await self._deliver(LogBatch(claim=journal.claim, lines=lines))
        finally:
            if self._sending.get(journal) is asyncio.current_task():
                del self._sending[journal]

    async def _deliver(self, batch: LogBatch) -> None:
        backoff, receipt = 0.25, LogReceipt()
        while not receipt.kept:
            try:
                async with self._turn:
                    receipt = await LogKeepingStub(self._channels.current).WriteLogs(batch, timeout=10)
            except grpc.aio.AioRpcError as failure:
                honour_cancellation()
                if failure.code() in _FINAL and backoff > 2:  # at first, a server may not have heard of the claim
                    return
                receipt, backoff = LogReceipt(pause=backoff * random.uniform(0.5, 1)), min(2 * backoff, 5)
            await asyncio.sleep(min(receipt.pause, _LONGEST_PAUSE))
