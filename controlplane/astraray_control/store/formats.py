"""The format key: what it may say, and how it fences servers off from a store that is being rewritten.

It holds the number of the format, or the name of the work in progress. Each write of a server compares its value, so
whoever changes it has the store alone from that revision on.
"""

import secrets
from typing import Any

from pyetcd import etcdrpc as rpc

from astraray.errors import InvalidInput
from astraray_control.store.state import FORMAT

RESTORING, MIGRATING = "restoring", "migrating"
_REMEDIES = {RESTORING: "astraray admin restore", MIGRATING: "astraray admin migrate"}


class Superseded(Exception):
    """The store is no longer the one that this server opened. All that it remembers of it is void."""


def holds(key: str, value: bytes) -> Any:
    """A compare that fails, too, if the key is gone."""
    return rpc.Compare(key=key.encode(), target=rpc.Compare.VALUE, result=rpc.Compare.EQUAL, value=value)


def new_mark(work: str) -> bytes:
    """Each run has its own, so a later run fences off an earlier one that is still going."""
    return f"{work} {secrets.token_hex(8)}".encode()


def work_in(value: bytes) -> str:
    word = value.partition(b" ")[0].decode(errors="replace")
    return word if word in _REMEDIES else ""


def describe_work(work: str) -> str:
    return f"etcd is {work}; if `{_REMEDIES[work]}` is not running, it was interrupted: run it again"


def number_in(value: bytes) -> int:
    if work := work_in(value):
        raise InvalidInput(describe_work(work))
    if not (value.isdigit() and len(value) < 10):
        raise InvalidInput(f"etcd's format key holds {value[:40].decode(errors='replace')!r}, which no release wrote")
    return int(value)


def refuse_newer(found: int, known: int, holder: str = "etcd") -> None:
    if found > known:
        raise InvalidInput(f"{holder} holds format {found}, and this release reads format {known}; upgrade AstraRay")


def check_format(value: bytes) -> None:
    refuse_newer(found := number_in(value), FORMAT)
    if found < FORMAT:
        raise InvalidInput(
            f"etcd holds format {found}, and this release reads format {FORMAT}; "
            "run `astraray admin backup FILE`, then `astraray admin migrate`"
        )
