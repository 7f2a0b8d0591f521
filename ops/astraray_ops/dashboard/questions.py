"""What the page may ask, and how each is put to the fleet. The fleet decides what the token may see."""

from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message

from astraray import aio, values
from astraray.control import Control
from astraray.errors import InvalidInput
from astraray_ops.dashboard import showing
from astraray_ops.dashboard.door import Answer, Asked
from astraray_proto import api_pb2 as pb
from astraray_proto.api_pb2_grpc import FleetStub
from astraray_proto.logs_pb2 import ReadLogsRequest
from astraray_proto.logs_pb2_grpc import LogsStub
from astraray_proto.trends_pb2 import GetTrendRequest
from astraray_proto.trends_pb2_grpc import TrendsStub

M = TypeVar("M", bound=Message)
_SECONDS = 8
_READS: dict[str, tuple[type[Any], type[Message]]] = {
    "ListApps": (FleetStub, pb.ListRequest),
    "GetApp": (FleetStub, pb.GetAppRequest),
    "CountNodes": (FleetStub, pb.CountNodesRequest),
    "ListNodes": (FleetStub, pb.ListRequest),
    "ListEvents": (FleetStub, pb.ListEventsRequest),
    "GetTrend": (TrendsStub, GetTrendRequest),
    "ReadLogs": (LogsStub, ReadLogsRequest),
}
"""The API's methods that the page may call, with JSON for their messages. None of them changes anything."""


def routes(fleet: aio.Fleet, control: Control) -> dict[str, Answer]:
    def reading(method: str) -> Answer:
        async def read(asked: Asked) -> object:
            stub, request = _READS[method]
            reply = await control.ask(method, _parsed(asked.body, request()), stub=stub, timeout=_SECONDS)
            fields = json_format.MessageToDict(
                reply, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
            )
            return showing.with_transfers(fields) if method == "GetApp" else fields

        return read

    async def describe(asked: Asked) -> object:
        return {"name": fleet.name, "servers": fleet.servers}

    async def call(asked: Asked) -> object:
        value = values.from_json(asked.body) if asked.query.get("as") == "json" else asked.body
        return showing.reply(await fleet.app(asked.query.get("app", "")).request(value))

    reads = {f"POST /api/{method}": reading(method) for method in _READS}
    return {"POST /api/fleet": describe, "POST /api/call": call, **reads}


def _parsed(body: bytes, request: M) -> M:
    try:
        return json_format.Parse(body or b"{}", request)
    except (json_format.ParseError, ValueError) as error:
        raise InvalidInput(f"not a {request.DESCRIPTOR.name}: {str(error)[:200]}") from None
