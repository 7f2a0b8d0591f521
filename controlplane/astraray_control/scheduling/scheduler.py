"""The shell around the decisions: which server schedules which app, and the loop that does it."""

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
from astraray_control.model.fleet import Owner, Server
from astraray_control.news import Newsroom
from astraray_control.presence import Presence
from astraray_control.scheduling.autoscaling import Autoscaler
from astraray_control.scheduling.plan import Scene, plan
from astraray_control.scheduling.verdicts import judge
from astraray_control.store import etcd

log = logging.getLogger(__name__)


def owner_of(app: str, servers: Iterable[str]) -> str | None:
    """Rendezvous hashing: a server that comes or goes moves only its own share of the apps."""
    return max(servers, key=lambda server: hashlib.sha256(f"{server}/{app}".encode()).digest(), default=None)


class Schedulers:
    def __init__(self, ledger: Ledger, presence: Presence, news: Newsroom) -> None:
        self._ledger = ledger
        self._presence = presence
        self._news = news
        self._by = f"scheduler@{presence.me.name}"
        self._rng = Random()

    async def run(self) -> None:
        root = self._ledger.world.root
        running: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._disown_removed_apps())
            with self._ledger.mirror.watching(App.kind, Server.kind) as changed:
                while True:
                    await self._ledger.mirror.next(changed)
                    mine = {app for app in root[App] if owner_of(app, root[Server]) == self._presence.me.name}
                    for app in running.keys() - mine:
                        running.pop(app).cancel()
                    for app in mine - running.keys():
                        running[app] = tasks.create_task(self._keep_scheduling(app))

    async def _disown_removed_apps(self) -> None:
        ledger, world = self._ledger, self._ledger.world
        with ledger.mirror.watching(App.kind, Owner.kind) as changed:
            while True:
                removed = [
                    (world.pool.key(Owner, app), world.pool.revisions[Owner, app])
                    for app in world.pool[Owner].keys() - world.root[App].keys()
                ]
                with contextlib.suppress(AstraRayError):
                    for key, revision in removed:
                        await ledger.etcd.transact([etcd.unchanged(key, revision)], [etcd.delete(key)])
                await ledger.mirror.next(changed, 1 if removed else None)

    async def _keep_scheduling(self, app: str) -> None:
        autoscaler = Autoscaler()
        while True:
            try:
                await self._schedule(app, await self._own(app), autoscaler)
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
        key = self._ledger.world.pool.key(Owner, app)
        value = msgspec.json.encode(Owner(self._presence.me.name))
        _, revision = await self._ledger.etcd.transact([], [etcd.put(key, value, self._presence.lease)])
        await self._ledger.mirror.reach(revision)
        return revision

    async def _schedule(self, name: str, owned: int, autoscaler: Autoscaler) -> None:
        """Work for as long as the owner key is the one that we wrote."""
        ledger, world = self._ledger, self._ledger.world
        key = world.pool.key(Owner, name)
        guards: list[Any] = [etcd.unchanged(key, owned)]
        restless = True
        with ledger.mirror.watching(app_topic(name)) as changed:
            while True:
                restless |= await ledger.mirror.next(changed, TICK)
                app = world.root[App].get(name)
                if app is None or world.pool.revisions.get((Owner, name)) != owned:
                    return
                low, high = app.sizing.scale.bounds
                if not restless and low == high:
                    continue
                scene = Scene(world, app, self._news.silent(), time.time())
                if verdict := judge(scene) or autoscaler.decide(scene, self._news.demand(name)):
                    await ledger.root.commit([verdict], self._by)
                elif restless:
                    steps = plan(scene, self._rng)
                    restless = bool(steps.steps or steps.waiting or scene.old)
                    await ledger.pool.commit(steps.steps, self._by, guards)
