"""Turns what an entry point returned into the body of a reply."""

from __future__ import annotations

from typing import Any

import ray

from astraray import values
from astraray.context import Response
from astraray.errors import AppError, InvalidInput, ReplyTooLarge, TooLarge
from astraray_agent.inside import work
from astraray_agent.inside.failures import Verdict

MAX_CONTENT_TYPE = 256


class Unresolved(Exception):
    """The value holds object references."""


def pack(value: Any) -> tuple[bytes, str]:
    """Return the body and the content type. References are looked for only on failure, so most values pay nothing."""
    body, content_type = (value.body, value.content_type) if isinstance(value, Response) else (value, "")
    if content_type != "" and not _is_header(content_type):
        raise _unsendable(f"{content_type!a:.100} is not a content type")
    try:
        return values.pack(body), content_type
    except TooLarge as error:
        raise Verdict(ReplyTooLarge(error.message.replace("the value", "the reply", 1)).to_dict()) from None
    except InvalidInput as error:
        if _holds_refs(body):
            raise Unresolved from None
        raise _unsendable(error.message.removeprefix("the value cannot be sent: ")) from None


def resolve_and_pack(value: Any) -> tuple[bytes, str]:
    """Like `pack`, but wait for references, and for those in their results."""
    while True:
        if not isinstance(value, ray.ObjectRef):
            try:
                return pack(value)
            except Unresolved:
                pass
        value = resolve_once(value)


def resolve_once(value: Any) -> Any:
    refs = work.find_refs(value)
    work.note_submission(refs)
    return _replace(value, dict(zip(refs, ray.get(refs), strict=True)))


def _replace(value: Any, results: dict[Any, Any]) -> Any:
    if isinstance(value, ray.ObjectRef):
        return results[value]
    if isinstance(value, Response):
        return Response(_replace(value.body, results), value.content_type)
    if isinstance(value, dict):
        return {key: _replace(item, results) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_replace(item, results) for item in value]
    return value


def _holds_refs(value: Any) -> bool:
    try:
        return bool(work.find_refs(value))
    except RecursionError:
        return False


def _is_header(text: Any) -> bool:
    return isinstance(text, str) and len(text) <= MAX_CONTENT_TYPE and text.isascii() and text.isprintable()


def _unsendable(why: str) -> Verdict:
    return Verdict(AppError(f"the entry point's reply cannot be sent: {why}", type="TypeError").to_dict())
