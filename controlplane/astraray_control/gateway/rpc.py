"""The gateway's gRPC service."""

from astraray import values
from astraray.errors import AstraRayError
from astraray.routing.router import request_id_from
from astraray_control.access import Caller, Context, Guard, bearer_of
from astraray_control.gateway.calls import Calls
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
            with self._calls.room_for(request.ByteSize()):
                value = request.data if request.HasField("data") else values.from_json(request.json or "null")
                deadline = context.time_remaining()
                outcome = await self._calls.call(request.app, value, id, deadline, request.priority or "live")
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
