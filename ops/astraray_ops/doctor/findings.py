"""From facts to findings. No I/O."""

import datetime
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from msgspec import Struct

from astraray.sizes import format_size
from astraray_proto.api_pb2 import AppStatus, NodeTotal
from astraray_proto.checkup_pb2 import Disk, EtcdCluster, EtcdMember

Level = Literal["ok", "warning", "failure"]
_ETCD_PAGE = "ops/runbooks/etcd.md"


class Finding(Struct, frozen=True):
    level: Level
    check: str
    subject: str
    found: str
    remedy: str = ""


def judge_disk(disk: Disk, where: str = "") -> Finding:
    subject, free = f"{disk.path}{where}", f"{format_size(disk.free)} of {format_size(disk.size)} is free"
    remedy = "Free some space, or give the agent a lower --cache-limit; see ops/runbooks/nodes.md#a-disk-is-full"
    if disk.out_of_inodes:
        return Finding("failure", "disk", subject, "it has no inode left", remedy)
    if disk.free < 256 * 2**20:
        return Finding("failure", "disk", subject, f"only {free}", remedy)
    if disk.free < min(disk.size / 10, 5 * 2**30):
        return Finding("warning", "disk", subject, f"only {free}", remedy)
    return Finding("ok", "disk", subject, free)


def judge_clock(server: str, sent: float, theirs: float, received: float) -> Finding:
    """The server read its clock at some time between our two readings, so a slow link is not taken for a skew."""
    ahead = min(max(theirs, sent), received) - theirs
    if abs(ahead) <= 2:
        return Finding("ok", "clock", server, "it agrees with this machine's")
    return Finding(
        "failure" if abs(ahead) > 60 else "warning",
        "clock",
        server,
        f"this machine's clock is {abs(ahead):,.0f} s {'ahead of' if ahead > 0 else 'behind'} the server's",
        "Turn on NTP on both (`timedatectl set-ntp true`): tokens, certificates and the order of logs go by the clock",
    )


def judge_certificate(subject: str, start: float, end: float, now: float, remedy: str) -> Finding:
    """One that renews itself does so long before its last tenth."""
    if now < start:
        return Finding(
            "failure", "certificate", subject, f"it is valid only from {_day(start)}", "Set this clock right"
        )
    if now > end:
        return Finding("failure", "certificate", subject, f"it expired on {_day(end)}", remedy)
    if end - now < min((end - start) / 10, 90 * 86400):
        return Finding("warning", "certificate", subject, f"it expires on {_day(end)}", remedy)
    return Finding("ok", "certificate", subject, f"valid until {_day(end)}")


def _day(time: float) -> str:
    return f"{datetime.datetime.fromtimestamp(time, datetime.UTC):%Y-%m-%d %H:%M} UTC"


def judge_etcd(cluster: EtcdCluster) -> Iterator[Finding]:
    works = any(member.has_leader for member in cluster.members)
    remedy = f"Start {'it, or let it reach the others' if works else 'a majority of the members'}"
    for member in cluster.members:
        if member.has_leader:
            yield Finding("ok", "etcd", member.endpoint, "it answers, and has a leader")
        else:
            found = f"it does not answer ({member.error})" if member.error else "it has no leader"
            level: Level = "warning" if works else "failure"
            yield Finding(level, "etcd", member.endpoint, found, f"{remedy}; see {_ETCD_PAGE}#etcd-is-down")
        if not member.error:
            yield _judge_version(member)
            yield _judge_space(member)
        if member.slow_writes > 0.01:
            found = f"{member.slow_writes:.0%} of its writes to disk took over 128 ms"
            advice = f"Give it an SSD of its own; see {_ETCD_PAGE}#etcd-is-slow"
            yield Finding("warning", "etcd-disk", member.endpoint, found, advice)
    for alarm in sorted({alarm for member in cluster.members for alarm in member.alarms}):
        advice = f"Compact, defragment and disarm it; see {_ETCD_PAGE}#etcd-is-full"
        if alarm != "NOSPACE":
            advice = "Replace the member that `astraray admin etcdctl -- alarm list` names, or restore a backup"
        subject = ",".join(sorted(member.endpoint for member in cluster.members))
        yield Finding("failure", "etcd-alarm", subject, f"the alarm {alarm} is raised, so nothing can change", advice)


def _judge_version(member: EtcdMember) -> Finding:
    version = tuple(map(int, re.findall(r"\d+", member.version)[:3]))
    level: Level = "failure"
    if version < (3, 4):
        flaw = "is older than 3.4, the first that AstraRay runs on"
    elif (3, 5, 0) <= version <= (3, 5, 2):
        flaw = "can lose committed writes in a crash"
    elif version < (3, 5, 18):
        level, flaw = "warning", "can lose a deletion from a watch at a compaction"
    else:
        return Finding("ok", "etcd-version", member.endpoint, member.version)
    remedy = "Use etcd 3.5.18 or later in production"
    return Finding(level, "etcd-version", member.endpoint, f"{member.version} {flaw}", remedy)


def _judge_space(member: EtcdMember) -> Finding:
    if not member.quota:
        return Finding("ok", "etcd-quota", member.endpoint, f"it takes {format_size(member.size)}, and tells no quota")
    found = f"it takes {format_size(member.size)} of {format_size(member.quota)}"
    if member.size < 0.8 * member.quota:
        return Finding("ok", "etcd-quota", member.endpoint, found)
    first = "Defragment it" if member.size_in_use < member.size / 2 else "Compact and defragment it, or raise its quota"
    level: Level = "failure" if member.size >= 0.95 * member.quota else "warning"
    return Finding(level, "etcd-quota", member.endpoint, found, f"{first}; see {_ETCD_PAGE}#etcd-is-full")


def judge_nodes(totals: Sequence[NodeTotal]) -> Iterator[Finding]:
    """Lost nodes are the daily business of evictable machines, so only a pool with none ready is remarked on."""
    for pool in sorted({total.pool for total in totals}) or ["default"]:
        counts = {total.state: total.nodes for total in totals if total.pool == pool}
        found = ", ".join(f"{count:,} {state}" for state, count in sorted(counts.items()) if count) or "it has no node"
        subject = f"pool {pool}"
        if "unknown" in counts:
            remedy = f"Start one; see {_ETCD_PAGE}#a-server-is-down"
            yield Finding("failure", "nodes", subject, "none of its servers answers", remedy)
        elif not counts.get("ready"):
            yield Finding("warning", "nodes", subject, found, "No app can start there; see ops/runbooks/nodes.md")
        else:
            yield Finding("ok", "nodes", subject, found)


def judge_apps(apps: Iterable[AppStatus]) -> Iterator[Finding]:
    for app in apps:
        if app.waiting or app.state in ("crashing", "failed"):
            why = app.waiting or app.failure.strip().rpartition("\n")[2]
            found = f"it is {app.state}, with {app.ready:,} of {app.wanted:,} clusters ready: {why[:200]}"
            remedy = f"Run `astraray status {app.name}`; see ops/runbooks/app-wont-start.md"
            yield Finding("warning", "app", app.name, found, remedy)
