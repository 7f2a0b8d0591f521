"""Entry points under `@ray.remote`, as plain blocking functions for the host.

Each is wrapped, so that the request's context exists in the process where the app's code runs.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray

from astraray import context
from astraray.errors import HostCrashed
from astraray_agent.inside import failures, ray_internals, replies, work

POLL_SECONDS = 0.05


class Ticket(NamedTuple):
    id: str
    attempt: int
    deadline: float
    traceparent: str
    tracestate: str
    flag: str

    @staticmethod
    def current() -> Ticket:
        it = context.request()
        return Ticket(it.id, it.attempt, it.deadline, it.traceparent, it.tracestate, stop_flag(it))


def stop_flag(request: context.Request) -> str:
    """Name the flag that the host raises to cancel a request. Callers choose ids, so those may clash."""
    return f"stop/{os.getpid()}/{id(request)}/{request.deadline}"


class RemoteStop(threading.Event):
    """Follows the host's flag, but only while the app asks. Ray has no way to tell a running actor method."""

    def __init__(self, flag: str) -> None:
        super().__init__()
        self._name = flag
        self._next_poll = 0.0

    def is_set(self) -> bool:
        if not super().is_set() and time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + POLL_SECONDS
            if ray_internals.flag_is_up(self._name):
                self.set()
        return super().is_set()

    def wait(self, timeout: float | None = None) -> bool:
        end = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not self.is_set() and (left := end - time.monotonic()) > 0:
            super().wait(min(left, POLL_SECONDS))
        return self.is_set()


@dataclass
class Outcome:
    value: Any = None
    unfinished: list[Any] = field(default_factory=list)
    """Tasks that outlive the entry point. Ray's recursive cancellation does not pass through a finished task."""


@contextlib.contextmanager
def serving(ticket: Ticket) -> Iterator[Outcome]:
    outcome, started = Outcome(), work.Work()
    request = context.Request(*ticket[:-1], RemoteStop(ticket.flag))
    request_token, work_token = context.current.set(lambda: request), work.current.set(started)
    try:
        yield outcome
        outcome.unfinished = started.unfinished()
    except SystemExit as exit:
        if ray_internals.is_rays_own_exit(exit):
            raise
        raise failures.judge(exit) from None  # Ray would end the process and report a crash
    except (KeyboardInterrupt, ray.exceptions.TaskCancelledError):
        if not _in_event_loop() and ray_internals.flag_is_up(ticket.flag):
            started.wait()  # Ray has cancelled these too, but would not wait for them
        raise
    finally:
        context.current.reset(request_token)
        work.current.reset(work_token)


def _in_event_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _collect(ref: Any) -> Any:
    outcome: Outcome = ray.get(ref)
    work.note_submission(outcome.unfinished)
    return outcome.value


def _remote(wrapper: Any, original: Any, options: dict[str, Any]) -> Any:
    """Ray's logs and errors should name the app's code."""
    wrapper.__name__, wrapper.__module__ = original.__name__, original.__module__
    return ray.remote(**options)(wrapper)


class Task:
    def __init__(self, remote_function: Any) -> None:
        function, options = ray_internals.undecorate(remote_function)

        def serve(ticket: Ticket, *args: Any) -> Outcome:
            with serving(ticket) as outcome:
                outcome.value = function(*args)
            return outcome

        # The router counts attempts, so Ray must not add its own unasked.
        self.options = {"max_retries": 0, **options, "num_returns": 1}
        self._function = _remote(serve, function, self.options)

    def __call__(self, *args: Any) -> Any:
        return _collect(self._function.remote(Ticket.current(), *args))


class Actor:
    def __init__(self, actor_class: Any, concurrency: int, warmup: str | None) -> None:
        base, options = ray_internals.undecorate(actor_class)
        options = {"max_restarts": -1, **options}
        options["max_concurrency"] = max(concurrency, options.get("max_concurrency") or 1)
        self._handle = _remote(_servant(base), base, options).remote()
        self._warmup = warmup
        self._lock = threading.Lock()
        self._place: tuple[str, int] | None = None
        self._ready = False
        self._await_ready()

    def __call__(self, value: Any) -> Any:
        try:
            if not self._ready:
                self._await_ready()
            return self._call("__call__", value)
        except ray.exceptions.ActorUnavailableError as error:
            if isinstance(error, ray.exceptions.RayTaskError):  # some other actor, which ours called
                raise
            self._ready = False
            if self._place and _node_answers(self._place[0]):
                crashed = HostCrashed(f"the actor's process died under the app's code: {error}")
                raise failures.Verdict(crashed.to_dict()) from None
            raise

    def _call(self, method: str, *args: Any) -> Any:
        return _collect(self._handle.astraray_serve.remote(Ticket.current(), method, *args))

    def _await_ready(self) -> None:
        """Wait out a start or restart, during which Ray fails calls at once, and warm up a new process."""
        place = ray.get(self._handle.astraray_place.options(max_task_retries=-1).remote())
        with self._lock:
            if place != self._place and self._warmup:
                settle(self._call(self._warmup))
            self._place, self._ready = place, True


def settle(value: Any) -> None:
    """Wait for all the references in a value that nobody needs."""
    while work.find_refs(value):
        value = replies.resolve_once(value)


def _servant(base: Any) -> Any:
    def place(self: Any) -> tuple[str, int]:
        return ray.get_runtime_context().get_node_id(), os.getpid()

    def serve(self: Any, ticket: Ticket, method: str, *args: Any) -> Outcome:
        with serving(ticket) as outcome:
            outcome.value = getattr(self, method)(*args)
        return outcome

    async def serve_async(self: Any, ticket: Ticket, method: str, *args: Any) -> Outcome:
        with serving(ticket) as outcome:
            result = getattr(self, method)(*args)
            outcome.value = await result if inspect.iscoroutine(result) else result
        return outcome

    # One async method makes Ray run the whole actor on an event loop, so ours must not be the first.
    is_async = inspect.getmembers(base, lambda m: inspect.iscoroutinefunction(m) or inspect.isasyncgenfunction(m))
    methods: dict[str, Callable[..., Any]] = {
        "astraray_place": place,
        "astraray_serve": serve_async if is_async else serve,
    }
    return type(base)(base.__name__, (base,), methods)


def _node_answers(node_id: str) -> bool:
    """Tell a dead process from a dead node. Ray reports both alike, and takes seconds to notice the second."""
    time.sleep(0.2)  # a node's processes do not all die in the same instant
    for node in ray.nodes():
        if node["NodeID"] == node_id and node["Alive"]:
            with contextlib.suppress(OSError):
                socket.create_connection((node["NodeManagerAddress"], node["NodeManagerPort"]), timeout=1).close()
                return True
    return False
