"""Requests and replies as msgpack, in which they cross the fleet, and as JSON, in which people write them."""

from __future__ import annotations

import base64
import json
from typing import Any

import msgpack

from astraray.errors import InvalidInput, TooLarge

MAX_VALUE = 100 * 2**20
MAX_PACKED = MAX_VALUE + 5  # msgpack's header for bytes
MAX_JSON = MAX_VALUE * 4 // 3 + 2**20  # bytes grow by a third in base64
LIMIT = f"the limit is 100 MiB ({MAX_VALUE:,} bytes)"
_BIG_INT = 1


def keep_buffers() -> None:
    """Make this process reuse the memory of large values, whose page faults cost more than all their copies.

    glibc gives back every large block, up to the size of the largest that it has seen freed.
    """
    bytes(2**23)


def pack(value: Any) -> bytes:
    if type(value) is bytes and len(value) <= MAX_VALUE:  # msgpack would set up a buffer, and copy it twice
        return b"\xc6" + len(value).to_bytes(4, "big") + value
    try:
        packed: bytes = msgpack.packb(value, default=_packable)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"the value cannot be sent: {error}") from None
    if len(packed) > MAX_PACKED:
        raise TooLarge(f"the value is {len(packed) - 5:,} bytes; {LIMIT}")
    return packed


def unpack(packed: bytes | memoryview) -> Any:
    try:
        return msgpack.unpackb(packed, strict_map_key=False, ext_hook=lambda _, digits: int(digits))
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"the value is not one that JSON could hold: {error}") from None


def from_json(text: str | bytes) -> Any:
    """Parse JSON in which `{"$bytes": BASE64}` stands for bytes."""
    try:
        return json.loads(text, object_hook=_bytes_from_json)
    except RecursionError:
        raise InvalidInput("the JSON is nested too deeply; the limit is 500 levels") from None
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"not valid JSON: {error}") from None


def to_json(value: Any) -> str:
    try:
        return json.dumps(value, default=_bytes_to_json, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"the value cannot be written as JSON: {error}") from None


def _packable(value: Any) -> Any:
    if isinstance(value, int):  # JSON has no 64-bit limit
        return msgpack.ExtType(_BIG_INT, str(value).encode())
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's arrays and scalars
        return value.tolist()
    raise TypeError(f"{type(value).__name__} is neither bytes nor anything that JSON can hold")


def _bytes_from_json(fields: dict[str, Any]) -> Any:
    if len(fields) == 1 and "$bytes" in fields:
        return base64.b64decode(fields["$bytes"], validate=True)
    return fields


def _bytes_to_json(value: bytes) -> dict[str, str]:
    return {"$bytes": base64.b64encode(value).decode()}
