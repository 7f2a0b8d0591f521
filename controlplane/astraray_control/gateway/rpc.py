"""The gateway's gRPC service."""

import asyncio

from astraray import values
from astraray.errors import AstraRayError
from astraray.replies import story_of
from astraray.routing.router import request_id_from
from astraray.tracing import headers
from astraray_control.access import Caller, Context, Guard, bearer_of
from astraray_control.gateway.calls import Call, Calls, Outcome
from astraray_proto import api_pb2_grpc
from astraray_proto.api_pb2 import CallReply, CallRequest


class Gateway(api_pb2_grpc.GatewayServicer):
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self.guard = Guard(self._identify, {"Call": ("caller",)})

    def _identify(self, context: Context) -> Caller:
        return self._calls.authenticate(bearer_of(context))

    async def Call(self, request: CallRequest, context: Context) -> CallReply:
        id, told = request_id_from(request.request_id), dict(tuple(context.invocation_metadata() or ()))
        trace = headers.parse(str(told.get("traceparent", "")), str(told.get("tracestate", "")))
        try:
            outcome = await self._outcome(request, id, context.time_remaining(), trace)
        except AstraRayError as error:
            error.request_id = id
            raise
        reply = CallReply(content_type=outcome.content_type, **story_of(outcome.story))
        if outcome.is_json:
            reply.json = outcome.body.decode()
        else:
            reply.data = outcome.body
        return reply

    async def _outcome(
        self, request: CallRequest, id: str, deadline: float | None, trace: headers.TraceContext | None
    ) -> Outcome:
        call = Call(self._calls, request.app, request.ByteSize())
        try:
            value = request.data if request.HasField("data") else values.from_json(request.json or "null")
            await asyncio.wait([call.begin(value, id, deadline, request.priority or "live", trace).result])
            return call.outcome()
        finally:
            call.end()
