"""An agent's figures. Its requests are counted by the servers, so a fleet need not scrape its nodes for those."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from astraray import folders, vitals
from astraray.artifacts.peer import Peer
from astraray.figures import Figure
from astraray.tls import Identity
from astraray_agent.attendance import Attendance
from astraray_agent.claims import Claims
from astraray_proto.internal_pb2 import ClaimReport


def agent_figures(
    claims: Claims, attendance: Attendance, peer: Peer, identity: Identity, state: Path
) -> Iterator[Figure]:
    phases: Counter[tuple[str, str]] = Counter()
    running: Counter[str] = Counter()
    queued: Counter[str] = Counter()
    for report in claims.reported.claims:
        app = report.claim.partition(".")[0]
        phases[app, ClaimReport.Phase.Name(report.phase).lower()] += 1
        running[app] += report.running
        queued[app] += report.queued
    yield Figure("gauge", "connected", "Whether it is in touch with a server", attendance.connected)
    yield Figure("gauge", "agent_claims", "Heads and workers on this node", phases, "app phase")
    yield Figure("gauge", "requests_running", "Requests that its heads are running", running, "app")
    yield Figure("gauge", "requests_queued", "Requests that wait in its heads' queues", queued, "app")
    yield Figure("counter", "p2p_bytes", "Bytes of shards", {"sent": peer.sent, "received": peer.received}, "direction")
    yield from vitals.certificates(identity)
    yield from vitals.disks({"state": state, "cache": folders.cache()})
