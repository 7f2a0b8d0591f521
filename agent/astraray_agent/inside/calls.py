"""One request's life in the host, from its `Run` to its one answer."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from astraray import context, values
from astraray.errors import InvalidInput
from astraray_agent.inside import failures, printing, ray_internals, remote_entries, work

FORCE_AFTER_SECONDS = 5

Answer = tuple[dict[str, Any], bytes]


class Call:
    def __init__(self, run: dict[str, Any], body: memoryview) -> None:
        self.number: int = run["call"]
        self.work = work.Work()
        self.interrupt: Callable[[], object] | None = None
        """Set by a runner that has a way to break into the app's code."""
        self._run = run
        self._requests: list[context.Request] = []
        self._body: bytes | memoryview = body
        self._over: threading.Event | None = None

    def request(self) -> context.Request:
        """Made on first use. If two threads race to that, both get the first."""
        if not self._requests:
            run = self._run
            trace = run.get("traceparent", ""), run.get("tracestate", "")
            self._requests.append(context.Request(run["request_id"], run["attempt"], run["deadline"], *trace))
        return self._requests[0]

    @property
    def cancelled(self) -> bool:
        return bool(self._requests) and self._requests[0].cancelled

    def begin(self) -> Any:
        """Make this the current request, and return its value."""
        context.current.set(self.request)
        work.current.set(self.work)
        body, self._body = self._body, b""
        try:
            return values.unpack(body)
        except InvalidInput as error:
            raise failures.Verdict(error.to_dict()) from None

    def done(self, body: bytes, content_type: str) -> Answer:
        printing.end_lines()
        return {"t": "Done", "call": self.number, "content_type": content_type}, body

    def raised(self, error: BaseException) -> Answer:
        verdict = failures.judge(error)
        printing.end_lines()
        why = verdict.error.get("traceback") or verdict.error["message"]
        printing.note("the request was cancelled" if self.cancelled else f"the request failed: {why}")
        return {"t": "Raised", "call": self.number, "error": verdict.error, "stale": verdict.stale}, b""

    def cancel(self) -> None:
        """Start to stop the call, without blocking. This and `end` must not run at once."""
        if self._over is None:
            self._over = threading.Event()
            self.request().stop.set()
            if self.interrupt:
                self.interrupt()
            threading.Thread(target=self._stop_remote_work, args=[self._over], daemon=True).start()

    def end(self) -> None:
        if self._over:
            self._over.set()

    def _stop_remote_work(self, over: threading.Event) -> None:
        flag = remote_entries.stop_flag(self.request())
        with contextlib.suppress(Exception):  # a GCS server that is away must not keep tasks from being cancelled
            ray_internals.raise_flag(flag)
        self.work.cancel()
        # Ray's gentle way cannot break into a long sleep or native code.
        while not over.wait(FORCE_AFTER_SECONDS):
            self.work.kill()
        with contextlib.suppress(Exception):
            ray_internals.lower_flag(flag)
