"""The two ways to run calls: plain code on threads, and async code on one event loop.

Either takes over the main thread, which loaded the app. So with a concurrency of 1, all the app's code runs on it.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from astraray_agent.inside import replies
from astraray_agent.inside.calls import Answer, Call

Finish = Callable[[Call, Answer], None]


class ThreadRunner:
    def __init__(self, function: Callable[[Any], Any], finish: Finish) -> None:
        self._function = function
        self._finish = finish
        self._waiting: queue.SimpleQueue[Call] = queue.SimpleQueue()
        self._threads = 1

    def submit(self, call: Call, in_flight: int) -> None:
        if in_flight > self._threads:
            self._threads += 1
            threading.Thread(target=self.serve, daemon=True).start()
        self._waiting.put(call)

    def serve(self) -> None:
        while True:
            # A copy keeps what the app set while loading, and drops what one request set before the next.
            contextvars.copy_context().run(self._run, self._waiting.get())

    def _run(self, call: Call) -> None:
        try:
            result = self._function(call.begin())
            if inspect.iscoroutine(result):  # an async function under a plain decorator
                result = asyncio.run(result)
            answer = call.done(*replies.resolve_and_pack(result))
        except BaseException as error:
            answer = call.raised(error)
        if call.request.cancelled:
            call.work.cancel()
            call.work.wait()
        self._finish(call, answer)


class LoopRunner:
    def __init__(
        self, function: Callable[[Any], Any], finish: Finish, loop: asyncio.AbstractEventLoop, concurrency: int
    ) -> None:
        self._function = function
        self._finish = finish
        self._loop = loop
        self._tasks: set[asyncio.Task[None]] = set()
        self._interruptible: dict[Call, asyncio.Task[Any] | None] = {}
        self._waiters = ThreadPoolExecutor(concurrency)

    def submit(self, call: Call, in_flight: int) -> None:
        call.interrupt = lambda: self._loop.call_soon_threadsafe(self._interrupt, call)
        self._loop.call_soon_threadsafe(self._start, call)

    def serve(self) -> None:
        while True:
            # asyncio lets these out of any task that the app starts. They also reach whoever awaits that task.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()

    def _start(self, call: Call) -> None:
        task = self._loop.create_task(self._run(call))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _interrupt(self, call: Call) -> None:
        if task := self._interruptible.get(call):
            task.cancel()

    async def _run(self, call: Call) -> None:
        try:
            result = await self._run_app(call)
            try:
                answer = call.done(*replies.pack(result))
            except replies.Unresolved:
                answer = call.done(*await self._on_thread(replies.resolve_and_pack, result))
        except BaseException as error:
            answer = call.raised(error)
        if call.request.cancelled:
            await self._on_thread(call.work.cancel)
            await self._on_thread(call.work.wait)
        self._finish(call, answer)

    async def _run_app(self, call: Call) -> Any:
        """Only the app's code is interrupted, never ours, which must answer."""
        if call.request.cancelled:
            raise asyncio.CancelledError
        self._interruptible[call] = asyncio.current_task()
        try:
            return await self._function(call.begin())
        finally:
            del self._interruptible[call]

    async def _on_thread(self, function: Callable[..., Any], *args: Any) -> Any:
        return await self._loop.run_in_executor(self._waiters, contextvars.copy_context().run, function, *args)
