from hypothesis import given, settings
from hypothesis import strategies as st

from astraray_control.scheduling.autoscaling import Autoscaler
from tests.controlplane.fleets import Fleet


class Autoscaled(Fleet):
    def __init__(self, low=1, high=10, toml="concurrency = 2"):
        super().__init__(nodes=4)
        self.toml = f"{toml}\n[scale]\nmin_clusters = {low}\nmax_clusters = {high}\ndown_after = 10"
        self.autoscaler = Autoscaler()
        self.deploy(self.toml).settle()

    def load(self, *demands, agents=True):
        """Return the app's size after each of these seconds."""
        sizes = []
        for demand in demands:
            self.now += 1
            self.commit(
                self.autoscaler.decide(self.app, self.scene.version, demand, bool(self.clusters("starting")), self.now)
            )
            sizes.append((self.settle() if agents else self.schedule()).scene.count(True))
        return sizes


def test_an_app_grows_in_one_step_up_to_its_maximum():
    assert Autoscaled().load(2, 2.5, 16, 500) == [1, 2, 8, 10]


def test_a_batch_counts_as_one_slot_for_each_item():
    assert Autoscaled(toml="concurrency = 2\n[batch]\nsize = 8").load(16, 17) == [1, 2]


def test_an_app_shrinks_only_after_a_whole_period_and_not_below_its_minimum():
    assert Autoscaled(low=2).load(16, 8, *[0] * 11) == [8] * 11 + [4, 2]


def test_load_that_comes_and_goes_changes_nothing():
    fleet = Autoscaled()
    fleet.load(12)
    before = len(fleet.log)
    assert set(fleet.load(*[0, 3, 0, 0, 0, 0, 0, 12] * 10)) == {6}
    assert len(fleet.log) == before


def test_clusters_that_are_slow_to_start_are_not_dropped_before_they_could_serve():
    assert set(Autoscaled().load(8, *[0] * 30, agents=False)) == {4}


def test_an_idle_app_holds_nothing_and_one_request_wakes_it():
    fleet = Autoscaled(low=0)
    assert fleet.load(*[0] * 12)[-2:] == [1, 0]
    assert not fleet.claims()
    assert fleet.load(1) == [1]


def test_a_deploy_to_an_idle_app_shows_that_the_version_works():
    fleet = Autoscaled(low=0)
    fleet.load(*[0] * 12)
    assert fleet.deploy(fleet.toml, code="new").settle().app.history == (1, 2)
    assert fleet.load(*[0] * 12)[-1] == 0


def test_a_scheduler_that_has_just_taken_over_does_not_shrink_the_app():
    fleet = Autoscaled()
    fleet.load(16)
    fleet.autoscaler = Autoscaler()
    assert set(fleet.load(*[0] * 10)) == {8}


def test_time_without_etcd_does_not_count_as_time_without_load():
    fleet = Autoscaled()
    fleet.load(16)
    fleet.now += 600
    assert set(fleet.load(*[0] * 10)) == {8}


@settings(max_examples=30)
@given(st.lists(st.tuples(st.floats(0, 40), st.booleans(), st.booleans()), max_size=40))
def test_an_app_never_passes_its_maximum_plus_the_surge(seconds):
    fleet = Autoscaled(low=0, high=5)
    for second, (demand, deploys, agents) in enumerate(seconds):
        if deploys:
            fleet.deploy(fleet.toml, code=str(second))
        assert fleet.load(demand, agents=agents) <= [5]
        assert fleet.scene.count() <= 6
