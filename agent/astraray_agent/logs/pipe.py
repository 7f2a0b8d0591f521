"""The agent's end of the pipe into which all of a claim's processes print. Nothing of it touches the node's disk."""

import asyncio
import contextlib
import fcntl
import os
import sys
import time
from pathlib import Path
from typing import ClassVar

from astraray_agent.logs.journal import Journal

_SIZE = 2**18
_SHARE_OF_AGENT = 0.1
_SHORTEST_REST = 0.005
_LINE_PATIENCE = 1


class Pipe:
    """It rests after each read, so that all pipes together take at most a tenth of the agent's time.

    An app that prints faster than even that can discard fills its pipe, and only then waits.
    """

    _resting: ClassVar[set["Pipe"]] = set()

    def __init__(self, path: Path, journal: Journal) -> None:
        self._journal = journal
        self._loop = asyncio.get_running_loop()
        os.mkfifo(path, 0o600)
        self._end = os.open(path, os.O_RDWR | os.O_NONBLOCK)  # as a writer too, so that it never ends
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._end, fcntl.F_SETPIPE_SZ, _SIZE)
        self._listen()

    def drain(self) -> None:
        """Read what is there now."""
        with contextlib.suppress(BlockingIOError):
            self._journal.feed(os.read(self._end, _SIZE))

    def close(self) -> None:
        self._timer.cancel()
        self._resting.discard(self)
        self._loop.remove_reader(self._end)
        self.drain()
        self._journal.end_line()
        os.close(self._end)

    def _listen(self) -> None:
        self._resting.discard(self)
        self._loop.add_reader(self._end, self._read)
        self._timer = self._loop.call_later(_LINE_PATIENCE, self._journal.end_line)

    def _read(self) -> None:
        began = time.thread_time()
        self._timer.cancel()
        self._loop.remove_reader(self._end)
        self.drain()
        self._resting.add(self)
        rest = (time.thread_time() - began) * len(self._resting) / _SHARE_OF_AGENT
        self._timer = self._loop.call_later(max(rest, _SHORTEST_REST), self._listen)
