"""Sends what a process prints down its claim's pipe to the agent.

A line that passes through `sys.stdout` or `sys.stderr` goes as a record, in one write: a header that says when, by whom
and for which request, then the text. What native code and child processes write goes as it is.
"""

from __future__ import annotations

import io
import os
import re
import sys
import threading
import time
from pathlib import Path
from typing import Any

from astraray import context

HEADER = re.compile(rb"\x1e([oef])(\d{1,12}\.\d{6})\x1f([^\x1f\n]{0,200})\x1f([!-~]{0,128})\x1f")
STREAMS = {b"o": "stdout", b"e": "stderr", b"f": "fleet"}
MAX_RECORD = 2**17
"""Far more than a line keeps, so that the agent sees the whole of a secret that begins in what it keeps."""
_RAYS_MARKS = (b":task_name:", b":actor_name:", b":job_id:")
"""By such lines Ray tells its own log reader what a worker runs."""

_source = b""
_pipe: os.stat_result
_streams: list[_Lines] = []


def capture(pipe: Path, source: str) -> None:
    global _source, _pipe
    descriptor = os.open(pipe, os.O_WRONLY)
    _source, _pipe = source.encode(), os.fstat(descriptor)
    for number, name, kind in ((1, "stdout", b"o"), (2, "stderr", b"e")):
        os.dup2(descriptor, number)
        _streams.append(_Lines(number, f"<{name}>", kind))
        text = io.TextIOWrapper(_streams[-1], "utf-8", "backslashreplace", write_through=True)
        text.mode = "w"  # type: ignore[misc]
        setattr(sys, name, text)
    os.close(descriptor)


def end_lines() -> None:
    """Send what this thread has printed with no newline after it."""
    for stream in _streams:
        if stream.unfinished:
            stream.flush()


def note(text: str) -> None:
    """Add the fleet's own words to the output."""
    if _streams:
        _send(2, b"f", _request_id(), text.encode(errors="backslashreplace").splitlines())


class _Lines(io.RawIOBase):
    """It takes no lock, so it may be used after a fork and from a signal handler."""

    mode = "wb"

    def __init__(self, descriptor: int, name: str, kind: bytes) -> None:
        self.name, self._descriptor, self._kind = name, descriptor, kind
        self.unfinished: dict[int, tuple[bytes, bytes]] = {}
        """By thread: the request, and the start of a line."""

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        data, thread, request = bytes(data), threading.get_ident(), _request_id()
        began_in, start = self.unfinished.pop(thread, (request, b""))
        if not start and data.startswith(_RAYS_MARKS):
            _hear_mark(data)
            return len(data)
        if began_in != request or data.startswith(_RAYS_MARKS):
            _send(self._descriptor, self._kind, began_in, [start])
            return self.write(data)
        *lines, rest = (start + data).split(b"\n")
        if len(rest) > MAX_RECORD:
            lines.append(rest)
        elif rest:
            self.unfinished[thread] = request, rest
        if lines:
            _send(self._descriptor, self._kind, request, lines)
        return len(data)

    def flush(self) -> None:
        if left := self.unfinished.pop(threading.get_ident(), None):
            _send(self._descriptor, self._kind, left[0], [left[1]])


def _hear_mark(mark: bytes) -> None:
    global _source
    if not mark.startswith(b":job_id:"):
        _source = re.sub(rb"[\x00-\x1f]", b"", mark.split(b":", 2)[2])[:200]


def _request_id() -> bytes:
    return serving().id.encode() if (serving := context.current.get(None)) else b""


def _send(descriptor: int, kind: bytes, request: bytes, lines: list[bytes]) -> None:
    # The app may have pointed the descriptor at a file or a pipe of its own, to capture what is printed.
    ours = os.path.samestat(os.fstat(descriptor), _pipe)
    header = b"\x1e%b%.6f\x1f%b\x1f%b\x1f" % (kind, time.time(), _source, request)
    for line in lines:
        record = b"%b%b\n" % (header, line[:MAX_RECORD]) if ours else line + b"\n"
        while record:
            record = record[os.write(descriptor, record) :]
