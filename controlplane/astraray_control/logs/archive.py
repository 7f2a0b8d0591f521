"""The lines that one server holds, as JSON Lines in small files: `APP/NUMBER-OF-ITS-FIRST-LINE.jsonl`.

Every method blocks. One thread may change the archive while others read it.
"""

import contextlib
import shutil
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from astraray.logs import LogLine
from astraray_proto.logs_pb2 import ReadLogsRequest

_ENCODER, _DECODER = msgspec.json.Encoder(), msgspec.json.Decoder(LogLine)
_CLOCK_GRAIN = 1


class Limits(NamedTuple):
    app_bytes: int = 64 * 2**20
    total_bytes: int = 2**30
    seconds: float = 7 * 86400
    file_bytes: int = 2**18


class Found(NamedTuple):
    lines: list[LogLine]
    position: int
    """The number of the next line for a follower."""
    more: bool = False


class _File(NamedTuple):
    first: int
    size: int
    changed: float


@dataclass
class _Log:
    files: deque[_File] = field(default_factory=deque)
    size: int = 0
    end: int = 0
    """The number of the next line."""
    sealed: bool = True
    """The last file takes no more lines, since it may end in a torn one."""


class Archive:
    def __init__(self, folder: Path, limits: Limits = Limits()) -> None:  # noqa: B008 (it is immutable)
        self._folder, self._limits = folder, limits
        self._logs: dict[str, _Log] = {}
        self.size = 0
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = [path for path in folder.glob("*/*.jsonl") if path.stem.isdecimal()]
        for path in sorted(found, key=lambda path: int(path.stem)):
            log, stat = self._logs.setdefault(path.parent.name, _Log()), path.stat()
            log.files.append(_File(int(path.stem), stat.st_size, stat.st_mtime))
            log.size += stat.st_size
            self.size += stat.st_size
        for app, log in self._logs.items():
            log.end = log.files[-1].first + max(len(self._records(app, log.files[-1])), 1)

    def end(self, app: str) -> int:
        """This alone does not block."""
        return log.end if (log := self._logs.get(app)) else 0

    def append(self, app: str, lines: Sequence[LogLine]) -> None:
        log, data = self._logs.setdefault(app, _Log()), _ENCODER.encode_lines(lines)
        fresh = log.sealed or not log.files or log.files[-1].size >= self._limits.file_bytes
        file = _File(log.end, 0, 0) if fresh else log.files[-1]
        log.sealed = True
        (self._folder / app).mkdir(exist_ok=True)
        with self._path(app, file).open("wb" if fresh else "ab") as out:
            out.write(data)
        file = _File(file.first, file.size + len(data), time.time())
        if fresh:
            log.files.append(file)
        else:
            log.files[-1] = file
        log.size, log.end, log.sealed = log.size + len(data), log.end + len(lines), False
        self.size += len(data)
        while log.size > self._limits.app_bytes:
            self._drop_oldest(app)
        while self.size > self._limits.total_bytes:  # the largest gives way, so a quiet app keeps its lines
            self._drop_oldest(max(self._logs, key=lambda name: self._logs[name].size))

    def expire(self, now: float) -> None:
        for app, log in self._logs.items():
            while log.files and log.files[0].changed < now - self._limits.seconds:
                self._drop_oldest(app)

    def forget(self, app: str) -> None:
        if log := self._logs.pop(app, None):
            self.size -= log.size
            shutil.rmtree(self._folder / app, ignore_errors=True)

    def latest(self, wanted: ReadLogsRequest, max_bytes: int) -> Found:
        """Return the last `wanted.tail` lines that match, in order of arrival."""
        end, spans = self._spans(wanted.app)
        lines: list[LogLine] = []
        for file, last in reversed(spans if wanted.tail else []):
            if file.changed < wanted.since - _CLOCK_GRAIN:  # no line is later than its arrival
                break
            for _, size, line in self._matches(wanted, file, range(last - 1, file.first - 1, -1)):
                if len(lines) == wanted.tail or max_bytes <= 0:
                    return Found(lines[::-1], end, more=True)
                lines.append(line)
                max_bytes -= size
        return Found(lines[::-1], end)

    def after(self, position: int | None, wanted: ReadLogsRequest, max_bytes: int) -> Found:
        """Return the lines that match from this number on, and count those that are gone already."""
        end, spans = self._spans(wanted.app)
        lines: list[LogLine] = []
        oldest = spans[0][0].first if spans else end
        if position is None or position > end:  # the reader is new here, or the app was deleted since
            position = oldest
        if (missed := oldest - position) > 0:
            text = f"{missed:,} lines were dropped from a server before this reader came to them"
            lines.append(LogLine(spans[0][0].changed if spans else time.time(), text=text, dropped=missed))
        for file, last in spans:
            if last > position and file.changed >= wanted.since - _CLOCK_GRAIN:
                for number, size, line in self._matches(wanted, file, range(max(position, file.first), last)):
                    if max_bytes <= 0:
                        return Found(lines, number, more=True)
                    lines.append(line)
                    max_bytes -= size
        return Found(lines, end)

    def _spans(self, app: str) -> tuple[int, list[tuple[_File, int]]]:
        """Return the end, and each file with the number of the line after it."""
        log = self._logs.get(app) or _Log()
        end = log.end
        files = [file for file in log.files.copy() if file.first < end]
        return end, list(zip(files, [*(file.first for file in files[1:]), end], strict=False))

    def _matches(self, wanted: ReadLogsRequest, file: _File, numbers: range) -> Iterator[tuple[int, int, LogLine]]:
        """Only what matches is decoded. A text cannot pass for a field, since its quotes are escaped."""
        fields = {"request_id": wanted.request_id, "cluster": wanted.cluster, "version": wanted.version}
        needles = [_ENCODER.encode({name: value})[1:-1] + b"," for name, value in fields.items() if value]
        records = self._records(wanted.app, file, needles)
        for number in numbers if records else ():
            record = records[number - file.first] if number - file.first < len(records) else b""
            if all(needle in record for needle in needles):
                with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):  # a power cut may have torn it
                    if (line := _DECODER.decode(record)).time >= wanted.since:
                        yield number, len(record), line

    def _records(self, app: str, file: _File, needles: Sequence[bytes] = ()) -> list[bytes]:
        try:
            data = self._path(app, file).read_bytes()
        except FileNotFoundError:
            return []
        return data.split(b"\n")[:-1] if all(needle in data for needle in needles) else []

    def _drop_oldest(self, app: str) -> None:
        log = self._logs[app]
        file = log.files.popleft()
        log.size, self.size = log.size - file.size, self.size - file.size
        self._path(app, file).unlink(missing_ok=True)

    def _path(self, app: str, file: _File) -> Path:
        return self._folder / app / f"{file.first:012}.jsonl"
