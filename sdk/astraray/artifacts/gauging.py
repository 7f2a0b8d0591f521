"""Measuring a node's bandwidth: a short burst each way between it and a server, timed by the end that receives."""

import asyncio
import ssl
import time
from typing import Any

from astraray import tls
from astraray.artifacts.messages import WORDS, Filler, Gauge, Gauged, Rates
from astraray.links import Link, dial

PATIENCE = 5
_FILLER = 2**16
_SECONDS = 0.6
_MOST_BYTES = 32 * 2**20
_RAMP = 1 / 3
"""This part of a burst is left out: TCP is still speeding up, and a shaper's bucket is still full."""


async def gauge(server: str, context: ssl.SSLContext) -> tuple[Rates, bool]:
    """Return the bandwidth, and whether other traffic may have lowered it. A server gauges one node at a time."""
    results = []
    for up in (True, False):
        link = await dial(server, context, tls.SERVER, WORDS)
        try:
            link.send(Gauge(up))
            async with asyncio.timeout(PATIENCE):
                results.append(await (_pour_until_gauged(link) if up else time_burst(link)))
        finally:
            link.abort()
    return Rates(*(result.rate for result in results)), any(result.disturbed for result in results)


async def pour(link: Link[Any], *, disturbed: bool = False) -> None:
    """Send until the other end hangs up."""
    filler = bytes(_FILLER)
    while not link.transport.is_closing():
        link.send(Filler(disturbed), filler)
        await link.flush()
        await asyncio.sleep(0)


async def time_burst(link: Link[Any]) -> Gauged:
    times: list[float] = []
    while len(times) < 4 or (times[-1] - times[0] < _SECONDS and len(times) * _FILLER < _MOST_BYTES):
        filler, _ = await link.receive(_FILLER)
        if not isinstance(filler, Filler):
            raise ConnectionError("the burst was interrupted")
        times.append(time.perf_counter())
    steady = times[int(len(times) * _RAMP) :]
    # Pieces that waited in a buffer arrive all at once, so the whole burst's rate is a bound.
    rate = min((len(part) - 1) * _FILLER / (part[-1] - part[0]) * slack for part, slack in ((steady, 1), (times, 1.5)))
    return Gauged(rate, filler.disturbed)


async def _pour_until_gauged(link: Link[Any]) -> Gauged:
    await link.receive()  # our turn has come
    pouring = asyncio.create_task(pour(link))
    try:
        result, _ = await link.receive()
    finally:
        pouring.cancel()
    if not isinstance(result, Gauged):
        raise ConnectionError("the server gave no figure")
    return result
