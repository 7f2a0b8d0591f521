"""The shell around each daemon: one to a state folder, with logs, signals, and a file that says when it is ready."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import uvloop

from astraray.errors import InvalidInput
from astraray_ops.pidfile import pid_file
from astraray_ops.systemd import readiness

Serve = Callable[[Callable[[], None]], Coroutine[Any, Any, None]]


def ready_file(state: Path) -> Path:
    return state / "ready"


def run_daemon(role: str, state: Path, serve: Serve) -> None:
    if pid_file(state).lock() is None:
        raise InvalidInput(f"process {pid_file(state).holder()} uses {state}; give this {role} its own --state")
    pid_file(state).name(os.getpid())
    ready_file(state).unlink(missing_ok=True)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    tell_systemd = readiness()

    def ready() -> None:
        with contextlib.suppress(OSError):  # a full disk must not stop what is running
            ready_file(state).touch()
        tell_systemd()

    loop = uvloop.new_event_loop()
    serving = loop.create_task(serve(ready))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # until the daemon sets handlers of its own
        loop.add_signal_handler(number, serving.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        loop.run_until_complete(serving)
