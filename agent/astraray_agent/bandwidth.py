"""Learning this node's bandwidth when it joins, and keeping its transfers to a share of that."""

import asyncio
import contextlib
import logging
import random
import ssl
import time
from pathlib import Path

import msgspec

from astraray import folders, tls
from astraray.artifacts.gauging import gauge
from astraray.artifacts.messages import Rates
from astraray.artifacts.node_peer import NodePeer
from astraray.sizes import format_size

log = logging.getLogger(__name__)
_CONFIRM_AFTER, _GOOD_FOR = 600, 86_400
_FALL = 0.7
_LONGEST_PAUSE = 600


class _Measured(msgspec.Struct):
    host: str
    until: float
    rates: Rates


class Bandwidth:
    def __init__(self, peer: NodePeer, given: int | None, share: float) -> None:
        self._peer = peer
        self._given = given
        self._share = share
        self.tried = asyncio.Event()
        """The first fetch waits for this, a little."""

    async def run(self, host: str, file: Path, context: ssl.SSLContext) -> None:
        """A node on loopback has no network to spare, and a share of 1 leaves none, so those measure nothing."""
        if self._given:
            self._adopt(Rates(self._given, self._given))
        if self._given or self._share >= 1 or tls.is_loopback(host):
            return self.tried.set()
        pause, known = 5, None
        with contextlib.suppress(OSError, msgspec.DecodeError):
            if (saved := msgspec.json.decode(file.read_bytes(), type=_Measured)).host == host:
                self._adopt(known := saved.rates)
                await asyncio.sleep(saved.until - time.time())
        while True:
            if rates := await self._measure(context):
                lasts = (_GOOD_FOR if known else _CONFIRM_AFTER) * random.uniform(0.75, 1)
                # Whatever else runs can only lower a figure, so one bad moment is not believed.
                known = Rates(max(rates.up, _FALL * known.up), max(rates.down, _FALL * known.down)) if known else rates
                self._adopt(known)
                with contextlib.suppress(OSError):
                    record = msgspec.json.encode(_Measured(host, time.time() + lasts, known))
                    folders.write_private(file, record, durable=False)
                await asyncio.sleep(lasts)
            else:
                self.tried.set()
                await asyncio.sleep(random.uniform(1, 2) * pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def _measure(self, context: ssl.SSLContext) -> Rates | None:
        """Return a figure that no transfer has lowered. One that may be too low serves until there is a better."""
        peer = self._peer
        if peer.swarms or not peer.tracking.servers:
            return None
        try:
            rates, disturbed = await gauge(random.choice(peer.tracking.servers), context)
        except OSError as error:
            log.info("the bandwidth is yet to be measured: %s", str(error) or "the server is busy")
            return None
        if disturbed or peer.swarms:
            if peer.pace.own == Rates() and not peer.swarms:
                self._adopt(rates)
            return None
        return rates

    def _adopt(self, rates: Rates) -> None:
        up, down = format_size(rates.up), format_size(rates.down)
        log.info("bandwidth: %s/s up and %s/s down, of which shards may use %.0f %%", up, down, 100 * self._share)
        self._peer.pace.keep_to(Rates(self._share * rates.up, self._share * rates.down))
        self.tried.set()
