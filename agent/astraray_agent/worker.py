"""A worker's claim: a Ray node that joins its head's cluster."""

from astraray_agent.crew import Enlistment
from astraray_agent.hardware import busy_cores
from astraray_agent.ray_node import RayNode
from astraray_agent.roles import Role, Site, until
from astraray_proto.internal_pb2 import Assignment


class Worker(Role):
    def __init__(self, assignment: Assignment, site: Site) -> None:
        super().__init__(assignment, site)
        self._head = Enlistment(assignment, site.tls)
        self._node: RayNode | None = None

    async def attend(self) -> None:
        await self._head.run()

    async def find_head(self) -> str:
        self.say("waiting for its head")
        await until(lambda: self._head.orders.ray)
        return self._head.orders.ray

    async def serve(self, node: RayNode) -> None:
        self._node = node
        self._head.tell(joined=node.id)
        self.ready()
        if self.manifest.routing.weights == "utilization":
            async for busy in busy_cores(node.pids):
                self._head.tell(busy=busy)

    async def finish(self) -> None:
        assert self._node
        self._head.tell(leaving=True)
        await until(lambda: self._head.orders.grace is not None or not self._head.in_touch)
        if self._head.in_touch:
            await self._node.leave(self._head.orders.grace or 0)
