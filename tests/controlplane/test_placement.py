import re
from collections import Counter

import pytest

from astraray_control.scheduling.capacity import misfit
from tests.controlplane.fleets import PLATFORM, Fleet, joined, manifest


def fleet_of(**nodes):
    fleet = Fleet()
    fleet.commit(*(joined(name, **shape) for name, shape in nodes.items()))
    return fleet


def test_clusters_spread_evenly_even_when_one_node_could_hold_them_all():
    fleet = fleet_of(big={"cpus": 64}, a={}, b={}).deploy("[scale]\nclusters = 2").settle().scale(6, 6).settle()
    assert Counter(cluster.node for cluster in fleet.clusters()) == {"big": 2, "a": 2, "b": 2}


def test_members_get_a_node_each_where_there_are_enough():
    fleet = Fleet(nodes=6).deploy("[scale]\nclusters = 2\n[workers.a]\ncount = 2").settle()
    assert len({claim.node for claim in fleet.claims()}) == 6


def test_with_few_nodes_one_lost_node_touches_one_cluster():
    fleet = Fleet(nodes=3).deploy("[scale]\nclusters = 3\n[workers.a]\ncount = 2").settle()
    assert sorted(node for node, _ in {(claim.node, claim.cluster) for claim in fleet.claims()}) == ["n0", "n1", "n2"]


def test_gpu_nodes_are_kept_for_those_who_need_them():
    fleet = fleet_of(gpu={"cpus": 64, "gpus": 1}, plain={"cpus": 1}).deploy().settle()
    assert [claim.node for claim in fleet.claims()] == ["plain"]
    assert [claim.node for claim in fleet.deploy("[head]\ngpus = 1").settle().claims()] == ["gpu"]


def test_a_cluster_that_fits_only_when_packed_tightly_is_placed():
    fleet = fleet_of(a={"cpus": 4}, b={"cpus": 3}).deploy("[head]\ncpus = 3\n[workers.w]\ncount = 2\ncpus = 2")
    assert [claim.node for claim in fleet.settle().claims()] == ["b", "a", "a"]


def test_fractions_of_a_cpu_add_up_exactly():
    assert len(Fleet(nodes=1, cpus=1).deploy("[scale]\nclusters = 11\n[head]\ncpus = 0.1").settle().clusters()) == 10


def test_memory_limits_a_node_as_cpus_do():
    assert len(Fleet(nodes=1).deploy('[scale]\nclusters = 4\n[head]\nmemory = "30GiB"').settle().clusters()) == 2


def test_a_cluster_is_placed_whole_or_not_at_all():
    fleet = Fleet(nodes=1, cpus=2).deploy("[workers.a]\ncount = 2").settle()
    assert not fleet.claims()
    assert fleet.waiting == "a worker of [workers.a] needs 1 CPU, 1 GiB: 1 node is full"


def test_the_reason_for_waiting_accounts_for_every_node():
    fleet = fleet_of(full={}, also={}, small={"cpus": 1}, arm={"platform": "linux-aarch64"}, a={}, b={}, c={})
    fleet.silent.add("a")
    fleet.drain("b").lose("c").deploy("[scale]\nclusters = 3\n[head]\ncpus = 4").settle()
    assert {cluster.node for cluster in fleet.clusters()} == {"full", "also"}
    assert fleet.waiting == (
        "the head needs 4 CPUs, 1 GiB: 2 nodes are full, 1 node is draining, 1 node is not linux-64, "
        "1 node is silent, 1 node is too small"
    )


@pytest.mark.parametrize(
    ("nodes", "toml", "platform", "message"),
    [
        (0, "", PLATFORM, "the fleet has no nodes"),
        (2, "", "osx-arm64", "for osx-arm64, and the nodes are linux-64"),
        (2, "[head]\ncpus = 5", PLATFORM, "the head needs 5 CPUs, 1 GiB, which fits no node: the largest has 4 CPUs"),
        (2, "[workers.a]\ngpus = 1", PLATFORM, r"\[workers.a\] needs 1 CPU, 1 GiB, 1 GPU, which fits no node"),
        (2, "[workers.a]\ncount = 8", PLATFORM, "one cluster needs 9 CPUs, 9 GiB for its 9 members"),
    ],
)
def test_a_shape_that_can_never_fit_is_refused_with_its_cause(nodes, toml, platform, message):
    assert re.search(message, misfit(Fleet(nodes).world.vacancies, manifest(toml), platform))


def test_a_full_node_counts_towards_a_fit_and_a_lost_one_does_not():
    fleet = Fleet(nodes=2).deploy("[scale]\nclusters = 8").settle()
    assert not misfit(fleet.world.vacancies, manifest("[workers.a]\ncount = 7"), PLATFORM)
    assert "the fleet's 1 node(s)" in misfit(
        fleet.lose("n0").world.vacancies, manifest("[workers.a]\ncount = 7"), PLATFORM
    )
