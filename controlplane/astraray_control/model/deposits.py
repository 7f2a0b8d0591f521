"""Artifacts that were `put`, in the root store. No version names them, so each says how long it is to be kept."""

from astraray_control.store.state import Entity, Event


class Deposit(Entity, frozen=True):
    kind, reborn = "deposits", True

    artifact: str
    until: int
    """In seconds since 1970."""


class Deposited(Event, frozen=True):
    entity, creates = Deposit, True

    artifact: str
    until: int

    def apply(self, old: Deposit | None) -> Deposit:
        return Deposit(self.artifact, self.until)


class DepositExpired(Event, frozen=True):
    entity = Deposit

    def apply(self, deposit: Deposit) -> None:
        return None
