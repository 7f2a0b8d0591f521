"""What makes a certificate or a ticket revocable.

Each names a grant: a subject (a member or a token) and a number. Renewal keeps the grant, and joining afresh gives a
higher number. To revoke is to void a subject's grants up to a number, so one small record covers every certificate or
ticket that the subject ever had, and none that it gets later.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from astraray.errors import Unauthenticated

_SUFFIX = ".grant.astraray"
_MOST_LEARNT = 100_000


class Grant(NamedTuple):
    subject: str = ""
    """Empty for what cannot be revoked: a server's certificate, which it signs for itself."""
    number: int = 0

    @classmethod
    def of_token(cls, sha256: str) -> "Grant":
        return cls(f"{sha256[:16]}.token")

    @classmethod
    def among(cls, names: Iterable[str]) -> "Grant":
        """Find it among the names of a certificate that TLS has verified."""
        for name in names:
            if name.endswith(_SUFFIX):
                number, _, subject = name.removesuffix(_SUFFIX).partition(".")
                return cls(subject, int(number))
        return cls()

    @property
    def certified_name(self) -> str:
        return f"{self.number}.{self.subject}{_SUFFIX}"


class Revocations:
    """The void grants that this process knows of, and the connections to end when theirs join them."""

    def __init__(self) -> None:
        self._void: dict[str, int] = {}
        self._inside: dict[str, dict[Callable[[], object], int]] = {}

    def voids(self, grant: Grant) -> bool:
        return self._void.get(grant.subject, -1) >= grant.number

    def check(self, grant: Grant) -> None:
        if self.voids(grant):
            raise revoked(grant)

    def count(self, grant: Grant) -> int:
        """How many connections its subject has."""
        return len(self._inside.get(grant.subject, ()))

    @contextlib.contextmanager
    def admitting(self, grant: Grant, end: Callable[[], object]) -> Iterator[None]:
        """Call `end` if the grant is revoked before the context is left."""
        self.check(grant)
        inside = self._inside.setdefault(grant.subject, {})
        inside[end] = grant.number
        try:
            yield
        finally:
            del inside[end]
            if not inside:
                del self._inside[grant.subject]

    def void(self, grant: Grant) -> None:
        self._void[grant.subject] = max(grant.number, self._void.pop(grant.subject, 0))
        self.expel(grant)

    def expel(self, grant: Grant) -> None:
        for end, number in list(self._inside.get(grant.subject, {}).items()):
            if number <= grant.number:
                end()

    def forget(self, subject: str) -> None:
        self._void.pop(subject, None)

    def learn(self, revoked: Mapping[str, int]) -> None:
        """Take what a server tells. Nothing is unlearnt, so one that lags lets nobody back in."""
        for subject, number in revoked.items():
            self.void(Grant(subject, number))
        for subject in list(itertools.islice(self._void, max(len(self._void) - _MOST_LEARNT, 0))):
            self.forget(subject)


def revoked(grant: Grant) -> Unauthenticated:
    name, _, kind = grant.subject.rpartition(".")
    if kind == "token":
        return Unauthenticated("this token was revoked")
    return Unauthenticated(f"the certificate of {name} was revoked; to join again, start it with a new join token")
