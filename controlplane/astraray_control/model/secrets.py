"""Secrets, in the root store. Each value that one has had is an edition, with a key of its own."""

import hashlib
from typing import Self

from msgspec.structs import replace

from astraray_control.store.state import Entity, Event

SHARED = "_shared"
"""Stands in an id where the app's name would. No app can be called that."""


def secret_id(app: str, name: str) -> str:
    return f"{app or SHARED}/{name}"


class Secret(Entity, frozen=True, omit_defaults=True):
    """Its id is `APP/NAME/EDITION`."""

    kind, reborn = "secrets", True

    app: str
    """Empty if it is shared."""
    name: str
    edition: int
    at: str
    by: str
    sha256: str
    """Of `sealed`, so that events vouch for it without holding it."""
    sealed: bytes = b""

    @property
    def id(self) -> str:
        return f"{self.group()}/{self.edition}"

    def group(self) -> str:
        return secret_id(self.app, self.name)

    def as_recorded(self) -> Self:
        sha256 = hashlib.sha256(self.sealed).hexdigest()
        return replace(self, sealed=b"", sha256=self.sha256 if self.sha256 == sha256 else "")


class SecretSet(Event, frozen=True):
    entity, creates = Secret, True

    secret: Secret

    def apply(self, old: Secret | None) -> Secret:
        return self.secret

    def as_recorded(self) -> Self:
        return replace(self, secret=self.secret.as_recorded())


class SecretRemoved(Event, frozen=True):
    entity = Secret

    def apply(self, secret: Secret) -> None:
        return None
