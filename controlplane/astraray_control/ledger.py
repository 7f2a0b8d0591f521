"""A server's hold on the stores: their mirrored state, and the means to change it."""

import hashlib
import time
from collections.abc import Mapping

from astraray.credentials import token_hash
from astraray.errors import InvalidInput
from astraray_control.model.fleet import Origin, Role, StoreCreated, TokenCreated
from astraray_control.model.stores import ORIGIN, World
from astraray_control.store import etcd
from astraray_control.store.commits import Store
from astraray_control.store.mirror import Mirror
from astraray_control.store.state import FORMAT, FORMAT_KEY, Change, Draft


class Ledger:
    def __init__(self, client: etcd.Etcd) -> None:
        self.etcd = client
        self.world = World()
        self.mirror = Mirror(client, [self.world.root, self.world.pool])
        self.root = Store(client, self.mirror, self.world.root)
        self.pool = Store(client, self.mirror, self.world.pool)

    async def open(self, ca: bytes, tokens: Mapping[Role, str], by: str) -> None:
        """Found the fleet in an empty etcd, or check that the one there is ours. The mirror must be running."""
        fingerprint = hashlib.sha256(ca).hexdigest()
        while (found := (await self.etcd.get(FORMAT_KEY))[0]) is None:
            # Agents that outlived a wiped etcd must take its new revisions as newer, hence the clock.
            changes = [Change(ORIGIN, StoreCreated(int(time.time()), fingerprint), "the fleet was founded")]
            changes += [
                Change(role, TokenCreated(role, role, token_hash(token)), "the fleet was founded")
                for role, token in tokens.items()
            ]
            draft = Draft(World().root)
            draft.add(changes)
            founded = await self.root.write(draft, by, also=[etcd.put(FORMAT_KEY, str(FORMAT).encode())])
            if not founded and (await self.etcd.get(FORMAT_KEY))[0] is None:
                raise InvalidInput(f"etcd holds a fleet's keys but no {FORMAT_KEY}; restore it")
        if found.value != str(FORMAT).encode():
            written = found.value[:20].decode(errors="replace")
            raise InvalidInput(f"etcd holds format {written}, and this release reads format {FORMAT}; upgrade AstraRay")
        await self.mirror.reach(found.mod_revision)
        if ORIGIN not in self.world.root[Origin]:
            raise InvalidInput(f"etcd holds a fleet's keys but no {self.world.root.key(Origin, ORIGIN)}; restore it")
        if self.world.root[Origin][ORIGIN].ca != fingerprint:
            raise InvalidInput(
                "etcd holds a fleet with another CA; give this server a copy of that fleet's keys folder"
            )
