"""The services for providers, and for the spare nodes that they keep."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Iterator, Mapping

from astraray.errors import Unavailable
from astraray_control.access import Context, caller
from astraray_control.ledger import Ledger
from astraray_control.model.apps import App
from astraray_control.model.clusters import Claim
from astraray_control.model.nodes import Node, NodeDrained
from astraray_control.model.stores import World
from astraray_control.news import Newsroom
from astraray_control.nodes.transitions import check_machine
from astraray_control.presence import Presence
from astraray_control.providers.offers import Offers
from astraray_control.providers.shortfall import shortfall, suits
from astraray_control.scheduling.growth import needs_of
from astraray_control.scheduling.placement import Need
from astraray_control.scheduling.scene import Scene
from astraray_control.status import node_state
from astraray_control.store.state import Change, Step
from astraray_proto import providers_pb2 as pb
from astraray_proto import providers_pb2_grpc

RULES = {"Survey": ("admin", "provider")}
INTERNAL_RULES = {"WatchRuntimes": ("node",)}
MOST_RUNTIMES = 4
_Runtimes = list[tuple[str, Collection[Need]]]


def drains(world: World, leaving: Mapping[str, str]) -> list[Step]:
    nodes = filter(None, (world.pool[Node].get(name) for name, why in leaving.items() if why))
    due = (node for node in nodes if node.machine.label("provider") and not (node.draining or node.lost))
    return [[Change(node.name, NodeDrained(), leaving[node.name][:300])] for node in due]


def use_of(world: World, node: Node, silent: Collection[str]) -> pb.NodeUse:
    starting = sum(world.pool[Claim][id].state == "starting" for id in node.claimed)
    return pb.NodeUse(state=node_state(node, silent), claims=len(node.claimed), starting=starting)


def runtimes_of(world: World) -> _Runtimes:
    """Those of the versions that apps aim at, each with what needs it. The apps with most clusters come first."""
    apps = sorted(world.root[App].values(), key=lambda app: (-app.sizing.clusters, app.name))
    return [
        (blueprint.version.runtimes[shape].artifact, needs_of(blueprint).values())
        for app in apps
        for shape, blueprint in world.blueprints(app.name, app.version).items()
        if world.pool.pool in (blueprint.manifest.placement.pools or [world.pool.pool])
    ]


def runtimes_for(node: Node, runtimes: _Runtimes) -> list[str]:
    fitting = (artifact for artifact, needs in runtimes if any(suits(node, need) for need in needs))
    return list(dict.fromkeys(fitting))[:MOST_RUNTIMES]


class Providers(providers_pb2_grpc.ProvidersServicer, providers_pb2_grpc.SparesServicer):
    def __init__(self, ledger: Ledger, presence: Presence, news: Newsroom, offers: Offers) -> None:
        self._ledger, self._world = ledger, ledger.world
        self._presence, self._news, self._offers = presence, news, offers
        self._runtimes: _Runtimes | None = None
        self._world.root.observe(App, self._on_app)

    async def Survey(self, request: pb.SurveyRequest, context: Context) -> pb.SurveyReply:
        world, reply = self._world, pb.SurveyReply(servers=self._presence.directory(request.pool))
        if request.pool != world.pool.pool:
            return reply
        for offer in request.offers:
            check_machine("offer", offer.machine, request.pool)
        self._offers.hear(request.offers)
        if not self._presence.healthy:
            raise Unavailable("this server has lost etcd, so what it knows of the nodes may be out of date")
        await self._ledger.pool.commit(drains(world, request.leaving), caller.get().name)

        silent, names = self._news.silent(), [name for offer in request.offers for name in offer.nodes]
        for node in filter(None, map(world.pool[Node].get, [*names, *request.leaving])):
            reply.nodes[node.name].CopyFrom(use_of(world, node, silent))
        if waiting := list(self._waiting()):
            needed = shortfall(world.vacancies, silent, waiting, self._offers.current())
            reply.needed.update({offer.name: needed[offer.name] for offer in request.offers})
        reply.answered = True
        return reply

    def _waiting(self) -> Iterator[Scene]:
        """Only an app's scheduler knows that it has tried and found no room."""
        for app in self._world.root[App].values():
            summary = self._news.pools(app)[self._world.pool.pool].summary
            if summary and summary.waiting and summary.seq >= app.seq:
                yield Scene(self._world, app, self._news.silent(), time.time())

    async def WatchRuntimes(self, request: pb.WatchRuntimesRequest, context: Context) -> AsyncIterator[pb.Runtimes]:
        name, mirror = caller.get().name, self._ledger.mirror
        while name not in self._world.pool[Node]:
            await asyncio.sleep(0.2)
        seen, sent = None, None
        with mirror.watching(App.kind) as changed:
            while node := self._world.pool[Node].get(name):
                changed.clear()
                if self._runtimes is None:
                    self._runtimes = runtimes_of(self._world)
                if seen is not self._runtimes:
                    seen = self._runtimes
                    if (artifacts := runtimes_for(node, seen)) != sent:
                        yield pb.Runtimes(artifacts=(sent := artifacts))
                await changed.wait()
                await asyncio.sleep(1)

    def _on_app(self, old: App | None, new: App | None) -> None:
        if not (old and new and old.version == new.version):
            self._runtimes = None
