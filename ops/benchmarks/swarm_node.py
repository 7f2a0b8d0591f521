"""An agent's peer without the rest of the agent. It joins a real fleet, and obeys JSON lines on its input."""

import asyncio
import json
import logging
import sys
from pathlib import Path
from typing import Any

import uvloop

from astraray import tls
from astraray.artifacts.crossing import Contexts
from astraray.artifacts.gauging import gauge
from astraray.artifacts.messages import WORDS, Attend, Meet
from astraray.artifacts.node_peer import NodePeer
from astraray.artifacts.pacing import Pace
from astraray.artifacts.shards import ShardStore
from astraray.artifacts.transfer import Sources
from astraray.credentials import Credentials
from astraray.joining import Membership
from astraray.links import Link, join_address, listen
from astraray_proto.api_pb2 import JoinRequest


async def main(name: str, address: str, rack: str, folder: Path, server: Path) -> None:
    admin, node = (Credentials.load(server / f"{role}.json") for role in ("admin", "node"))
    member = await Membership.obtain(node, folder, JoinRequest(node=name, pool="default"))
    contexts = Contexts(tls.client_context(node.ca, member.identity), tls.server_context(member.identity))
    store, servers = ShardStore(folder / "shards"), [each.shards for each in member.servers]
    peer = NodePeer(name, store, Pace(), contexts)
    peer.tracking.use(servers)

    async def receive(link: Link[Any]) -> None:
        if isinstance(meet := (await link.receive())[0], Meet):
            await peer.receive(link, meet)

    async def obey(order: dict[str, Any]) -> object:
        match order:
            case {"fetch": artifact}:
                peer.pace = Pace(order["cpus"]) if "cpus" in order else peer.pace
                await peer.fetch(artifact)
            case {"download": artifact}:
                await Sources(store, tls.client_context(admin.ca), admin.token).fetch(artifact, servers)
            case {"gauge": _}:
                return (await gauge(servers[0], contexts.client))[0].up
        return None

    orders = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(orders), sys.stdin)
    async with (
        listen(address, 0, contexts.server, WORDS, receive) as port,
        peer.attending(Attend(join_address(address, port), "default", {"rack": rack} if rack else {})),
    ):
        print("null", flush=True)
        async for line in orders:
            print(json.dumps(await obey(json.loads(line))), flush=True)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    uvloop.run(main(sys.argv[1], sys.argv[2], sys.argv[3], Path(sys.argv[4]), Path(sys.argv[5])))
