"""The gateway's gRPC service."""

import asyncio

from astraray import values
from astraray.errors import AstraRayError
from astraray.routing.router import request_id_from
from astraray_control.access import Caller, Context, Guard, bearer_of
from astraray_control.gateway.calls import Call, Calls, Outcome
from astraray_proto import api_pb2_grpc
from astraray_proto.api_pb2 import CallReply, CallRequest


class Gateway(api_pb2_grpc.GatewayServicer):
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self.guard = Guard(self._identify, {"Call": ("caller",)})

    def _identify(self, context: Context) -> Caller:
        self._calls.authenticate(bearer_of(context))
        return Caller("", "caller")

    async def Call(self, request: CallRequest, context: Context) -> CallReply:
        id = request_id_from(request.request_id)
        try:
            outcome = await self._outcome(request, id, context.time_remaining())
        except AstraRayError as error:
            error.request_id = id
            raise
        reply = CallReply(
            content_type=outcome.content_type, request_id=id, cluster=outcome.cluster, attempts=outcome.attempts
        )
        if outcome.is_json:
            reply.json = outcome.body.decode()
        else:
            reply.data = outcome.body
        return reply

    async def _outcome(self, request: CallRequest, id: str, deadline: float | None) -> Outcome:
        call = Call(self._calls, request.app, request.ByteSize())
        try:
            value = request.data if request.HasField("data") else values.from_json(request.json or "null")
            await asyncio.wait([call.begin(value, id, deadline, request.priority or "live")])
            return call.outcome()
        finally:
            call.end()
