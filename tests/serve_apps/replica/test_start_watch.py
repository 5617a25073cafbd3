"""Tests a start's deadlines and its summary, on a fake clock."""

import pytest

from rigserve.cluster.state.progress import Progress
from rigserve.serve_apps.replica.start_summary import start_summary, with_tuning
from rigserve.serve_apps.replica.start_watch import StartWatch
from tests.placement.launch.test_launch import launch


def ranks(*phases):
    return Progress("starting the engine", dict(enumerate(phases)), None)


@pytest.fixture
def watch():
    """Return a watch whose checks and tuning have taken 900 s, and whose load has just begun."""
    watch = StartWatch("cmp", start_deadline_s=7200, connect_deadline_s=120, now_s=0)
    for now_s, phase in ((0, "checking the cards"), (300, "tuning kernels"), (900, "starting the engine")):
        watch.observe(Progress(phase, {}, None), now_s)
    watch.begin_load(launch(), 900)
    return watch


@pytest.mark.parametrize("phase", ["connecting ranks", "checking links"])
def test_a_link_that_hangs_names_its_host_its_cards_and_the_remedy(watch, phase):
    stuck = ranks(phase, phase, *["loading weights"] * 4)
    watch.observe(stuck, 1000)
    watch.observe(stuck, 1119)
    with pytest.raises(TimeoutError, match=f"^still {phase} after 120 s, on GPU 0, 1 of host bw\\. ") as stop:
        watch.observe(stuck, 1121)
    assert all(words in str(stop.value) for words in ("p2p: false", "uvm_disable_hmm", "100%", "`interface`"))


def test_ranks_that_wait_for_a_slow_one_to_start_are_held_only_to_the_starts_deadline(watch):
    waiting = ranks("starting ranks", *["connecting ranks"] * 5)
    watch.observe(waiting, 1000)
    watch.observe(waiting, 8099)
    with pytest.raises(TimeoutError, match=r"^not started after 7200 s: rank 0 on host bw is starting ranks; rank 1"):
        watch.observe(waiting, 8101)


def test_the_summary_gives_each_stages_kernels_and_each_phases_time(watch):
    watch.observe(ranks(*["loading weights"] * 6), 930)
    watch.observe(ranks(*["starting the API"] * 6), 1930)
    rank = {"attention": "portable", "experts": "Marlin", "projections": "unquantised", "tuned": False}
    stages = [with_tuning(rank, None), with_tuning(rank, "tuning failed"), with_tuning(rank | {"tuned": True}, "X")]
    assert [each["tuned"] for each in stages] == [True, False, True]
    runs = "runs attention: portable; experts: Marlin; projections: unquantised."
    assert list(start_summary(stages, watch.phases_s, [])) == [
        f"Stage 0 {runs} It is tuned.",
        f"Stage 1 {runs} It is untuned, because tuning failed.",
        f"Stage 2 {runs} It is on an earlier tuning, because X.",
        "The start took 1930 s: checking the cards 300, tuning kernels 600, "
        "starting the engine 30, loading weights 1000.",
    ]
