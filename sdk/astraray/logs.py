"""Reading an app's output, and what a line of it may hold."""

import asyncio
import math
import re
import time
from collections.abc import AsyncGenerator

from msgspec import Struct

from astraray.control import Control
from astraray.errors import InvalidInput
from astraray_proto import logs_pb2 as pb
from astraray_proto.logs_pb2_grpc import LogsStub

DEFAULT_TAIL, MAX_TAIL = 100, 10_000
MAX_LINE = 8192
"""Characters."""
_STYLE = re.compile(r"\x1b\[[0-9;:?]{0,64}[A-Za-z]")
_STEERING = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_POLL_SECONDS = 0.5
_SERVERS_PER_POLL = 20


class LogLine(Struct, frozen=True):
    """`logs.proto` explains the fields."""

    time: float
    version: int = 0
    cluster: str = ""
    claim: str = ""
    node: str = ""
    source: str = ""
    stream: str = "fleet"
    request_id: str = ""
    text: str = ""
    dropped: int = 0


def without_styles(text: str) -> str:
    """Take out a terminal's colours and cursor movements."""
    return _STYLE.sub("", text) if "\x1b" in text else text


def harmless(text: str, limit: int = MAX_LINE) -> str:
    """Spell out whatever could steer a terminal or pass for another line, and cut the text to the limit."""
    if not text.isprintable():
        text = _STEERING.sub(lambda found: ascii(found[0])[1:-1], text[: limit + 1])
    return text if len(text) <= limit else f"{text[: limit - 6]} [cut]"


def query(
    app: str, version: int | None, cluster: str | None, request_id: str | None, since: float | None, tail: int | None
) -> pb.ReadLogsRequest:
    if tail is None:
        tail = MAX_TAIL if request_id or since is not None else DEFAULT_TAIL
    if not 0 <= tail <= MAX_TAIL:
        raise InvalidInput(f"the tail is a number of lines from 0 to {MAX_TAIL:,}, not {tail}")
    if version is not None and not 0 < version < 2**32:
        raise InvalidInput(f"versions are counted from 1, so there is no version {version}")
    if since is not None and not math.isfinite(since):
        raise InvalidInput(f"`since` is a time in seconds since 1970, not {since}")
    for name in filter(None, (cluster, request_id)):
        if not (name.isascii() and len(name) <= 128):
            raise InvalidInput(f"{name[:40]!a} is neither a cluster nor a request's id")
    return pb.ReadLogsRequest(
        app=app, version=version or 0, cluster=cluster or "", request_id=request_id or "", since=since or 0, tail=tail
    )


async def read(control: Control, request: pb.ReadLogsRequest, follow: bool) -> AsyncGenerator[LogLine]:
    """A follower asks when it is ready for more, so a slow one costs the servers nothing."""
    missing: set[str] = set()
    while True:
        following = request.HasField("cursor")
        page: pb.LogPage = await control.ask("ReadLogs", request, stub=LogsStub, patient=following)
        first = page.lines[0].time if page.lines else time.time()
        for server in sorted(set(page.missing) - missing):
            yield LogLine(first, text=f"the server {server} does not answer, so the lines that it holds are missing")
        if page.more and not following and request.tail > len(page.lines):
            yield LogLine(first, text="earlier lines are left out, since these are as much as one reply holds")
        for line in page.lines:
            yield LogLine(*(getattr(line, field) for field in LogLine.__struct_fields__))
        if not follow:
            return
        missing = set(page.missing)
        request.cursor.CopyFrom(page.cursor)
        if not (page.more and following):
            await asyncio.sleep(_POLL_SECONDS * max(1, len(page.cursor.positions) / _SERVERS_PER_POLL))
