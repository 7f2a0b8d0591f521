"""Having a runtime built by a node of another platform: the messages, and the client's side.

    client: Build                     BuildOrder, BuildPart...                   BuildWant
    builder:      BuildNews... BuildTurn                       BuildNews... Built          BuildPart...

`BuildFailed` may come at any time. Hanging up ends the build.
"""

import asyncio
import contextlib
import ssl
import tempfile
from typing import IO, Any, TypeVar

import msgspec

from astraray import tls
from astraray.artifacts.shards import MAX_INDEX, SHARD_SIZE, ShardStore
from astraray.errors import AstraRayError, TooLarge, Unavailable
from astraray.links import Link, Message, dial
from astraray.progress import Progress, Step
from astraray.runtimes import Runtime
from astraray.runtimes.orders import write_order
from astraray.runtimes.recipe import Recipe
from astraray.sizes import format_size
from astraray_proto.api_pb2 import Route

PULSE = 2
"""A builder says something this often, in seconds."""
STALL = 60
MAX_PACKAGES = 16 * 2**30


class Build(Message, frozen=True):
    ticket: str


class BuildNews(Message, frozen=True):
    news: str


class BuildTurn(Message, frozen=True):
    pass


class BuildOrder(Message, frozen=True):
    """The body is the order. The local packages follow, `size` bytes of them."""

    size: int


class BuildPart(Message, frozen=True):
    pass


class Built(Message, frozen=True):
    """The body is the artifact's index."""

    runtime: Runtime


class BuildWant(Message, frozen=True):
    """The body is the hashes of the shards that the client lacks."""


class BuildFailed(Message, frozen=True):
    error: dict[str, Any]


FromClient = Build | BuildOrder | BuildPart | BuildWant
FromBuilder = BuildNews | BuildTurn | Built | BuildPart | BuildFailed
FROM_BUILDER: "msgspec.msgpack.Decoder[FromBuilder]" = msgspec.msgpack.Decoder(FromBuilder)
M = TypeVar("M")


def check_size(packages: int) -> None:
    if packages > MAX_PACKAGES:
        raise TooLarge(f"the local packages are over a builder's limit of {format_size(MAX_PACKAGES)}")


async def build_at(
    builder: Route, ticket: str, context: ssl.SSLContext, recipe: Recipe, store: ShardStore, progress: Progress
) -> Runtime:
    """Have a recipe built, and bring the runtime into `store`."""
    try:
        with tempfile.TemporaryFile() as packages:
            order = await asyncio.to_thread(write_order, recipe, packages)
            check_size(packages.tell())
            link = await dial(builder.address, context, tls.node_identity(builder.node), FROM_BUILDER)
            with contextlib.closing(link):
                link.send(Build(ticket))
                talk = _Talk(link, builder.node, progress)
                await talk.order(order, packages)
                return await talk.collect(store)
    except (ConnectionError, TimeoutError) as error:
        raise Unavailable(f"lost the builder {builder.node}: {str(error) or 'it fell silent'}") from None


class _Talk:
    def __init__(self, link: Link[FromBuilder], node: str, progress: Progress) -> None:
        self._link, self._node, self._progress = link, node, progress

    async def order(self, order: bytes, packages: IO[bytes]) -> None:
        await self._expect(BuildTurn)
        size = packages.tell()
        packages.seek(0)
        self._link.send(BuildOrder(size), order)
        while part := await asyncio.to_thread(packages.read, SHARD_SIZE):
            self._link.send(BuildPart(), part)
            async with asyncio.timeout(STALL):
                await self._link.flush()
            self._progress(Step("runtime", f"sending the order to {self._node}", packages.tell(), size))

    async def collect(self, store: ShardStore) -> Runtime:
        built, index = await self._expect(Built)
        lacking = await asyncio.to_thread(lambda: store.renew(store.index(store.put(index))))
        self._link.send(BuildWant(), bytes.fromhex("".join(lacking)))
        for done in range(len(lacking)):
            await asyncio.to_thread(store.put, (await self._expect(BuildPart))[1])
            self._progress(Step("runtime", f"fetching the runtime from {self._node}", done + 1, len(lacking)))
        if not await asyncio.to_thread(store.holds, built.runtime.artifact):
            raise ConnectionError("the runtime was damaged on its way")
        return built.runtime

    async def _expect(self, kind: type[M]) -> tuple[M, bytes]:
        while True:
            async with asyncio.timeout(STALL):
                message, body = await self._link.receive(MAX_INDEX)
            if isinstance(message, kind):
                return message, body
            if isinstance(message, BuildFailed):
                raise AstraRayError.from_dict(
                    message.error | {"message": f"on {self._node}: {message.error['message']}"}
                )
            if isinstance(message, BuildNews) and message.news:
                self._progress(Step("runtime", f"on {self._node}: {message.news}"))
