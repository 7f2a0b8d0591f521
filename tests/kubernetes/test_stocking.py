from astraray_ops.kubernetes.pods import Pod
from astraray_ops.kubernetes.settings import Kind
from astraray_ops.kubernetes.stocking import LOST_FOR, STUCK_AFTER, TROUBLED_FOR, Orders, Stock
from astraray_proto.providers_pb2 import NodeUse

IDLE, BUSY = NodeUse(state="ready"), NodeUse(state="ready", claims=1)


def stock(**figures):
    return Stock(Kind(**{"cpus": 1, "memory": "1GiB", "max": 5, "spare": 1, "idle_timeout": 60} | figures), "new")


def pods(names, revision="new", **facts):
    return [Pod(name, "cpu", revision, **facts) for name in names]


def test_it_keeps_the_spares_and_what_waiting_claims_need_up_to_the_max():
    assert stock().decide([], {}, 0, 1) == Orders(create=1)
    assert stock().decide(pods("ab"), {"a": BUSY}, 0, 1) == Orders()
    assert stock().decide(pods("ab"), {"a": BUSY}, 2, 1) == Orders(create=2)
    assert stock().decide(pods("ab"), {"a": BUSY}, 99, 1) == Orders(create=3)


def test_a_doomed_pod_is_replaced_at_once_even_at_the_max_and_deleted_only_when_empty():
    doomed, full = pods("a", doomed="it is disrupted"), stock(max=1)
    assert full.decide(doomed, {"a": BUSY}, 0, 1) == Orders(create=1)
    assert not full.decide(doomed, {"a": NodeUse(state="draining", claims=1)}, 0, 1).delete
    assert list(full.decide(doomed, {"a": NodeUse(state="draining")}, 0, 1).delete) == ["a"]
    assert not full.decide(pods("ab", doomed="it is being deleted", deleted=True), {}, 1, 1).create


def test_a_surplus_goes_after_the_timeout_and_those_that_never_joined_go_first():
    shelf, uses = stock(), {"a": BUSY, "b": IDLE, "c": IDLE}
    assert shelf.decide(pods("abcd"), uses, 0, 1) == shelf.decide(pods("abcd"), uses, 0, 60) == Orders()
    orders = shelf.decide(pods("abcd"), uses, 0, 61)
    assert (list(orders.delete), list(orders.drain)) == (["d"], ["b"])


def test_demand_starts_the_timeout_again():
    shelf, uses = stock(), {"a": IDLE, "b": IDLE}
    for now, needed in ((1, 0), (50, 1), (51, 0), (100, 0)):
        assert shelf.decide(pods("ab"), uses, needed, now) == Orders()


def test_a_lower_max_takes_idle_pods_first_and_then_busy_ones_in_turn():
    shelf, uses = stock(max=1), {"a": BUSY, "b": BUSY, "c": BUSY, "d": IDLE}
    assert list(shelf.decide(pods("abcd"), uses, 0, 1).drain) == ["d"]
    assert list(shelf.decide(pods("abc"), uses, 0, 1).drain) == ["a"]
    assert shelf.decide(pods("abc"), uses | {"a": NodeUse(state="draining", claims=1)}, 0, 1) == Orders()


def test_new_settings_take_no_running_pod_until_one_of_theirs_has_joined():
    shelf, old, uses = stock(spare=0), pods("ab", "old"), {"a": BUSY, "b": BUSY}
    assert shelf.decide(old, uses, 0, 1) == Orders(create=1)
    assert shelf.decide(old + pods("c"), uses, 0, 9999) == Orders()
    assert list(shelf.decide(old + pods("c"), uses | {"c": IDLE}, 0, 9999).drain) == ["a"]


def test_a_lost_node_is_replaced_at_once_and_its_pod_gets_time_to_restart():
    shelf, uses = stock(), {"a": NodeUse(state="lost")}
    assert shelf.decide(pods("a"), uses, 0, 1) == Orders(create=1)
    assert list(shelf.decide(pods("ab"), uses, 0, 1 + LOST_FOR).delete) == ["a"]
    assert list(shelf.decide(pods("b", finished=True), {}, 0, 1).delete) == ["b"]


def test_trouble_outlasts_the_pod_that_showed_it():
    shelf, stuck = stock(), pods("a", stuck="Unschedulable: no room")
    troubles = []
    for now, them in ((1, stuck), (2 + STUCK_AFTER, stuck), (100, []), (100 + TROUBLED_FOR, [])):
        shelf.decide(them, {}, 0, now)
        troubles.append(bool(shelf.trouble))
    assert troubles == [False, True, True, False]
