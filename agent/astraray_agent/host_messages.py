"""What an agent and its host say to each other, as frames of `astraray.links`.

The host has no msgspec, so it reads and writes these as plain maps.
"""

from typing import Any

import msgspec

from astraray.links import Message


class Load(Message, frozen=True):
    """The agent's first frame: join Ray, and load the entry point."""

    entrypoint: str
    warmup: str
    concurrency: int


class Run(Message, frozen=True):
    """Run the packed value in the body. The host answers each with exactly one `Done` or `Raised`."""

    call: int
    request_id: str
    attempt: int
    deadline: float
    traceparent: str = ""
    tracestate: str = ""


class Cancel(Message, frozen=True):
    """Nobody waits for this call any more. The answer to its `Run` still comes, once the work has really stopped."""

    call: int


class Loaded(Message, frozen=True):
    pass


class LoadFailed(Message, frozen=True):
    """`lost` says that a member of the cluster failed under the load, so the app is not to blame."""

    cause: str
    lost: bool = False


class Done(Message, frozen=True):
    """The body is the packed reply."""

    call: int
    content_type: str = ""


class Raised(Message, frozen=True):
    """`error` is an `AstraRayError.to_dict()`. `stale` says that an actor died, so the app must be loaded again."""

    call: int
    error: dict[str, Any]
    stale: bool = False


class Beat(Message, frozen=True):
    """Sent four times a second, after asking Ray: the claims whose Ray nodes are alive, the head's included."""

    claims: list[str] = []


FromHost = Loaded | LoadFailed | Done | Raised | Beat
FROM_HOST: "msgspec.msgpack.Decoder[FromHost]" = msgspec.msgpack.Decoder(FromHost)
