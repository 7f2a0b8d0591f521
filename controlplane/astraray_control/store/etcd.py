"""The few etcd calls that we make, on the stubs of etcd-sdk-python, with failover between members."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any
from urllib.parse import urlsplit

import grpc
from pyetcd import etcdrpc as rpc

from astraray.channels import Channels
from astraray.errors import AstraRayError, InvalidInput, Unavailable
from astraray.tls import Identity, is_loopback

MAX_OPERATIONS = 128
_TIMEOUT = 3
_PAGE = 5000
# A member that is cut off from its leader then says so, instead of keeping a watch silent.
_NEEDS_LEADER = (("hasleader", "true"),)
# etcd hangs up on a client that pings more often than every 5 s.
_OPTIONS = {"grpc.keepalive_time_ms": 6000, "grpc.http2.bdp_probe": 0, "grpc.http2.lookahead_bytes": 2**24}


class Full(AstraRayError):
    code, http_status, grpc_status = "store_full", 507, "FAILED_PRECONDITION"


def put(key: str, value: bytes, lease: int = 0) -> Any:
    return rpc.RequestOp(request_put=rpc.PutRequest(key=key.encode(), value=value, lease=lease))


def delete(key: str) -> Any:
    return rpc.RequestOp(request_delete_range=rpc.DeleteRangeRequest(key=key.encode()))


def unchanged(key: str, revision: int) -> Any:
    """Holds if the key was last written at `revision`. Zero means that it does not exist."""
    return rpc.Compare(key=key.encode(), target=rpc.Compare.MOD, result=rpc.Compare.EQUAL, mod_revision=revision)


def _end(prefix: str) -> bytes:
    return prefix[:-1].encode() + bytes([ord(prefix[-1]) + 1])


class Etcd:
    """Any call may raise `Unavailable`, and a write that did may still have been applied."""

    def __init__(self, endpoints: Sequence[str], identity: Identity | None) -> None:
        urls = [urlsplit(endpoint if "://" in endpoint else f"//{endpoint}") for endpoint in endpoints]
        credentials = None
        if identity:
            files = identity.ca, identity.key, identity.certificate
            credentials = grpc.ssl_channel_credentials(*(file.read_bytes() for file in files))
        elif not all(url.scheme != "https" and is_loopback(url.hostname or "") for url in urls):
            raise InvalidInput("this etcd needs TLS: give --etcd-ca, --etcd-cert and --etcd-key")
        self._channels = Channels((url.netloc for url in urls), credentials, _OPTIONS)

    async def close(self) -> None:
        await self._channels.close()

    async def get(self, key: str) -> tuple[Any | None, int]:
        """Return a key's record, if it exists, and etcd's revision."""
        reply = await self._read(rpc.RangeRequest(key=key.encode()))
        return next(iter(reply.kvs), None), reply.header.revision

    async def scan(self, prefix: str, revision: int, skip: str = "") -> AsyncIterator[Any]:
        """Page through the records under a prefix as they were at one revision, less those under `skip`."""
        spans = [(prefix.encode(), skip.encode()), (_end(skip), _end(prefix))] if skip else []
        for start, end in spans or [(prefix.encode(), _end(prefix))]:
            more = True
            while more:
                reply = await self._read(rpc.RangeRequest(key=start, range_end=end, limit=_PAGE, revision=revision))
                for record in reply.kvs:
                    start = record.key + b"\0"
                    yield record
                more = reply.more

    async def latest(self, prefix: str, limit: int, before: int = 0) -> list[Any]:
        """Return the records under a prefix that were written last, the newest first."""
        newest = max(before - 1, 1) if before else 0
        return await self._descending(prefix, sort_target=rpc.RangeRequest.MOD, limit=limit, max_mod_revision=newest)

    async def last_key(self, prefix: str) -> bytes:
        records = await self._descending(prefix, sort_target=rpc.RangeRequest.KEY, limit=1, keys_only=True)
        return bytes(records[0].key) if records else b""

    async def transact(self, compares: Sequence[Any], operations: Sequence[Any]) -> tuple[bool, int]:
        reply = await self._call(rpc.KVStub, "Txn", rpc.TxnRequest(compare=compares, success=operations))
        return reply.succeeded, reply.header.revision

    async def grant(self, ttl: int) -> int:
        return int((await self._call(rpc.LeaseStub, "LeaseGrant", rpc.LeaseGrantRequest(TTL=ttl))).ID)

    async def revoke(self, lease: int) -> None:
        await self._call(rpc.LeaseStub, "LeaseRevoke", rpc.LeaseRevokeRequest(ID=lease))

    async def renew(self, lease: int) -> bool:
        channel = self._channels.current
        requests = iter([rpc.LeaseKeepAliveRequest(ID=lease)])
        try:
            call = rpc.LeaseStub(channel).LeaseKeepAlive(requests, timeout=1.5, metadata=_NEEDS_LEADER)
            return any([reply.TTL > 0 async for reply in call])
        except grpc.aio.AioRpcError as failure:
            raise self._explain(channel, failure) from None

    async def watch(self, prefix: str, after: int) -> AsyncGenerator[Any]:
        channel = self._channels.current
        create = rpc.WatchCreateRequest(key=prefix.encode(), range_end=_end(prefix), start_revision=after + 1)
        call = rpc.WatchStub(channel).Watch(iter([rpc.WatchRequest(create_request=create)]), metadata=_NEEDS_LEADER)
        try:
            async for reply in call:
                yield reply
        except grpc.aio.AioRpcError as failure:
            raise self._explain(channel, failure) from None
        finally:
            call.cancel()

    async def _descending(self, prefix: str, **options: int) -> list[Any]:
        span = {"key": prefix.encode(), "range_end": _end(prefix)}
        return list((await self._read(rpc.RangeRequest(sort_order=rpc.RangeRequest.DESCEND, **span, **options))).kvs)

    async def _read(self, request: Any) -> Any:
        for _ in self._channels.addresses[1:]:
            try:
                return await self._call(rpc.KVStub, "Range", request)
            except Unavailable:
                continue
        return await self._call(rpc.KVStub, "Range", request)

    async def _call(self, stub: Any, method: str, request: Any) -> Any:
        channel = self._channels.current
        try:
            return await getattr(stub(channel), method)(request, timeout=_TIMEOUT, metadata=_NEEDS_LEADER)
        except grpc.aio.AioRpcError as failure:
            if "database space exceeded" in (failure.details() or ""):
                raise await self._full() from None
            raise self._explain(channel, failure) from None

    async def _full(self) -> Full:
        _, revision = await self.get("revision")  # a full etcd still reads
        # Without --physical, defrag may run before the compaction has freed anything.
        remedy = f"compaction --physical {revision}", "defrag", "alarm disarm"
        return Full(
            "etcd is full, so nothing can change; running apps keep serving. Free its space with "
            + ", then ".join(f"`astraray admin etcdctl -- {arguments}`" for arguments in remedy)
            + ". If it fills again at once, restart it with a larger --quota-backend-bytes"
        )

    def _explain(self, channel: grpc.aio.Channel, failure: grpc.aio.AioRpcError) -> AstraRayError:
        detail = failure.details() or failure.code().name
        self._channels.failed(channel)
        return Unavailable(
            f"etcd at {', '.join(self._channels.addresses)} does not answer or has no leader, so nothing can change; "
            f"running apps keep serving. Start a majority of its members, then try again ({detail[:160]})"
        )
