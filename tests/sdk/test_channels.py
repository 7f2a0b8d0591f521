import asyncio
import os
import signal
import sys

import grpc
import pytest
from grpc_health.v1 import health, health_pb2_grpc

CLIENT = """
import asyncio, contextlib, sys, grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from astraray.channels import Channels

async def main():
    channel = Channels([sys.argv[1]], None).current
    with contextlib.suppress(grpc.aio.AioRpcError):
        async for _ in health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest()):
            print("watching", flush=True)

asyncio.run(main())
"""


@pytest.mark.parametrize("verbosity", [{}, {"GRPC_VERBOSITY": "INFO"}])
async def test_a_server_that_stops_puts_nothing_on_a_clients_stderr_unless_the_user_asks(verbosity):
    server = grpc.aio.server()
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    env = {name: value for name, value in os.environ.items() if name != "GRPC_VERBOSITY"} | verbosity
    pipe = asyncio.subprocess.PIPE
    client = await asyncio.create_subprocess_exec(
        sys.executable, "-c", CLIENT, address, env=env, stdout=pipe, stderr=pipe
    )
    await client.stdout.readline()
    # gRPC complains only if the client was too slow to answer the server's first, polite goodbye.
    client.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, client.pid, os.WSTOPPED)
    await server.stop(None)
    client.send_signal(signal.SIGCONT)
    assert (b"goaway" in (await client.communicate())[1]) == bool(verbosity)
