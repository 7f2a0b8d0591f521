"""The shell around the decisions that span pools: each app's size, each pool's part of it, and its removal."""

import asyncio
import logging
import time
from collections import defaultdict

from astraray.errors import AstraRayError
from astraray.links import TICK
from astraray_control.ledger import Ledger
from astraray_control.model.apps import App
from astraray_control.model.fleet import Server
from astraray_control.news import SUMMARIES, Newsroom
from astraray_control.presence import Presence
from astraray_control.scheduling.allotting import allot
from astraray_control.scheduling.autoscaling import Autoscaler
from astraray_control.scheduling.scheduler import owner_of
from astraray_control.scheduling.verdicts import tidy
from astraray_control.store.state import Step

log = logging.getLogger(__name__)


class Steward:
    """It needs no owner key: its writes compare the app's own key, so a second steward could only agree or lose."""

    def __init__(self, ledger: Ledger, presence: Presence, news: Newsroom) -> None:
        self._ledger = ledger
        self._me = presence.me.name
        self._news = news
        self._autoscalers: dict[str, Autoscaler] = defaultdict(Autoscaler)

    async def run(self) -> None:
        mirror, root = self._ledger.mirror, self._ledger.world.root
        with mirror.watching(App.kind, SUMMARIES) as changed:
            while True:
                await mirror.next(changed, TICK)
                start = time.monotonic()
                mine = {name: app for name, app in root[App].items() if owner_of(name, root[Server]) == self._me}
                for name in self._autoscalers.keys() - mine.keys():
                    del self._autoscalers[name]
                steps = [self._decide(app) for app in mine.values()]
                cost = time.monotonic() - start
                try:
                    await self._ledger.root.commit(steps, f"scheduler@{self._me}")
                except AstraRayError as error:
                    log.warning("cannot size the apps: %s", error)
                    cost = 0.1
                await asyncio.sleep(10 * cost)

    def _decide(self, app: App) -> Step:
        world, pools = self._ledger.world, self._news.pools(app)
        version = world.version(app.name, app.version)
        starting = any(view.summary and view.summary.new > view.summary.new_ready for view in pools.values())
        resized = self._autoscalers[app.name].decide(app, version, self._news.demand(app.name), starting, time.time())
        return resized or allot(app, version, pools) or tidy(world, app, pools)
