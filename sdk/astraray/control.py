"""A client's line to the control plane."""

import os
from typing import Any

import grpc
from google.protobuf.message import Message

from astraray.channels import Channels, error_of
from astraray.credentials import LOCAL, Credentials, find_fleet
from astraray_proto.api_pb2_grpc import FleetStub

_FAILOVER = 10


class Control:
    def __init__(self, fleet: str | os.PathLike[str] | Credentials | None) -> None:
        self.name, self.credentials = (fleet.servers[0], fleet) if isinstance(fleet, Credentials) else find_fleet(fleet)
        self.channels = Channels.to_servers(self.credentials.servers, self.credentials.ca, token=self.credentials.token)
        where = ", ".join(self.credentials.servers)
        self.unreachable = f"no server of the fleet {self.name!r} answers at {where}"
        if self.name == LOCAL:
            self.unreachable = f"no fleet is running (nothing answers at {where}); start it with `astraray up`"

    async def ask(
        self, method: str, request: Message, *, stub: type[Any] = FleetStub, patient: bool = False, timeout: float = 30
    ) -> Any:
        """Call the API on whichever server answers. Commands carry ids, so every method is safe to repeat."""

        async def attempt(channel: grpc.aio.Channel) -> Any:
            return await getattr(stub(channel), method)(request, timeout=timeout)

        try:
            return await self.channels.call(attempt, _FAILOVER if patient or len(self.channels.addresses) > 1 else 0)
        except grpc.aio.AioRpcError as failure:
            raise error_of(failure, self.unreachable) from None
