"""Tests how many replicas the autoscaler asks for."""

from hypothesis import given
from hypothesis import strategies as st

from rigserve.serve_apps.replica.autoscaling import ReplicaLoad, replicas_wanted


def wanted(*loads, max_fit=8):
    return replicas_wanted(sum(load.demand(max_seqs=8) for load in loads), len(loads), max_fit)


def test_a_queue_adds_replicas_up_to_what_fits():
    assert wanted(ReplicaLoad(8, 0, 0.2)) == 1
    assert wanted(ReplicaLoad(9, 1, 0.2)) == 2
    assert wanted(ReplicaLoad(40, 32, 0.2)) == 5
    assert wanted(ReplicaLoad(40, 32, 0.2), max_fit=3) == 3


def test_a_full_cache_adds_a_replica_though_sequences_are_free():
    assert wanted(ReplicaLoad(2, 0, 0.95)) == 2
    assert wanted(ReplicaLoad(2, 1, 0.6)) == 2


def test_a_replica_goes_only_when_the_rest_would_have_room_to_spare():
    assert wanted(ReplicaLoad(3, 0, 0.1), ReplicaLoad(3, 0, 0.1)) == 2
    assert wanted(ReplicaLoad(3, 0, 0.1), ReplicaLoad(2, 0, 0.1)) == 1
    assert wanted(ReplicaLoad(1, 0, 0.5), ReplicaLoad(1, 0, 0.5)) == 2


@given(st.floats(0, 50), st.integers(1, 10), st.integers(0, 10))
def test_steady_demand_settles_in_one_step_within_the_hardware(demand, target, max_fit):
    count = replicas_wanted(demand, target, max_fit)
    assert 1 <= count <= max(target, max_fit)
    assert replicas_wanted(demand, count, max_fit) == count
