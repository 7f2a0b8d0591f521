"""How the host's threads start, wait and end.

Waking a thread costs more than a quick call does. So on Linux, what the agent sends wakes an idle runner, which reads
it and runs the call itself. The listener is woken only if no runner is idle, so a cancellation always finds a reader.
Either may read at any time: which of them the kernel wakes decides only the speed.
"""

from __future__ import annotations

import os
import queue
import select
import sys
import threading
import traceback
from collections.abc import Callable

_EXCLUSIVE = 1 << 28
"""EPOLLEXCLUSIVE, which conda's Pythons are built without."""


class Bells:
    """The listener reads everything, and rings for a runner."""

    def __init__(self, wire: int) -> None:
        self._wire = wire
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()

    def ring(self) -> None:
        """Wake one runner, now or when one next waits."""
        self._rings.put(None)

    def wait_as_runner(self) -> tuple[bool, bool]:
        """Return whether there was a ring, and whether there is something to read."""
        self._rings.get()
        return True, False

    def wait_as_listener(self) -> None:
        select.select([self._wire], [], [])


class LinuxBells(Bells):
    def __init__(self, wire: int) -> None:
        self._wire, self._bell = wire, os.eventfd(0)
        self._runners, self._listener = select.epoll(), select.epoll()
        self._runners.register(self._bell, select.EPOLLIN | select.EPOLLET)
        # Of exclusive sets, the kernel wakes the first that has a thread waiting.
        self._runners.register(wire, select.EPOLLIN | _EXCLUSIVE | select.EPOLLET)
        self._listener.register(wire, select.EPOLLIN | _EXCLUSIVE)

    def ring(self) -> None:
        os.eventfd_write(self._bell, 1)

    def wait_as_runner(self) -> tuple[bool, bool]:
        ready = dict(self._runners.poll(-1, 2))
        return self._bell in ready, self._wire in ready

    def wait_as_listener(self) -> None:
        self._listener.poll(-1, 1)


def bells_for(wire: int) -> Bells:
    return LinuxBells(wire) if sys.platform == "linux" else Bells(wire)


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
