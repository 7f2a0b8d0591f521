"""The gRPC service `Checkup`, and the facts that it gathers. `astraray doctor` judges them."""

import asyncio
import contextlib
import http.client
import os
import ssl
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import grpc
from pyetcd import etcdrpc as rpc

from astraray.channels import Channels
from astraray.tls import Identity
from astraray_control.access import Context
from astraray_control.presence import Presence
from astraray_proto import checkup_pb2 as pb
from astraray_proto import checkup_pb2_grpc

RULES = {"TellTime": ("admin", "deployer", "caller"), "Examine": ("admin",)}
INTERNAL_RULES = {"TellTime": ("node", "gateway", "relay")}
_TIMEOUT = 3
_ALARMS = {1: "NOSPACE", 2: "CORRUPT"}
_SYNCS = "etcd_disk_wal_fsync_duration_seconds"
_ENOUGH_SYNCS = 100


@dataclass
class Checkup(checkup_pb2_grpc.CheckupServicer):
    _presence: Presence
    _state: Path
    _etcds: Sequence[tuple[Sequence[str], Identity | None]]

    async def TellTime(self, request: pb.TellTimeRequest, context: Context) -> pb.ServerTime:
        return pb.ServerTime(now=time.time(), servers=self._presence.directory())

    async def Examine(self, request: pb.ExamineRequest, context: Context) -> pb.Examination:
        found = await asyncio.gather(*(examine_etcd(urls, identity) for urls, identity in self._etcds if urls))
        return pb.Examination(disk=examine_disk(self._state), etcd=found)


def examine_disk(path: Path) -> pb.Disk:
    found = os.statvfs(path)
    size, free = found.f_blocks * found.f_frsize, found.f_bavail * found.f_frsize
    return pb.Disk(path=str(path), size=size, free=free, out_of_inodes=bool(found.f_files and not found.f_favail))


async def examine_etcd(endpoints: Sequence[str], identity: Identity | None) -> pb.EtcdCluster:
    return pb.EtcdCluster(members=await asyncio.gather(*(_examine_member(url, identity) for url in endpoints)))


async def _examine_member(endpoint: str, identity: Identity | None) -> pb.EtcdMember:
    address, member = (
        urlsplit(endpoint if "://" in endpoint else f"//{endpoint}").netloc,
        pb.EtcdMember(endpoint=endpoint),
    )
    try:
        files = (identity.ca, identity.key, identity.certificate) if identity else ()
        credentials = grpc.ssl_channel_credentials(*map(Path.read_bytes, files)) if files else None
        async with Channels([address], credentials, {"grpc.keepalive_time_ms": 60_000}).current as channel:
            stub = rpc.MaintenanceStub(channel)
            status = await stub.Status(rpc.StatusRequest(), timeout=_TIMEOUT)
            member.version, member.size = status.version, status.dbSize
            # A member goes on naming a leader for a moment after it is gone. The alarms take a majority to answer.
            with contextlib.suppress(grpc.aio.AioRpcError):
                if status.leader:
                    raised = await stub.Alarm(rpc.AlarmRequest(action=rpc.AlarmRequest.GET), timeout=_TIMEOUT)
                    member.alarms.extend(sorted({_ALARMS.get(it.alarm, str(it.alarm)) for it in raised.alarms}))
                    member.has_leader = True
    except grpc.aio.AioRpcError as failure:
        member.error = (failure.details() or failure.code().name).rpartition("last error: ")[2][:200]
        return member
    except OSError as error:
        member.error = str(error)
        return member
    with contextlib.suppress(OSError, ValueError, http.client.HTTPException):  # a proxy may pass on gRPC alone
        figures = await asyncio.to_thread(_metrics, address, identity)
        member.quota = max(0, int(figures.get("etcd_server_quota_backend_bytes", 0)))
        member.size_in_use = int(figures.get("etcd_mvcc_db_total_size_in_use_in_bytes", 0))
        if (syncs := figures.get(f"{_SYNCS}_count", 0)) >= _ENOUGH_SYNCS:
            member.slow_writes = 1 - figures.get(f'{_SYNCS}_bucket{{le="0.128"}}', syncs) / syncs
    return member


def _metrics(address: str, identity: Identity | None) -> dict[str, float]:
    """Before 3.6, etcd tells its quota nowhere else."""
    connection = http.client.HTTPConnection(address, timeout=_TIMEOUT)
    if identity:
        context = ssl.create_default_context(cafile=identity.ca)
        context.load_cert_chain(identity.certificate, identity.key)
        connection = http.client.HTTPSConnection(address, timeout=_TIMEOUT, context=context)
    with contextlib.closing(connection):
        connection.request("GET", "/metrics")
        lines = connection.getresponse().read(2**22).decode().splitlines()
    pairs = (line.rpartition(" ") for line in lines if line.startswith("etcd_"))
    return {name: float(value) for name, _, value in pairs}
