"""The two ways to run calls: plain code on threads, and async code on one event loop.

Either takes over the main thread, which loaded the app. So with a concurrency of 1, all the app's code runs on it.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from astraray_agent.inside import replies
from astraray_agent.inside.calls import Answer, Call
from astraray_agent.inside.threads import Bells, start_thread

Finish = Callable[[list[Answer]], None]
_QUICK_SECONDS = 0.0005


class ThreadRunner:
    """Each call in flight has a thread, but threads are woken one by one, as those before them get stuck in the app.

    So a burst of quick calls runs on one thread, and its answers leave in one write. Nothing waits for a slow call:
    while a call waits or an answer is held back, a thread has been rung for, and that one sends what it finds.
    """

    def __init__(self, function: Callable[[Any], Any], finish: Finish, bells: Bells, hear: Callable[[], None]) -> None:
        self._function = function
        self._finish = finish
        self._bells = bells
        self._hear = hear
        self._lock = threading.Lock()
        self._waiting: deque[Call] = deque()
        self._answers: list[Answer] = []
        self._rung = False
        self._threads = 1

    def submit(self, call: Call, in_flight: int) -> None:
        """Unless this is one of the runner's own threads, `wake` must follow."""
        if in_flight > self._threads:
            self._threads += 1
            start_thread(self.serve)
        self._waiting.append(call)

    def wake(self) -> None:
        if self._waiting and not self._rung:
            self._rung = True
            self._bells.ring()

    def serve(self) -> None:
        while True:
            rung, readable = self._bells.wait_as_runner()
            if rung:
                self._rung = False
                self._send_answers()
            if readable:
                self._hear()
            while self._run_next():
                pass

    def _run_next(self) -> bool:
        with self._lock:
            if not self._waiting:
                return False
            call = self._waiting.popleft()
        self.wake()
        began = time.monotonic()
        # A copy keeps what the app set while loading, and drops what one request set before the next.
        answer = contextvars.copy_context().run(self._run, call)
        with self._lock:
            self._answers.append(answer)
        # After a slow call the next may be slow too, and in native code that lets no other thread run.
        if not (self._rung and self._waiting and time.monotonic() - began < _QUICK_SECONDS):
            self._send_answers()
        return True

    def _send_answers(self) -> None:
        with self._lock:
            answers, self._answers = self._answers, []
        if answers:
            self._finish(answers)

    def _run(self, call: Call) -> Answer:
        try:
            result = self._function(call.begin())
            if inspect.iscoroutine(result):  # an async function under a plain decorator
                result = asyncio.run(result)
            answer = call.done(*replies.resolve_and_pack(result))
        except BaseException as error:
            answer = call.raised(error)
        if call.cancelled:
            call.work.cancel()
            call.work.wait()
        return answer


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

    def wake(self) -> None:
        """`submit` has done so."""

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
        if call.cancelled:
            await self._on_thread(call.work.cancel)
            await self._on_thread(call.work.wait)
        self._finish([answer])

    async def _run_app(self, call: Call) -> Any:
        """Only the app's code is interrupted, never ours, which must answer."""
        if call.cancelled:
            raise asyncio.CancelledError
        self._interruptible[call] = asyncio.current_task()
        try:
            return await self._function(call.begin())
        finally:
            del self._interruptible[call]

    async def _on_thread(self, function: Callable[..., Any], *args: Any) -> Any:
        return await self._loop.run_in_executor(self._waiters, contextvars.copy_context().run, function, *args)
