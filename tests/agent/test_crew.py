import pytest

from astraray.links import SILENT_TICKS
from astraray_agent.crew import Crew, Member, Orders, Pulse, health

GROUPS = {"a": "detect", "b": "recognize", "c": "recognize"}
COUNTS = {"detect": 1, "recognize": 2, "spare": 0}
LEAVING = Pulse(leaving=True)


class Line:
    """A link on which nothing arrives."""

    congested = aborted = False
    quiet = 0

    def tick(self):
        self.quiet += 1
        return self.quiet - 1

    def send(self, orders):
        self.orders = orders

    def abort(self):
        self.aborted = True


@pytest.mark.parametrize(
    ("b", "in_ray", "expected"),
    [
        (Member(), "abc", "well"),
        (Member(silent=True), "abc", "doubtful"),
        (None, "abc", "doubtful"),
        (Member(silent=True), "ac", "well"),
        (Member(pulse=LEAVING), "abc", "short"),
        (Member(pulse=LEAVING, silent=True), "abc", "doubtful"),
        (Member(pulse=LEAVING, silent=True, dismissed=True), "abc", "short"),
        (Member(), "bc", "short"),
    ],
)
def test_health_follows_the_workers_that_ray_may_still_use(b, in_ray, expected):
    members = {"a": Member(), "c": Member()} | ({"b": b} if b else {})
    assert health(members, set(in_ray), GROUPS, COUNTS) == expected


def test_a_leaving_worker_stays_only_for_the_runs_that_had_begun():
    crew, line = Crew(), Line()
    crew.members["a"] = Member(line, LEAVING)
    for runs, grace in (([1, 2], None), ([2, 3], None), ([3], 10), ([], 0)):
        crew.command(runs, 10)
        assert line.orders == Orders(grace=grace)


def test_a_silent_worker_has_vanished_but_one_that_hung_up_has_not():
    crew, line = Crew(), Line()
    crew.members = {"frozen": Member(line), "killed": Member()}
    for _ in range(SILENT_TICKS):
        crew.tick()
    assert not crew.has_vanished("frozen")
    crew.tick()
    assert [crew.has_vanished(claim) for claim in ("frozen", "killed", "unknown")] == [True, False, False]

    crew.forget_all_but(["frozen"])
    assert list(crew.members) == ["frozen"] and not line.aborted
    crew.forget_all_but([])
    assert line.aborted
