"""How the failures of every kind of source are told."""

from importlib import import_module
from typing import Any

from astraray.errors import AstraRayError, Unavailable
from astraray.models.addresses import Address


def failure(address: Address, status: int | None, cause: str, on_refusal: str = "") -> AstraRayError:
    """The error for an HTTP status, or for no answer at all."""
    if status is None:
        return Unavailable(address.describe(f"cannot reach the source: {cause}"))
    answer = f"the source answered {status} {cause}".strip()
    if status >= 500 or status in (408, 429):
        return Unavailable(address.describe(answer))
    advice = {401: on_refusal, 403: on_refusal, 404: "nothing is there", 412: "it changed meanwhile, so try again"}
    return address.refusal(": ".join(filter(None, [answer, advice.get(status)])))


def library(address: Address, module: str, requirement: str) -> Any:
    """Load a source's library. Each takes up to a second, so none loads until a model needs it."""
    try:
        return import_module(module)
    except ImportError:
        raise address.refusal(f"{address.scheme}:// needs a package: pip install '{requirement}'") from None
