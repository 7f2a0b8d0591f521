"""Links between two nodes of which one can't be dialled.

Each opens a new link to the tracker, which tells it where the other's came from. Both then connect to that address
from the same port. Each NAT takes the other's packets for answers, provided that it keeps its mapping of the port.
If that fails, the two links to the tracker become one link between the nodes: the tracker relays.
"""

import asyncio
import contextlib
import socket
import ssl
from dataclasses import dataclass
from typing import Any

from astraray import tls
from astraray.artifacts.messages import WORDS, Answer, Call, Meet, Punch
from astraray.artifacts.peer import identity_of
from astraray.links import Link, split_address

PATIENCE = 5
_PUNCH_SECONDS = 2.5


@dataclass(frozen=True)
class Contexts:
    client: ssl.SSLContext
    server: ssl.SSLContext


async def call(tracker: str, node: str, meet: Meet, contexts: Contexts) -> tuple[Link[Any], str]:
    """Return a link on which `meet` has been sent, and which way it goes."""
    with contextlib.ExitStack() as stack:
        relay, theirs = await _meet_at(tracker, Call(node, meet.artifact), contexts, stack)
        try:
            link, way = await _punch(relay, theirs, contexts.client, tls.node_identity(node)), "a punched hole"
        except OSError:
            link, way = relay, "the relay"
            stack.pop_all()
        link.send(meet)
        return link, way


async def answer(tracker: str, call_id: str, node: str, contexts: Contexts) -> tuple[Link[Any], Meet]:
    """The caller chooses the way, by sending its first message there."""

    async def greeted(link: Link[Any]) -> tuple[Link[Any], Meet]:
        message, _ = await link.receive()
        if not isinstance(message, Meet):
            raise ConnectionError(f"{node} did not say what it wants")
        return link, message

    async def punched() -> tuple[Link[Any], Meet]:
        link = await _punch(relay, theirs, contexts.server, None)
        links.append(link)
        if identity_of(link) != tls.node_identity(node):
            raise ConnectionError(f"{theirs} is not {node}")
        return await greeted(link)

    with contextlib.ExitStack() as stack:
        relay, theirs = await _meet_at(tracker, Answer(call_id), contexts, stack)
        stack.pop_all()
    links = [relay]
    ways = [asyncio.create_task(punched()), asyncio.create_task(greeted(relay))]
    try:
        for way in asyncio.as_completed(ways, timeout=_PUNCH_SECONDS + PATIENCE):
            with contextlib.suppress(OSError):
                link, meet = await way
                links.remove(link)
                return link, meet
        raise ConnectionError(f"no link to {node} came about")
    finally:
        for task in ways:
            task.cancel()
        for link in links:
            link.abort()
        await asyncio.gather(*ways, return_exceptions=True)


async def _meet_at(
    tracker: str, message: Call | Answer, contexts: Contexts, stack: contextlib.ExitStack
) -> tuple[Link[Any], str]:
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(PATIENCE):
        family, *_, target = (await loop.getaddrinfo(*split_address(tracker), type=socket.SOCK_STREAM))[0]
        link = await _secure(await _connect(family, ("", 0), target), contexts.client, tls.SERVER)
        stack.callback(link.abort)
        link.send(message)
        reply, _ = await link.receive()
    if not isinstance(reply, Punch):
        raise ConnectionError("the tracker arranged no meeting")
    return link, reply.address


async def _punch(relay: Link[Any], theirs: str, context: ssl.SSLContext, identity: str | None) -> Link[Any]:
    ours = relay.transport.get_extra_info("sockname")
    if relay.transport.is_closing() or not ours:
        raise ConnectionError("the tracker has hung up")
    family = socket.AF_INET6 if ":" in ours[0] else socket.AF_INET
    async with asyncio.timeout(_PUNCH_SECONDS):
        while True:
            try:
                plain = await _connect(family, ours, split_address(theirs))
            except OSError:  # some NATs answer an early packet with a refusal
                await asyncio.sleep(0.05)
            else:
                return await _secure(plain, context, identity)


async def _connect(family: int, ours: Any, theirs: Any) -> socket.socket:
    plain = socket.socket(family)
    try:
        plain.setblocking(False)
        plain.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        plain.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        plain.bind(ours)
        await asyncio.get_running_loop().sock_connect(plain, theirs)
    except BaseException:
        plain.close()
        raise
    return plain


async def _secure(plain: socket.socket, context: ssl.SSLContext, identity: str | None) -> Link[Any]:
    """Start TLS: as the client of `identity`, or else as the server."""
    loop, link = asyncio.get_running_loop(), Link(WORDS)
    if identity:
        await loop.create_connection(lambda: link, sock=plain, ssl=context, server_hostname=identity)
    else:
        await loop.connect_accepted_socket(lambda: link, plain, ssl=context)
    return link
