"""What an admin may ask at a server's shard port. Each order has a link of its own, and is safe to repeat."""

import asyncio
import contextlib
import re
from collections.abc import Mapping

import msgspec

from astraray import tls
from astraray.artifacts.messages import Id, Word
from astraray.artifacts.transfer import Refusal
from astraray.errors import AstraRayError, InvalidInput, Unavailable
from astraray.links import dial
from astraray.sizes import parse_size

FLEET = "fleet"
LEAST_RATE = 100_000
_MOST_RATE = 10**15
_SCOPE = re.compile(r"fleet|pool:[\w.-]{1,63}|label:[\w./-]{1,63}=[\w./:-]{1,63}", re.ASCII)
_BITS = re.compile(r"(.*?)(?:bit|bps)", re.IGNORECASE)


class Throttles(Word, frozen=True):
    """Changes the throttle of `scope`, if there is one: a rate of 0 lifts it."""

    token: str
    scope: str = ""
    rate: int = 0


class Keep(Word, frozen=True):
    """Has an uploaded artifact copied to a second server, and kept for so long from now."""

    token: str
    artifact: Id
    seconds: int


class Done(Word, frozen=True):
    throttles: dict[str, int] = {}


Order = Throttles | Keep
_REPLIES: "msgspec.msgpack.Decoder[Done | Refusal]" = msgspec.msgpack.Decoder(Done | Refusal)


def scopes_of(pool: str, labels: Mapping[str, str]) -> list[str]:
    return [FLEET, f"pool:{pool}", *(f"label:{key}={value}" for key, value in labels.items())]


def check_throttle(scope: str, rate: int) -> None:
    if not _SCOPE.fullmatch(scope):
        raise InvalidInput(f"{scope[:140]!r} is not the fleet, a pool's name, or a label as KEY=VALUE")
    if rate and not LEAST_RATE <= rate <= _MOST_RATE:
        raise InvalidInput("a throttle must be from 100kB/s to 1000TB/s")


def parse_rate(text: str) -> int:
    """Read "100MB/s", "1GiB" or "10Gbit" as bytes a second."""
    amount = text.strip().removesuffix("/s")
    if re.search(r"[kKMGT]i?b$", amount):
        raise InvalidInput(f"{text!r} may mean bits or bytes: write {amount}it/s or {amount[:-1]}B/s")
    with contextlib.suppress(InvalidInput):
        if rate := parse_size(f"{bits[1]}B") // 8 if (bits := _BITS.fullmatch(amount)) else parse_size(amount):
            return rate
    raise InvalidInput(f'{text!r} is not a rate above zero with a unit, such as "100MB/s" or "10Gbit/s"')


async def order(address: str, ca: str, wish: Order, timeout: float = 30) -> Done:
    try:
        with contextlib.closing(await dial(address, tls.client_context(ca), tls.SERVER, _REPLIES)) as link:
            link.send(wish)
            async with asyncio.timeout(timeout):
                reply, _ = await link.receive()
    except OSError as error:
        raise Unavailable(f"the server at {address} does not answer: {str(error) or 'it is too slow'}") from None
    if isinstance(reply, Refusal):
        raise AstraRayError.from_dict(reply.error)
    return reply
