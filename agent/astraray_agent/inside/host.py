"""The host: loads an app's entry point on a head, and runs the requests that its agent sends.

`astraray_agent.host_messages` defines the talk. The main thread belongs to the app, one thread listens to the agent
and one sends beats. All end with the process, which exits when the agent hangs up.
"""

from __future__ import annotations

import asyncio
import contextlib
import signal
import sys
import threading
import time
from typing import Any

import ray

from astraray.errors import ClusterLost
from astraray.values import keep_buffers
from astraray_agent.inside import entries, failures, printing, ray_internals
from astraray_agent.inside.adoption import adopt
from astraray_agent.inside.calls import Answer, Call
from astraray_agent.inside.plan import Plan
from astraray_agent.inside.runners import LoopRunner, ThreadRunner
from astraray_agent.inside.threads import bells_for, exit_after, start_thread
from astraray_agent.inside.wire import Wire

BEAT_SECONDS = 0.25


class Host:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._bells = bells_for(wire.fileno())
        self._calls: dict[int, Call] = {}
        self._lock = threading.Lock()
        self._runner: ThreadRunner | LoopRunner

    def run(self, plan: Plan, address: str) -> None:
        order: dict[str, Any] = {}
        while not order:
            self._bells.wait_as_listener()
            self._wire.receive(lambda message, _: order.update(message))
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
            self._wire.send(({"t": "LoadFailed", "cause": cause, "lost": lost}, b""))
            listener.join()
        self._wire.send(({"t": "Loaded"}, b""))
        self._runner.serve()

    def _load(self, plan: Plan, order: dict[str, Any]) -> None:
        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        entry = entries.load(plan, order["entrypoint"], order["warmup"], order["concurrency"], loop)
        if entry.is_async:
            self._runner = LoopRunner(entry.function, self._finish, loop, order["concurrency"])
        else:
            self._runner = ThreadRunner(entry.function, self._finish, self._bells, self._hear)

    def _listen(self) -> None:
        while True:
            self._bells.wait_as_listener()
            self._hear()
            if self._calls:
                self._runner.wake()

    def _hear(self) -> None:
        self._wire.receive(self._obey)

    def _obey(self, message: dict[str, Any], body: memoryview) -> None:
        with self._lock:
            if message["t"] == "Run":
                call = self._calls[message["call"]] = Call(message, body)
                self._runner.submit(call, len(self._calls))
            elif message["t"] == "Cancel" and message["call"] in self._calls:
                self._calls[message["call"]].cancel()

    def _finish(self, answers: list[Answer]) -> None:
        with self._lock:
            for message, _ in answers:
                self._calls.pop(message["call"]).end()
        self._wire.send(*answers)

    def _beat(self) -> None:
        while True:
            with contextlib.suppress(ray.exceptions.RayError):  # silence is how the agent learns that Ray is unwell
                alive = [node["NodeName"] for node in ray.nodes() if node["Alive"]]
                self._wire.send(({"t": "Beat", "claims": alive}, b""))
            time.sleep(BEAT_SECONDS)


def main() -> None:
    _, socket_path, address = sys.argv
    del sys.argv[1:]  # a script may parse its arguments as it is imported
    keep_buffers()
    plan = Plan.read()
    printing.capture(plan.output_pipe, "host")
    exit_after(lambda: Host(Wire(socket_path)).run(plan, address))
