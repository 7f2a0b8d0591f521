"""An app whose routers and admission are the product's own, and whose hosts and network are simulated."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import dataclass
from random import Random
from typing import Any

from msgspec.structs import replace

from astraray import values
from astraray.errors import AppError, AstraRayError, ClusterLost, HostCrashed
from astraray.links import TICK, Message
from astraray.manifest import Manifest, parse_manifest
from astraray.replies import Reply
from astraray.routing.messages import Open
from astraray.routing.router import Router
from astraray_agent.host_messages import Cancel, Done, Raised, Run
from astraray_agent.serving.admission import Admission
from astraray_agent.serving.meter import Usage
from astraray_proto.api_pb2 import AppRoutes, Route
from benchmarks.simulated_network import Frame, MemoryLink, now

LATENCY = 0.0005
RESTART_SECONDS = 2


class Crash(Exception):
    """An entry point raises this to kill its host."""


class ActorDied(ClusterLost):
    """An entry point raises this to say that the app must be loaded again."""


@dataclass(slots=True)
class Visit:
    """One call of the entry point."""

    cluster: "Cluster"
    value: Any
    request_id: str
    attempt: int
    began: float
    deadline: float
    cancelled: bool = False


Entry = Callable[[Visit], Awaitable[Any]]


class Host:
    """Runs an async entry point, and answers each run once, as the real host does."""

    def __init__(self, cluster: "Cluster") -> None:
        self._cluster = cluster
        self._running: dict[int, tuple[Visit, asyncio.Task[None]]] = {}

    def send(self, message: Message, body: bytes = b"") -> None:
        if isinstance(message, Run):
            deadline = now() + message.deadline - time.time()
            visit = Visit(self._cluster, values.unpack(body), message.request_id, message.attempt, now(), deadline)
            self._running[message.call] = visit, self._cluster.app.spawn(self._run(message.call, visit))
        elif isinstance(message, Cancel) and message.call in self._running:
            self._interrupt(*self._running[message.call])

    def stop(self) -> None:
        for running in self._running.values():
            self._interrupt(*running)
        self._running.clear()

    def _interrupt(self, visit: Visit, task: asyncio.Task[None]) -> None:
        visit.cancelled = True
        task.get_loop().call_soon(task.cancel)  # a task that is cancelled before it starts would never answer

    async def _run(self, number: int, visit: Visit) -> None:
        if number not in self._running:
            return
        answer: Done | Raised
        try:
            answer, body = Done(number), values.pack(await self._cluster.app.entry(visit))
        except Crash:
            if number in self._running:
                self._cluster.lose_host(HostCrashed("the app's process died while it ran the request"))
            return
        except (Exception, asyncio.CancelledError) as error:
            failure = error if isinstance(error, AstraRayError) else AppError(str(error), type=type(error).__name__)
            answer, body = Raised(number, failure.to_dict(), isinstance(error, ActorDied)), b""
        if self._running.pop(number, None):
            self._cluster.admission.on_host(answer, body)


class Cluster:
    """Does for an `Admission` what a head's agent does."""

    def __init__(self, app: "App", name: str, manifest: Manifest, latency: float) -> None:
        self.app = app
        self.name = name
        self.slots = manifest.slots
        self.speed = 1.0
        """For the entry point to go by."""
        self.admission = Admission(manifest)
        self.admission.meter.usage = Usage(manifest.concurrency)
        self.links: list[MemoryLink] = []
        self.alive = True
        self.hosts_lost = 0
        self.heard: Counter[str] = Counter()
        """The routers' messages, by kind."""
        self._latency = latency
        self._cut = False
        self._host: Host | None = None
        self._start_host()
        app.spawn(self._attend())

    def accept(self) -> MemoryLink:
        if not self.alive or self._cut:
            raise ConnectionError(f"{self.name}: no answer")
        self.links.append(link := MemoryLink(self._latency, self._hear))
        self.admission.attach(link.inward)
        return link

    def cut(self, cut: bool = True) -> None:
        """Let nothing in or out, without telling either side."""
        self._cut = cut
        for link in list(self.links):
            link.hold(cut)

    def break_links(self) -> None:
        for link in list(self.links):
            link.inward.hold(False)
            self._hang_up(link)

    def kill(self) -> None:
        self.alive = False
        self.break_links()
        self.lose_host(ClusterLost("its node died"))

    def lose_host(self, error: AstraRayError) -> None:
        if self._host:
            self._host.stop()
            self._host = None
            self.hosts_lost += 1
            self.admission.lose_host(error)
            asyncio.get_running_loop().call_later(RESTART_SECONDS, self._start_host)

    def _start_host(self) -> None:
        if self.alive:
            self._host = Host(self)
            self.admission.open(self._host)

    def _hear(self, link: MemoryLink, frame: Frame | None) -> None:
        if link not in self.links:
            return
        if frame is None:
            self._hang_up(link)
        elif not isinstance(frame[0], Open):
            self.heard[type(frame[0]).__name__] += 1
            self.admission.on_router(link.inward, *frame)

    def _hang_up(self, link: MemoryLink) -> None:
        self.links.remove(link)
        link.inward.end()
        self.admission.detach(link.inward)

    async def _attend(self) -> None:
        await asyncio.sleep(self.app.rng.random() * TICK)
        while self.alive:
            if self.admission.stale and self.admission.idle:
                self.lose_host(ClusterLost(f"its host was replaced: {self.admission.stale}"))
            self.admission.tick()
            await asyncio.sleep(TICK)


class App:
    """Stands in for the control plane: it makes clusters, and tells the routers of them."""

    def __init__(self, entry: Entry, manifest: Manifest, seed: int) -> None:
        self.entry = entry
        self.manifest = manifest
        self.rng = Random(seed)
        self.clusters: dict[str, Cluster] = {}
        self.routers: list[Router] = []
        self._spawned: dict[asyncio.Task[Any], None] = {}
        self._ids = itertools.count()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task that ends with the app."""
        self._spawned[task := asyncio.create_task(work)] = None
        task.add_done_callback(self._reap)
        return task

    def add_router(self) -> Router:
        self.routers.append(router := Router(self.manifest.name, self._dial, Random(self.rng.random())))
        router.follow(self.table())
        self.spawn(router.run())
        return router

    def add_cluster(self, name: str, concurrency: int | None = None, latency: float = LATENCY) -> Cluster:
        manifest = replace(self.manifest, concurrency=concurrency or self.manifest.concurrency)
        cluster = self.clusters[name] = Cluster(self, name, manifest, latency)
        self._publish()
        return cluster

    def remove_cluster(self, name: str) -> None:
        del self.clusters[name]
        self._publish()

    def table(self) -> AppRoutes:
        told = self.manifest
        routes = [Route(cluster=name, node=f"node-{name}") for name in self.clusters]
        return AppRoutes(deadline=told.deadline, retries=told.retries, tries=told.routing.tries, added=routes)

    async def request(
        self, value: Any = None, *, deadline: float | None = None, priority: str = "live", router: Router | None = None
    ) -> Reply:
        """Send a value through the given router, or a random one."""
        id, router = f"request-{next(self._ids)}", router or self.rng.choice(self.routers)
        reply = await router.call(values.pack(value), id, deadline, priority)
        return replace(reply, value=values.unpack(reply.value))

    async def stop(self) -> None:
        for cluster in self.clusters.values():
            cluster.kill()
        while self._spawned:
            for task in self._spawned:
                task.cancel()
            await asyncio.sleep(0)

    def _reap(self, task: asyncio.Task[None]) -> None:
        del self._spawned[task]
        if not task.cancelled():
            task.result()  # raising here fails the simulation

    def _publish(self) -> None:
        for router in self.routers:
            router.follow(self.table())

    async def _dial(self, route: Route) -> MemoryLink:
        if route.cluster not in self.clusters:
            raise ConnectionError(f"{route.cluster}: no answer")
        return self.clusters[route.cluster].accept()


@contextlib.asynccontextmanager
async def simulated_app(entry: Entry, settings: str = "", seed: int = 0) -> AsyncIterator[App]:
    """Make an app with no clusters or routers yet. `settings` are lines of its manifest."""
    manifest = parse_manifest(f'name = "simulated"\nentrypoint = "app:entry"\n{settings}')
    app = App(entry, manifest, seed)
    try:
        yield app
    finally:
        await app.stop()
