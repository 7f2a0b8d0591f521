"""Many requests, with just enough in flight to keep every cluster busy."""

import asyncio
import random
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any

from astraray import values
from astraray.errors import AstraRayError, NotFound, Overloaded, Unauthenticated
from astraray.links import TICK
from astraray.replies import Reply, Result, story_of

MAX_IN_FLIGHT = 20_000
MAX_BYTES_IN_FLIGHT = 256 * 2**20
Send = Callable[[bytes], Awaitable[Reply]]


async def map_items(
    items: AsyncIterator[tuple[Any, Any]], send: Send, slots: Callable[[], int]
) -> AsyncGenerator[Result]:
    """Yield results as they come. Items are read only as there is room, and a result holds its room until taken."""
    finished: asyncio.Queue[tuple[Result, int] | Exception | None] = asyncio.Queue()
    room = asyncio.Event()
    working: set[asyncio.Task[None]] = set()
    count = size = 0

    async def work(key: Any, body: bytes) -> None:
        try:
            finished.put_nowait((await _persist(key, body, send), len(body)))
        except Exception as error:
            finished.put_nowait(error)

    async def feed() -> None:
        nonlocal count, size
        async for key, value in items:
            count += 1
            try:
                body = values.pack(value)
            except AstraRayError as error:
                finished.put_nowait((Result(key, error=error), 0))
            else:
                size += len(body)
                task = asyncio.create_task(work(key, body))
                working.add(task)
                task.add_done_callback(working.discard)
            # One request queued behind each that runs hides the round trip, and shows the autoscaler a backlog.
            while count >= min(2 * slots() + 1, MAX_IN_FLIGHT) or size >= MAX_BYTES_IN_FLIGHT:
                room.clear()
                timer = asyncio.get_running_loop().call_later(TICK, room.set)
                await room.wait()
                timer.cancel()

    feeding = asyncio.create_task(feed())
    feeding.add_done_callback(lambda _: finished.put_nowait(None))
    fed = False
    try:
        while count or not fed:
            if (entry := await finished.get()) is None:
                fed = True
                continue
            if isinstance(entry, Exception):
                raise entry
            yield entry[0]
            count, size = count - 1, size - entry[1]
            room.set()
        await feeding
    finally:
        for task in (feeding, *working):
            task.cancel()
        await asyncio.gather(feeding, *working, return_exceptions=True)


async def _persist(key: Any, body: bytes, send: Send) -> Result:
    while True:
        try:
            reply = await send(body)
            return Result(key, reply.value, **story_of(reply))
        except Overloaded as refusal:
            await asyncio.sleep(refusal.retry_after * random.uniform(0.5, 1.5))
        except (NotFound, Unauthenticated):  # the rest would only fail the same way
            raise
        except AstraRayError as error:
            return Result(key, error=error, **story_of(error))
