"""The `Trends` service. Every server hears of all traffic, so each answers alone."""

from dataclasses import dataclass

from astraray.errors import InvalidInput
from astraray_control import commands
from astraray_control.access import Context
from astraray_control.model.stores import World
from astraray_control.trends.series import STEPS, Trends
from astraray_proto.trends_pb2 import GetTrendRequest, Trend
from astraray_proto.trends_pb2_grpc import TrendsServicer

RULES = {"GetTrend": ("admin", "deployer", "caller")}


@dataclass
class TrendService(TrendsServicer):
    _world: World
    _trends: Trends

    async def GetTrend(self, request: GetTrendRequest, context: Context) -> Trend:
        if request.step not in (0, *STEPS):
            raise InvalidInput(f"a step is one of {', '.join(map(str, STEPS))} seconds, not {request.step}")
        return self._trends.of(commands.find_app(self._world, request.app).name, request.step or STEPS[0])
