"""What a server does for the other servers."""

import asyncio
from collections.abc import AsyncIterator

from astraray.links import TICK
from astraray_control.access import Context
from astraray_control.depot.copies import Copies
from astraray_control.news import Newsroom
from astraray_proto import internal_pb2_grpc
from astraray_proto.internal_pb2 import CopyReply, CopyRequest, News, WatchNewsRequest


class Peers(internal_pb2_grpc.PeersServicer):
    def __init__(self, news: Newsroom, copies: Copies) -> None:
        self._news = news
        self._copies = copies

    async def WatchNews(self, request: WatchNewsRequest, context: Context) -> AsyncIterator[News]:
        told = None
        while True:
            if self._news.own != told:
                told = self._news.own
                yield told
            await asyncio.sleep(TICK / 2)

    async def Copy(self, request: CopyRequest, context: Context) -> CopyReply:
        await self._copies.hold(request.artifacts)
        return CopyReply()
