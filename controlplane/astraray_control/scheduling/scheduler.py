"""The shell around a pool's decisions: which server schedules which app, and the loop that does it."""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections.abc import Iterable
from random import Random
from typing import Any

import msgspec

from astraray.errors import AstraRayError
from astraray.links import TICK
from astraray_control.ledger import Ledger
from astraray_control.model.apps import App, app_topic
from astraray_control.model.clusters import ClaimPlaced
from astraray_control.model.fleet import Owner, Seat
from astraray_control.news import Newsroom
from astraray_control.presence import Presence
from astraray_control.scheduling.plan import Plan, plan
from astraray_control.scheduling.scene import Scene
from astraray_control.scheduling.summaries import summarize
from astraray_control.scheduling.verdicts import judge
from astraray_control.store import etcd
from astraray_control.store.state import Step

log = logging.getLogger(__name__)


def owner_of(app: str, servers: Iterable[str]) -> str | None:
    """Rendezvous hashing: a server that comes or goes moves only its own share of the apps."""
    return max(servers, key=lambda server: hashlib.sha256(f"{server}/{app}".encode()).digest(), default=None)


def _claims_in(steps: Iterable[Step]) -> int:
    return sum(type(change.event) is ClaimPlaced for step in steps for change in step)


class Schedulers:
    def __init__(self, ledger: Ledger, presence: Presence, news: Newsroom) -> None:
        self._ledger = ledger
        self._presence = presence
        self._news = news
        self._by = f"scheduler@{presence.me.name}"
        self._rng = Random()
        # The schedulers of one process take turns, since they could only lose to each other.
        self._turn = asyncio.Lock()
        self.tried = self.lost = 0
        """Claims, since this server started."""

    async def run(self) -> None:
        world, mirror = self._ledger.world, self._ledger.pool.mirror
        running: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._disown_removed_apps())
            with mirror.watching(App.kind, Seat.kind) as changed:
                while True:
                    await mirror.next(changed)
                    mine = {app for app in world.root[App] if owner_of(app, world.pool[Seat]) == self._presence.me.name}
                    for app in running.keys() - mine:
                        running.pop(app).cancel()
                        self._news.own_summaries.pop(app, None)
                    for app in mine - running.keys():
                        running[app] = tasks.create_task(self._keep_scheduling(app))

    async def _disown_removed_apps(self) -> None:
        store, world = self._ledger.pool, self._ledger.world
        with store.mirror.watching(App.kind, Owner.kind) as changed:
            while True:
                removed = [
                    (world.pool.key(Owner, app), world.pool.revision(Owner, app))
                    for app, owner in world.pool[Owner].items()
                    if owner.server == self._presence.me.name and app not in world.root[App]
                ]
                with contextlib.suppress(AstraRayError):
                    for key, revision in removed:
                        await store.etcd.transact([etcd.unchanged(key, revision)], [etcd.delete(key)])
                await store.mirror.next(changed, 1 if removed else None)

    async def _keep_scheduling(self, app: str) -> None:
        while True:
            try:
                await self._schedule(app, await self._own(app))
            except AstraRayError as error:
                log.warning("cannot schedule %s: %s", app, error)
            except Exception:  # one app's trouble must not stop the others' schedulers
                log.exception("the scheduler of %s failed", app)
            await asyncio.sleep(1)

    async def _own(self, app: str) -> int:
        """Write the owner key and wait to see it.

        From then on no transaction of an earlier owner can commit, nor one of ours whose answer never came, and the
        mirror shows all those that did.
        """
        store = self._ledger.pool
        key, value = store.state.key(Owner, app), msgspec.json.encode(Owner(self._presence.me.name))
        _, revision = await store.etcd.transact([], [etcd.put(key, value, self._presence.in_pool.id)])
        await store.mirror.reach(revision)
        return revision

    async def _schedule(self, name: str, owned: int) -> None:
        """Work for as long as the owner key is the one that we wrote."""
        ledger, world = self._ledger, self._ledger.world
        guards: list[Any] = [etcd.unchanged(world.pool.key(Owner, name), owned)]
        upcoming = Plan()
        with ledger.mirror.watching(app_topic(name)) as changed:
            while True:
                await ledger.pool.mirror.next(changed, 0.001 if upcoming.steps else 0.01 if upcoming.more else TICK)
                async with self._turn:
                    app = world.root[App].get(name)
                    if app is None or world.pool.revision(Owner, name) != owned:
                        return
                    seats = sorted({*world.pool[Seat], self._presence.me.name})
                    turf = seats.index(self._presence.me.name), len(seats)
                    scene = Scene(world, app, self._news.silent(), time.time(), turf)
                    # Without this, a version that has failed would be placed again before it is rolled back.
                    verdict = judge(scene) if self._presence.in_root.healthy else []
                    if not verdict:
                        upcoming = plan(scene, self._rng)
                        self._news.publish(summarize(scene, upcoming, with_room=len(self._news.pools(app)) > 1))
                        lost = await ledger.pool.commit(upcoming.steps, self._by, guards)
                        self.tried, self.lost = self.tried + _claims_in(upcoming.steps), self.lost + _claims_in(lost)
                if verdict and world.root[App].get(name) is app:
                    await ledger.root.commit([verdict], self._by)
