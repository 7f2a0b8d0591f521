"""One claim's output. Bytes go in, and masked, harmless lines wait to be sent. It does no I/O."""

import re
import time
from collections import Counter, deque
from collections.abc import Callable

from astraray.logs import harmless, without_styles
from astraray.masking import Mask
from astraray_agent.inside.printing import HEADER, MAX_RECORD, STREAMS
from astraray_proto.logs_pb2 import LogLine

RATE, BURST = 128 * 2**10, 2**20
"""Bytes a second, and at once. A line counts as its record and `_LINE_COST` more."""
MAX_WAITING = 2**20
_LINE_COST = 64
_REQUEST_IN_HEADER = re.compile(rb"\x1e[\w.]{1,20}\x1f[^\x1f\n]{0,200}\x1f([!-~]{1,128})\x1f")
_REQUESTS_COUNTED = 16
_TAIL_BYTES, _TAIL_LINES = 4000, 30


class Journal:
    def __init__(
        self,
        claim: str,
        mask: Mask,
        on_news: Callable[["Journal"], None] = lambda _: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.claim = claim
        self._mask, self._on_news, self._clock = mask, on_news, clock
        self._unfinished = b""
        self._recent = b""
        self._allowance, self._allowed_at = float(BURST), clock()
        self._waiting: deque[LogLine] = deque()
        self._waiting_bytes = 0
        self._dropped: Counter[bytes] = Counter()
        self._drops_told_at = clock()

    @property
    def has_news(self) -> bool:
        return bool(self._waiting or self._dropped)

    def feed(self, data: bytes) -> None:
        if len(self._unfinished) >= MAX_RECORD:  # the rest of a line that is too long
            data = data[end:] if (end := data.find(b"\n")) >= 0 else b""
        whole, newline, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        if newline:
            self._take(whole)

    def end_line(self) -> None:
        """Stop waiting for the rest of a line."""
        if self._unfinished:
            self.feed(b"\n")

    def note(self, text: str) -> None:
        """Add the fleet's own words, even over the rate."""
        for line in text.splitlines()[-_TAIL_LINES:]:
            if self._waiting_bytes < 2 * MAX_WAITING:
                self._add(LogLine(time=time.time(), stream="fleet", text=self._clean(line)))
            else:
                self._dropped[b""] += 1
        self._on_news(self)

    def tail(self) -> str:
        """The last lines, whether they were dropped or not."""
        self.end_line()
        lines = [line for record in self._recent.split(b"\n")[1:][-_TAIL_LINES:] for line in self._parse(record)]
        return "\n".join(line.text for line in lines if line.stream != "fleet").strip()[-_TAIL_BYTES:]

    def next_batch(self, max_bytes: int) -> list[LogLine]:
        """Take the oldest lines. A count of dropped ones joins them once a second."""
        if self._dropped and self._clock() >= self._drops_told_at + 1:
            self._tell_drops()
        batch, floor = [], self._waiting_bytes - max_bytes
        while self._waiting and self._waiting_bytes > floor:
            batch.append(self._waiting.popleft())
            self._waiting_bytes -= batch[-1].ByteSize() + _LINE_COST
        return batch

    def _take(self, lines: bytes) -> None:
        self._recent = b"\n".join((self._recent, lines))[-4 * _TAIL_BYTES :]
        now = self._clock()
        self._allowance, self._allowed_at = min(BURST, self._allowance + RATE * (now - self._allowed_at)), now
        start = 0
        while start <= len(lines) and self._allowance > 0 and self._waiting_bytes < MAX_WAITING:
            end = found if (found := lines.find(b"\n", start)) >= 0 else len(lines)
            self._allowance -= end - start + _LINE_COST
            for line in self._parse(lines[start:end]):
                self._add(line)
            start = end + 1
        if start <= len(lines):
            self._drop(lines[start:])
        self._on_news(self)

    def _drop(self, lines: bytes) -> None:
        """A flood is counted without a loop over its lines."""
        left = lines.count(b"\n") + 1
        for request, count in Counter(_REQUEST_IN_HEADER.findall(lines)).items():
            if request in self._dropped or len(self._dropped) < _REQUESTS_COUNTED:
                self._dropped[request] += min(count, left)
                left -= min(count, left)
        self._dropped[b""] += left

    def _tell_drops(self) -> None:
        for request, count in (+self._dropped).items():
            text = f"{count:,} line{'s were' if count > 1 else ' was'} dropped: more was printed than could be kept"
            id = self._mask(request.decode())
            self._add(LogLine(time=time.time(), stream="fleet", request_id=id, text=text, dropped=count))
        self._dropped.clear()
        self._drops_told_at = self._clock()

    def _parse(self, record: bytes) -> list[LogLine]:
        """What comes before a header is raw output that had no newline."""
        header, lines = HEADER.search(record), []
        if not header or header.start():
            raw = record[: header.start()] if header else record
            lines.append(LogLine(time=time.time(), stream="raw", text=self._text(raw)))
        if header:
            kind, when, source, request = header.groups()
            line = LogLine(time=float(when), stream=STREAMS[kind], source=self._text(source))
            line.request_id, line.text = request.decode(), self._text(record[header.end() :])
            lines.append(line)
        return lines

    def _text(self, data: bytes) -> str:
        return self._clean(data.decode(errors="backslashreplace"))

    def _clean(self, text: str) -> str:
        """Of a line that redraws itself, such as a progress bar, this keeps the last state."""
        text = self._mask(without_styles(self._mask(text)))
        return harmless(text.rstrip("\r").rpartition("\r")[2])

    def _add(self, line: LogLine) -> None:
        for earlier in reversed(self._waiting) if line.stream != "raw" else ():
            if earlier.stream != "raw":
                break
            earlier.time = min(earlier.time, line.time)  # all that a raw line has is the time of its reading
        self._waiting.append(line)
        self._waiting_bytes += line.ByteSize() + _LINE_COST
