"""Values in the form in which the page shows them. No I/O."""

import base64
import re
from typing import Any

import msgspec

from astraray import values
from astraray.errors import InvalidInput
from astraray.replies import Reply

MAX_TEXT = 200_000
_FETCHING = re.compile(r"fetching the (?P<what>[^:]+)(?:: (?P<percent>\d+) % at (?P<how>.*))?")
_PICTURES = {b"\x89PNG\r\n": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif"}
"""By their first bytes, whatever the app calls them. SVG is left out: it can hold scripts."""


def with_transfers(app: dict[str, Any]) -> dict[str, Any]:
    """Add a `transfer` to each member whose agent says that it is fetching something."""
    for cluster in app["clusters"]:
        for member in cluster["members"]:
            if told := _FETCHING.fullmatch(member["detail"]):
                member["transfer"] = {**told.groupdict(""), "percent": int(told["percent"] or 0)}
    return app


def reply(answer: Reply) -> dict[str, Any]:
    """The request's story, the value as `text` or a `picture` if it can be seen, and all of it as a `file`."""
    story = msgspec.structs.asdict(answer)
    value, text, picture = story.pop("value"), "", ""
    if isinstance(value, bytes):
        picture = next((kind for start, kind in _PICTURES.items() if value.startswith(start)), "")
        text, suffix, whole = _as_text(value), picture.partition("/")[2] or "bin", value
    else:
        text, suffix = (value, "txt") if isinstance(value, str) else (_as_json(value), "json")
        whole = text.encode(errors="replace")
    shown = {"text": text[:MAX_TEXT], "cut": len(text) > MAX_TEXT, "picture": picture}
    return {**story, **shown, "size": len(whole), "suffix": suffix, "file": base64.b64encode(whole).decode()}


def _as_text(data: bytes) -> str:
    try:
        return "" if b"\0" in data else data.decode()
    except UnicodeDecodeError:
        return ""


def _as_json(value: Any) -> str:
    """As text, because the browser would round a large integer."""
    try:
        return msgspec.json.format(values.to_json(value), indent=2)
    except InvalidInput:  # NaN, say
        return repr(value)
