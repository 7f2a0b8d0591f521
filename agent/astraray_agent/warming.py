"""Fetching and unpacking the pool's runtimes before any claim asks for them, so that a claim only starts Ray."""

import asyncio
import logging
from collections.abc import Sequence

import grpc

from astraray.channels import Channels, honour_cancellation
from astraray.errors import AstraRayError
from astraray_agent.supplies import Supplies
from astraray_proto.providers_pb2 import WatchRuntimesRequest
from astraray_proto.providers_pb2_grpc import SparesStub

log = logging.getLogger(__name__)
_PAUSE = 2


async def keep_warm(channels: Channels, supplies: Supplies) -> None:
    wanted: list[str] = []
    async with asyncio.TaskGroup() as tasks:
        fetching = tasks.create_task(_fetch(wanted, supplies))
        while True:
            call = SparesStub(channels.current).WatchRuntimes(WatchRuntimesRequest())
            try:
                async for runtimes in call:
                    if list(runtimes.artifacts) != wanted:
                        wanted = list(runtimes.artifacts)
                        fetching.cancel()  # it may be waiting for a runtime that nobody holds any more
                        fetching = tasks.create_task(_fetch(wanted, supplies))
            except grpc.aio.AioRpcError:
                honour_cancellation()
            finally:
                call.cancel()
            await asyncio.sleep(_PAUSE)


async def _fetch(artifacts: Sequence[str], supplies: Supplies) -> None:
    """They stay evictable, so what claims need comes first on a small disk."""
    for artifact in artifacts:
        try:
            await supplies.runtime(artifact, lambda _: None)
        except (AstraRayError, OSError) as error:
            log.warning("cannot fetch the runtime %s ahead: %s", artifact[:12], error)
        else:
            log.info("the runtime %s is ready for claims", artifact[:12])
