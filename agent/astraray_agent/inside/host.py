"""The host: loads an app's entry point on a head, and runs the requests that its agent sends.

`astraray_agent.host_messages` defines the talk. The main thread belongs to the app, one thread listens to the agent
and one sends beats. All end with the process, which exits when the agent hangs up.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import ray

from astraray.errors import ClusterLost
from astraray_agent.inside import entries, failures, ray_internals
from astraray_agent.inside.adoption import adopt
from astraray_agent.inside.calls import Answer, Call
from astraray_agent.inside.plan import Plan
from astraray_agent.inside.runners import LoopRunner, ThreadRunner
from astraray_agent.inside.wire import Wire

BEAT_SECONDS = 0.25


class Host:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._calls: dict[int, Call] = {}
        self._lock = threading.Lock()
        self._runner: ThreadRunner | LoopRunner

    def run(self, plan: Plan, address: str) -> None:
        order, _ = self._wire.receive()
        listener = start_thread(self._listen)
        ray_internals.join(plan, address)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray's handler would look like the app's own sys.exit
        adopt(plan)
        start_thread(self._beat)
        try:
            self._load(plan, order)
        except BaseException as error:
            cause = failures.explain(error)
            print(cause, file=sys.stderr)
            lost = failures.judge(error).error["code"] == ClusterLost.code
            self._wire.send({"t": "LoadFailed", "cause": cause, "lost": lost})
            listener.join()
        self._wire.send({"t": "Loaded"})
        self._runner.serve()

    def _load(self, plan: Plan, order: dict[str, Any]) -> None:
        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        entry = entries.load(plan, order["entrypoint"], order["warmup"], order["concurrency"], loop)
        if entry.is_async:
            self._runner = LoopRunner(entry.function, self._finish, loop, order["concurrency"])
        else:
            self._runner = ThreadRunner(entry.function, self._finish)

    def _listen(self) -> None:
        while True:
            self._obey(*self._wire.receive())

    def _obey(self, message: dict[str, Any], body: bytes) -> None:
        with self._lock:
            if message["t"] == "Run":
                call = self._calls[message["call"]] = Call(message, body)
                self._runner.submit(call, len(self._calls))
            elif message["t"] == "Cancel" and message["call"] in self._calls:
                self._calls[message["call"]].cancel()

    def _finish(self, call: Call, answer: Answer) -> None:
        with self._lock:
            self._calls.pop(call.number).end()
        self._wire.send(*answer)

    def _beat(self) -> None:
        while True:
            with contextlib.suppress(ray.exceptions.RayError):  # silence is how the agent learns that Ray is unwell
                self._wire.send({"t": "Beat", "claims": [node["NodeName"] for node in ray.nodes() if node["Alive"]]})
            time.sleep(BEAT_SECONDS)


def start_thread(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=exit_after, args=[function], daemon=True)
    thread.start()
    return thread


def exit_after(function: Callable[[], None]) -> None:
    """A host is of no use without any one of its threads. An orderly exit would wait for the app's."""
    status = 0
    try:
        function()
    except ConnectionResetError:
        pass
    except BaseException:
        status = 1
        traceback.print_exc()
    finally:
        os._exit(status)


def main() -> None:
    _, socket_path, address = sys.argv
    del sys.argv[1:]  # a script may parse its arguments as it is imported
    exit_after(lambda: Host(Wire(socket_path)).run(Plan.read(), address))
