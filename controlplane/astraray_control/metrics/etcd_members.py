"""How each member of etcd fares, from its own metrics page.

A certificate that can read that page can rewrite the fleet. Servers hold one anyway, so Prometheus need not.
"""

import asyncio
import http.client
import re
import ssl
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from astraray.figures import Figure
from astraray.tls import Identity

_EVERY, _TIMEOUT, _MOST_BYTES = 10, 3, 2**23
_LEADER = "etcd_server_has_leader"
_PASSED_ON = {
    "etcd_mvcc_db_total_size_in_bytes": Figure("gauge", "etcd_bytes", "The size of a member's database", 0),
    "etcd_server_quota_backend_bytes": Figure("gauge", "etcd_quota_bytes", "The size at which it is full", 0),
    "etcd_disk_wal_fsync_duration_seconds_count": Figure("counter", "etcd_syncs", "Syncs of its log to disk", 0),
    "etcd_disk_wal_fsync_duration_seconds_sum": Figure("counter", "etcd_sync_seconds", "The time that they took", 0),
}
_LINE = re.compile(rf"^({'|'.join([_LEADER, *_PASSED_ON])}) (\S+)$", re.MULTILINE)


def read_member(address: str, identity: Identity | None) -> dict[str, float]:
    """Return nothing if it does not answer. This blocks."""
    try:
        connection = http.client.HTTPConnection(address, timeout=_TIMEOUT)
        if identity:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.load_verify_locations(identity.ca)
            context.load_cert_chain(identity.certificate, identity.key)
            connection = http.client.HTTPSConnection(address, timeout=_TIMEOUT, context=context)
        try:
            connection.request("GET", "/metrics")
            page = connection.getresponse().read(_MOST_BYTES).decode(errors="replace")
        finally:
            connection.close()
        return {name: float(value) for name, value in _LINE.findall(page)}
    except (OSError, ValueError, http.client.HTTPException):
        return {}


class EtcdMembers:
    def __init__(self, endpoints: Mapping[str, Identity | None]) -> None:
        self._identities = {urlsplit(url if "://" in url else f"//{url}").netloc: it for url, it in endpoints.items()}
        self._read: dict[str, dict[str, float]] = {}

    async def run(self) -> None:
        while True:
            for address, identity in self._identities.items():
                self._read[address] = await asyncio.to_thread(read_member, address, identity)
            await asyncio.sleep(_EVERY)

    def figures(self) -> Iterator[Figure]:
        up = {member: found.get(_LEADER, 0) for member, found in self._read.items()}
        yield Figure("gauge", "etcd_member_up", "Whether a member of etcd answers, and has a leader", up, "member")
        for theirs, ours in _PASSED_ON.items():
            values = {member: found[theirs] for member, found in self._read.items() if theirs in found}
            yield Figure(ours.kind, ours.name, ours.meaning, values, "member")
