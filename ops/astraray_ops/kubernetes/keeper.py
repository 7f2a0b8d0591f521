"""Carries out the decisions of `stocking` in one Kubernetes cluster. A slow cluster holds up no other."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping

from astraray.errors import AstraRayError
from astraray_ops.kubernetes import pods
from astraray_ops.kubernetes.namespace import Namespace
from astraray_ops.kubernetes.settings import Kind, Settings
from astraray_ops.kubernetes.stocking import Orders, Stock, is_usable
from astraray_proto.providers_pb2 import NodeUse, Offer, SurveyReply

log = logging.getLogger(__name__)
_TOKEN_RENEWAL = 60
_PAUSE_AFTER_REFUSAL = 5
_WITHDRAWN = Kind(cpus=1, memory="0B", max=0, spare=0)
"""Stands for a kind that has pods, and is no longer in the settings."""


class Keeper:
    def __init__(
        self, settings: Settings, name: str, new_token: Callable[[], Awaitable[str]], changed: Callable[[], None]
    ) -> None:
        self.name, self._settings, self._new_token = name, settings, new_token
        self.namespace = Namespace(name, settings.clusters[name], pods.owner_of(settings, name), changed)
        self._templates = {kind: pods.template_of(settings, name, kind) for kind in settings.kinds_in(name)}
        self.stocks = {kind: Stock(settings.pods[kind], pods.revision_of(it)) for kind, it in self._templates.items()}
        self._uses: dict[str, NodeUse] = {}
        self._draining: dict[str, str] = {}
        self._token_at = -math.inf
        self._refused_at: dict[str, float] = {}
        self._said = ""
        self.busy = False

    def look(self) -> dict[str, list[pods.Pod]]:
        """The pods by kind. A survey's answer is only about the pods that its question named."""
        found: dict[str, list[pods.Pod]] = {kind: [] for kind in self._templates}
        for pod in self.namespace.pods.values():
            found.setdefault(pod.kind, []).append(pod)
            self.stocks.setdefault(pod.kind, Stock(_WITHDRAWN, pod.revision))
        return found

    def offers(self, seen: Mapping[str, list[pods.Pod]]) -> list[Offer]:
        return [
            Offer(
                name=self._offer_name(kind),
                machine=pods.machine_of(self._settings, self.name, self.stocks[kind].kind),
                nodes=[pod.name for pod in them if is_usable(pod, self._uses)],
                most=self.stocks[kind].kind.max,
                troubled=bool(self.stocks[kind].trouble) or not self.namespace.in_sync,
            )
            for kind, them in seen.items()
        ]

    def leaving(self) -> dict[str, str]:
        """Those that are draining or lost already are named too, with no reason, only to hear about them."""
        return {
            name: pod.doomed or self._draining.get(name) or "its pod has ended" * pod.finished
            for name, pod in self.namespace.pods.items()
            if name in self._draining or not is_usable(pod, self._uses)
        }

    def decide(self, seen: Mapping[str, list[pods.Pod]], survey: SurveyReply) -> dict[str, Orders]:
        self._uses = {
            it.name: survey.nodes[it.name] for them in seen.values() for it in them if it.name in survey.nodes
        }
        now, troubles = time.monotonic(), {kind: stock.trouble for kind, stock in self.stocks.items()}
        orders = {
            kind: self.stocks[kind].decide(them, self._uses, survey.needed.get(self._offer_name(kind), 0), now)
            for kind, them in seen.items()
        }
        for kind, stock in self.stocks.items():
            if stock.trouble not in ("", troubles[kind]):
                log.warning("%s pods are slow to come in %s: %s", kind, self.name, stock.trouble)
        self._draining = {name: why for each in orders.values() for name, why in each.drain.items()}
        return orders

    async def obey(self, orders: Mapping[str, Orders]) -> None:
        try:
            await asyncio.gather(*(self._delete(*it) for each in orders.values() for it in each.delete.items()))
            joining = any(is_usable(pod, {}) and name not in self._uses for name, pod in self.namespace.pods.items())
            if joining or any(each.create for each in orders.values()):
                await self._renew_token()
            await asyncio.gather(*(self._create(kind, each.create) for kind, each in orders.items() if each.create))
        except AstraRayError as error:
            self._warn(error)
            await asyncio.sleep(_PAUSE_AFTER_REFUSAL)
        finally:
            self.busy = False

    def census(self) -> Counter[tuple[str, str, str]]:
        def state(pod: pods.Pod) -> str:
            if not is_usable(pod, self._uses):
                return "leaving"
            return "starting" if pod.name not in self._uses else "busy" if self._uses[pod.name].claims else "spare"

        return Counter((self.name, pod.kind, state(pod)) for pod in self.namespace.pods.values())

    async def _renew_token(self) -> None:
        """A container reads it as it starts. It is renewed only while some pod has yet to join."""
        if time.monotonic() > self._token_at + _TOKEN_RENEWAL:
            await self.namespace.store_token(pods.secret_of(self._settings), await self._new_token())
            self._token_at = time.monotonic()

    async def _create(self, kind: str, count: int) -> None:
        if time.monotonic() < self._refused_at.get(kind, -math.inf) + _PAUSE_AFTER_REFUSAL:
            return
        try:
            for _ in range(count):
                log.info("created %s", await self.namespace.create(self._templates[kind]))
        except AstraRayError as error:
            self._refused_at[kind] = time.monotonic()
            self.stocks[kind].note_trouble(str(error), time.monotonic())
            self._warn(error)

    async def _delete(self, name: str, why: str) -> None:
        try:
            await self.namespace.delete(name)
            log.info("deleted %s: %s", name, why)
        except AstraRayError as error:
            self._warn(error)

    def _warn(self, error: AstraRayError) -> None:
        if (said := str(error)) != self._said:
            log.warning("%s", said)
        self._said = said

    def _offer_name(self, kind: str) -> str:
        return f"{pods.owner_of(self._settings, self.name)}.{kind}"
