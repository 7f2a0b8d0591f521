"""What a caller gets back: a value, with the story of its request."""

from typing import Any

from msgspec import Struct

from astraray.errors import AstraRayError


class Reply(Struct, frozen=True):
    """A value, with how it came about."""

    value: Any
    content_type: str
    request_id: str
    cluster: str
    attempts: int
    queued: float = 0
    """Seconds from the call to the start of the attempt that answered, so earlier attempts count too."""
    running: float = 0
    """Seconds that this attempt ran."""


class Result(Struct, frozen=True):
    """One item of a `map`: a value, or else an error. The other fields are as in a `Reply`."""

    key: Any
    value: Any = None
    error: AstraRayError | None = None
    request_id: str = ""
    cluster: str = ""
    attempts: int = 0
    queued: float = 0
    running: float = 0


Story = Reply | Result | AstraRayError


def story_of(it: Story) -> dict[str, Any]:
    return {name: getattr(it, name) for name in ("request_id", "cluster", "attempts", "queued", "running")}


def tell(it: Story) -> str:
    """Put a request's story in one line."""
    if not it.attempts:
        return f"request {it.request_id}: no cluster ran it"
    attempts = f"{it.attempts} attempt{'s' * (it.attempts > 1)}"
    return f"request {it.request_id}: {it.cluster}, {attempts}, queued {it.queued:.3f} s, running {it.running:.3f} s"
