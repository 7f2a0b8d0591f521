import pytest

from astraray.links import TICK
from astraray_control.nodes.silences import Silences


def after(silences, seconds, beating=(), blind=False):
    for _ in range(round(seconds / TICK)):
        silences.hear(beating)
        silences.tick(blind=blind)
    return silences.suspects, silences.overdue()


@pytest.mark.parametrize(("heartbeat", "grace"), [(1, 10), (30, 91)])
def test_two_missed_heartbeats_make_a_suspect_and_the_grace_period_a_loss(heartbeat, grace):
    silences = Silences(heartbeat)
    silences.hear(["quiet"])
    assert after(silences, 2 * heartbeat, ["busy"]) == (set(), [])
    assert after(silences, grace - 2 * heartbeat - TICK, ["busy"]) == ({"quiet"}, [])
    assert after(silences, TICK, ["busy"]) == ({"quiet"}, ["quiet"])
    assert silences.hear(["quiet", "busy"]) == {"quiet"}
    assert silences.overdue() == []


def test_time_without_etcd_does_not_count_towards_a_loss():
    silences = Silences(1)
    silences.expect("away")
    assert after(silences, 60, blind=True) == ({"away"}, [])
    assert after(silences, 9)[1] == []
    assert after(silences, 1)[1] == ["away"]
