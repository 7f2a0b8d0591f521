"""Having one etcd's keys alone, to rewrite them. See `astraray_control.store.formats` for what keeps servers out."""

from collections.abc import Iterable, Sequence
from typing import Any

from pyetcd import etcdrpc as rpc

from astraray.errors import Unavailable
from astraray_control.store import drafts, etcd
from astraray_control.store.formats import holds, new_mark
from astraray_control.store.state import FORMAT_KEY, ROOT

Write = tuple[bytes, bytes | None]
"""A key, and its value or None to delete it."""
MOST_OPERATIONS = 128
_MOST_BYTES = 2**19


def operation(key: bytes, value: bytes | None, end: bytes = b"") -> Any:
    if value is None:
        return rpc.RequestOp(request_delete_range=rpc.DeleteRangeRequest(key=key, range_end=end))
    return rpc.RequestOp(request_put=rpc.PutRequest(key=key, value=value))


class Custody:
    def __init__(self, client: etcd.Etcd, mark: bytes) -> None:
        self.client = client
        self._mark = mark

    @classmethod
    async def take(
        cls, client: etcd.Etcd, work: str, compares: Sequence[Any] = (), also: Sequence[Write] = ()
    ) -> "Custody":
        mark = new_mark(work)
        taken, _ = await client.transact(compares, [etcd.put(FORMAT_KEY, mark), *(operation(*it) for it in also)])
        if not taken:
            raise Unavailable("another restore or migration began just now; try again when it has ended")
        return cls(client, mark)

    async def transact(self, operations: Sequence[Any]) -> None:
        if not (await self.client.transact([holds(FORMAT_KEY, self._mark)], operations))[0]:
            raise Unavailable("another restore or migration has taken over, or etcd was emptied; this one has stopped")

    async def write(self, writes: Iterable[Write]) -> None:
        """In as few transactions as etcd allows."""
        operations: list[Any] = []
        size = 0
        for key, value in writes:
            size += (more := len(key) + len(value or b""))
            if len(operations) == MOST_OPERATIONS or (operations and size > _MOST_BYTES):
                await self.transact(operations)
                operations, size = [], more
            operations.append(operation(key, value))
        if operations:
            await self.transact(operations)

    async def commit(self, writes: Iterable[drafts.Write]) -> None:
        await self.transact([operation(key.encode(), value, end.encode()) for key, value, end in writes])

    async def clear(self) -> None:
        """Delete all of the fleet's keys but the format key."""
        start, mark = ROOT.encode(), FORMAT_KEY.encode()
        await self.transact([operation(start, None, mark), operation(mark + b"\0", None, start[:-1] + b"0")])

    async def release(self, format: int, also: Sequence[Write] = ()) -> None:
        await self.transact([etcd.put(FORMAT_KEY, b"%d" % format), *(operation(*it) for it in also)])
