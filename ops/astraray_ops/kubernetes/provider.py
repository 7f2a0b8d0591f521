"""The provider's loop: tell the servers what there is, hear what is needed, and hand that to each cluster's keeper."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator

import grpc

from astraray.access import create_token
from astraray.control import Control
from astraray.credentials import Credentials
from astraray.errors import InvalidInput, Overloaded, Unavailable
from astraray.figures import Figure
from astraray.monitor import Monitor
from astraray_ops.kubernetes.keeper import Keeper
from astraray_ops.kubernetes.settings import Settings
from astraray_proto.providers_pb2 import SurveyReply, SurveyRequest
from astraray_proto.providers_pb2_grpc import ProvidersStub

log = logging.getLogger(__name__)
_ROUND, _LEAST_ROUND, _TELL_OTHERS, _TIMEOUT = 0.5, 0.02, 5, 5
_TOKEN_LIFETIME = 900


class Provider:
    def __init__(self, settings: Settings, credentials: Credentials, monitor: Monitor) -> None:
        if not credentials.token:
            raise InvalidInput("a provider needs its token at every start; give --join TOKEN")
        self._settings, self._control = settings, Control(credentials)
        self._changed = asyncio.Event()
        self._keepers = [Keeper(settings, name, self._new_token, self._changed.set) for name in settings.clusters]
        self._servers: list[str] = []
        self._problem = ""
        monitor.sources.append(self._figures)
        monitor.obstacle = lambda: self._problem

    async def run(self, ready: Callable[[], None]) -> None:
        """It leaves the pods running when it ends. It raises if its token is refused."""
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._control.channels.close)
            for keeper in self._keepers:
                await stack.enter_async_context(keeper.namespace.opened())
            tasks = await stack.enter_async_context(asyncio.TaskGroup())
            for keeper in self._keepers:
                tasks.create_task(keeper.namespace.follow())
            tasks.create_task(self._tell_others())
            while not await self._round(tasks):
                pass
            ready()
            while True:
                await self._round(tasks)

    async def _round(self, tasks: asyncio.TaskGroup) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), _ROUND)
        await asyncio.sleep(_LEAST_ROUND)
        self._changed.clear()
        seen = {keeper: keeper.look() for keeper in self._keepers}
        free = [keeper for keeper in self._keepers if keeper.namespace.in_sync and not keeper.busy]
        request = SurveyRequest(pool=self._settings.pool)
        for keeper in self._keepers:
            request.offers.extend(keeper.offers(seen[keeper]))
            request.leaving.update(keeper.leaving())
        try:
            survey, self._problem = await self._survey(request), ""
        except (Unavailable, Overloaded) as error:
            if str(error) != self._problem:
                log.warning("leaving the pods as they are: %s", error)
            self._problem = str(error)
            return False
        for keeper in free:
            keeper.busy = True
            tasks.create_task(keeper.obey(keeper.decide(seen[keeper], survey)))
        return bool(free)

    async def _survey(self, request: SurveyRequest) -> SurveyReply:
        reply: SurveyReply = await self._control.ask("Survey", request, stub=ProvidersStub, timeout=_TIMEOUT)
        self._servers, channels = [server.api for server in reply.servers], self._control.channels
        if reply.answered:
            channels.learn(self._servers)
            return reply
        channels.addresses = self._servers or channels.addresses
        raise Unavailable(f"no server of the pool {request.pool} has answered yet")

    async def _tell_others(self) -> None:
        """Each server judges by the offers whether an app would fit."""
        while True:
            await asyncio.sleep(_TELL_OTHERS if self._servers else _ROUND)
            offers = [offer for keeper in self._keepers for offer in keeper.offers(keeper.look())]
            request = SurveyRequest(pool=self._settings.pool, offers=offers)
            await asyncio.gather(*(self._tell(address, request) for address in self._servers))

    async def _tell(self, address: str, request: SurveyRequest) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError):
            await ProvidersStub(self._control.channels.to(address)).Survey(request, timeout=_TIMEOUT)

    async def _new_token(self) -> str:
        return await create_token(self._control, "", "node", expires=_TOKEN_LIFETIME)

    def _figures(self) -> Iterator[Figure]:
        pods = sum((keeper.census() for keeper in self._keepers), Counter[tuple[str, str, str]]())
        troubled = {(it.name, kind): bool(stock.trouble) for it in self._keepers for kind, stock in it.stocks.items()}
        reached = {keeper.name: keeper.namespace.in_sync for keeper in self._keepers}
        yield Figure("gauge", "provider_pods", "The provider's pods", pods, "kubernetes kind state")
        yield Figure("gauge", "provider_troubled", "Whether new pods fail to come", troubled, "kubernetes kind")
        yield Figure("gauge", "provider_connected", "Whether its API server answers", reached, "kubernetes")
