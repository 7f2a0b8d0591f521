"""Shards to and from one server: ask which it lacks, get them, or put them. Each is checked against its name."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import msgspec

from astraray import tls
from astraray.artifacts.shards import MAX_INDEX, ShardStore
from astraray.errors import AstraRayError, NotFound, PermissionDenied, Unavailable
from astraray.links import Link, Message, dial

_WINDOW = 8
_NAMES_AT_ONCE = 10_000
_STALL = 15
_IDLE = 300


class Hello(Message, frozen=True):
    token: str = ""


class Offer(Message, frozen=True):
    """Answered by an `Ok` that names the shards which the peer lacks."""

    names: list[str]


class Get(Message, frozen=True):
    name: str


class Put(Message, frozen=True):
    pass


class Ok(Message, frozen=True):
    names: list[str] = []


class Refusal(Message, frozen=True):
    error: dict[str, Any]


Question = Hello | Offer | Get | Put
_ANSWERS: "msgspec.msgpack.Decoder[Ok | Refusal]" = msgspec.msgpack.Decoder(Ok | Refusal)
Counter = Callable[[int, int], None]
"""Is told how many shards are done, and of how many."""


async def answer(link: Link[Any], store: ShardStore, *, writer: bool) -> None:
    """Answer one client's questions, in order."""
    while True:
        async with asyncio.timeout(_IDLE):
            question, body = await link.receive(MAX_INDEX)
            link.send(*await asyncio.to_thread(_answer, question, body, store, writer))
            await link.flush()


@contextlib.asynccontextmanager
async def refusing(link: Link[Any]) -> AsyncIterator[None]:
    """Tell the other end of an error."""
    try:
        yield
    except AstraRayError as error:
        link.send(Refusal(error.to_dict()))
        # Closing on unread questions would reset the connection, and the refusal with it.
        with contextlib.suppress(OSError):
            async with asyncio.timeout(1):
                while True:
                    await link.receive(MAX_INDEX)


def _answer(question: Question, body: bytes, store: ShardStore, writer: bool) -> tuple[Ok, bytes]:
    match question:
        case Get(name):
            return Ok(), store.get(name)
        case Offer(names):
            return Ok(store.renew(names)), b""
        case Put() if writer:
            try:
                return Ok([store.put(body)]), b""
            except OSError as error:
                raise Unavailable(f"the server cannot store the artifact: {error.strerror}") from None
    raise PermissionDenied("this credential may not put artifacts")


class Sources:
    """The places from which a process gets artifacts. A transfer that breaks goes on at the next."""

    def __init__(self, store: ShardStore, context: ssl.SSLContext, token: str = "") -> None:
        self.store = store
        self._context = context
        self._token = token

    async def fetch(self, artifact: str, addresses: Sequence[str], count: Counter = lambda done, total: None) -> None:
        """Raises `NotFound` if every server answered and none has it."""
        problem: Exception = ConnectionError("no other server is running")
        denials = 0
        for address in addresses:
            if await asyncio.to_thread(self.store.holds, artifact):
                return
            try:
                async with self._connect(address) as link:
                    await self._get(link, self.store.lacking([artifact]), lambda done, total: None)
                    lacking = await asyncio.to_thread(self.store.lacking, self.store.index(artifact))
                    await self._get(link, lacking, count)
            except (ConnectionError, NotFound) as error:
                problem = error
                denials += isinstance(error, NotFound) and bool(self.store.lacking([artifact]))
        if not await asyncio.to_thread(self.store.holds, artifact):
            if 0 < denials == len(addresses):
                raise NotFound(f"the fleet has no artifact {artifact[:12]}")
            raise Unavailable(f"cannot fetch artifact {artifact[:12]}: {problem}")

    async def send(self, artifact: str, address: str, count: Counter = lambda done, total: None) -> int:
        """Put what a server lacks of an artifact, and return how many bytes that was."""
        names = list(dict.fromkeys([*self.store.index(artifact), artifact]))
        lacking = []
        async with self._connect(address) as link:
            for start in range(0, len(names), _NAMES_AT_ONCE):
                link.send(Offer(names[start : start + _NAMES_AT_ONCE]))
                lacking += (await _answered(link))[0].names
            for at in range(-_WINDOW, len(lacking)):
                if at + _WINDOW < len(lacking):
                    link.send(Put(), await asyncio.to_thread(self.store.get, lacking[at + _WINDOW]))
                if at >= 0:
                    if (await _answered(link))[0].names != [lacking[at]]:
                        raise ConnectionError(f"shard {lacking[at][:12]} was damaged on its way")
                    count(at + 1, len(lacking))
        return self.store.size(lacking)

    async def _get(self, link: Link[Ok | Refusal], names: list[str], count: Counter) -> None:
        for at in range(-_WINDOW, len(names)):
            if at + _WINDOW < len(names):
                link.send(Get(names[at + _WINDOW]))
            if at >= 0:
                await asyncio.to_thread(self._keep, names[at], (await _answered(link))[1])
                count(at + 1, len(names))

    def _keep(self, name: str, data: bytes) -> None:
        if not self.store.keep(name, data):
            raise NotFound(f"shard {name[:12]} arrived corrupt")

    @contextlib.asynccontextmanager
    async def _connect(self, address: str) -> AsyncIterator[Link[Ok | Refusal]]:
        with contextlib.closing(await dial(address, self._context, tls.SERVER, _ANSWERS)) as link:
            link.send(Hello(self._token))
            yield link


async def _answered(link: Link[Ok | Refusal]) -> tuple[Ok, bytes]:
    try:
        async with asyncio.timeout(_STALL):
            reply, body = await link.receive(MAX_INDEX)
    except TimeoutError:
        raise ConnectionError("the transfer stalled") from None
    if isinstance(reply, Refusal):
        raise AstraRayError.from_dict(reply.error)
    return reply, body
