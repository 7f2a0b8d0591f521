"""Which figures a server speaks for. All servers know the same, and a sum over them must count it once.

A server that has lost etcd speaks for nothing: its copy is stale, and others may have taken its part.
"""

from astraray_control.model.apps import App
from astraray_control.model.fleet import Owner, Seat, Server
from astraray_control.model.stores import World
from astraray_control.presence import Presence
from astraray_control.scheduling.scheduler import owner_of


class Spokesman:
    def __init__(self, world: World, presence: Presence) -> None:
        self._world, self._presence, self._me = world, presence, presence.me.name

    @property
    def for_pool(self) -> bool:
        """Of a pool's servers, the first by name does."""
        return self._presence.in_pool.healthy and self._me == min(self._world.pool[Seat], default="")

    def schedules(self, app: str) -> bool:
        owner = self._world.pool[Owner].get(app)
        ours = owner is not None and owner.server == self._me
        return ours and app in self._world.root[App] and self._presence.in_pool.healthy

    def scheduled(self) -> list[str]:
        """The apps for whose part in this pool it speaks."""
        return list(filter(self.schedules, self._world.root[App]))

    def stewarded(self) -> list[App]:
        """The apps for which it speaks as a whole."""
        root = self._world.root
        apps = root[App].values() if self._presence.in_root.healthy else ()
        return [app for app in apps if owner_of(app.name, root[Server]) == self._me]
