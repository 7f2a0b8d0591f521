"""A server serves one store for as long as that stays the same store, and starts afresh when it does not.

After a restore or a migration its mirrors, indexes, leases and streams are all void. Building them again is the path
that every start takes, so there is no second one to get wrong.
"""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path

from astraray.errors import InvalidInput, Unavailable
from astraray.folders import write_private
from astraray_control.ledger import Ledger
from astraray_control.store.etcd import Etcd
from astraray_control.store.formats import Superseded, check_format, describe_work, work_in
from astraray_control.store.state import FORMAT_KEY

log = logging.getLogger(__name__)


class Tenure:
    def __init__(self, state: Path) -> None:
        self._state = state
        self._served = False

    async def keep(self, serve: Callable[["Tenure"], Awaitable[None]]) -> None:
        while True:
            try:
                await serve(self)
            except* Superseded:
                log.warning("etcd was emptied, restored or migrated; opening it again. Running apps keep serving")

    async def await_stores(self, ledger: Ledger) -> None:
        """Return once each etcd holds a whole store of our format, or may be given a new one."""
        for client, note in self._notes(ledger).items():
            for tries in itertools.count():
                if not (obstacle := await self._obstacle(client, note)):
                    break
                if tries % 100 == 10:
                    log.warning("waiting: %s", obstacle)
                await asyncio.sleep(0.1)

    def begin(self, ledger: Ledger) -> None:
        self._served = True
        for note in self._notes(ledger).values():
            if not note.exists():
                write_private(note, b"While this file exists, the server does not found a fleet in an empty etcd.\n")

    def _notes(self, ledger: Ledger) -> dict[Etcd, Path]:
        return {ledger.pool.etcd: self._state / "pool" / "founded", ledger.etcd: self._state / "founded"}

    async def _obstacle(self, client: Etcd, note: Path) -> str:
        try:
            found, _ = await client.get(FORMAT_KEY)
        except Unavailable as error:
            return str(error)
        if found and (work := work_in(found.value)):
            return describe_work(work)
        if found:
            check_format(found.value)
        elif note.exists():  # a new, empty fleet would tell every node to stop what it runs
            empty = (
                "etcd is empty, but this server has served a fleet; bring that back with `astraray admin restore "
                f"FILE`, or remove {note} to start again with no apps"
            )
            if self._served:
                return empty
            raise InvalidInput(empty)
        return ""
