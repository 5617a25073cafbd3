"""These tests run the real scheduler on simulated ranks, in a child process, as vLLM picks its platform once."""

import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.patches.scheduler import scenarios

pytestmark = pytest.mark.engine

RIGS = ["TP2 22,20,20,16, 160 W", "TP2 22,20,20,16, 240+ W", "TP2 30,12,12,12,12"]


@pytest.fixture(scope="module")
def run(tiny_glm):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda scenario, *args: pool.submit(scenario, str(tiny_glm), *args).result(300)


@pytest.mark.parametrize(("stages", "drafts"), [(1, 2), (2, 1), (4, 2), (5, 3)])
@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 100), marks=pytest.mark.long)])
def test_whatever_comes_between_two_chunks_tokens_are_right_and_no_page_leaks(run, stages, drafts, seeds):
    seen = sum((run(scenarios.random_life, stages, drafts, seed) for seed in seeds), Counter())
    events = {"arrivals between", "aborts between", "preemptions between", "preemptions", "hits", "stood", "dropped"}
    assert set(seen) == events


@pytest.mark.parametrize(("stages", "drafts"), [(2, 1), (4, 2), (5, 3)])
@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 100), marks=pytest.mark.long)])
def test_whatever_comes_at_full_depth_tokens_and_masks_are_right_and_no_page_leaks(run, stages, drafts, seeds):
    seen = sum((run(scenarios.random_life, stages, drafts, seed, True) for seed in seeds), Counter())
    events = {"arrivals between", "aborts between", "preemptions between", "hits", "skipped", "full depth"}
    assert set(seen) >= events | {"masks ahead", "mtp", "context", "broadcasts resumed", "snapshots restored"}


def test_a_chunk_continues_those_in_flight_after_a_neighbour_was_preempted_and_admitted_again(run):
    assert run(scenarios.random_life, 4, 2, 28, True)["preemptions"] > 0


@pytest.mark.parametrize(("streams", "most_each"), [(1, 4), (2, 2), (3, 2)])
def test_requests_that_copy_share_all_the_stages_and_widen_their_chunks(run, streams, most_each):
    most, widths = run(scenarios.chunks_in_flight, streams)
    assert (most.pop("all"), len(most), max(widths)) == (4, streams, 16)
    assert max(most.values()) >= most_each


def test_four_requests_that_copy_take_ordinary_steps(run):
    assert run(scenarios.chunks_in_flight, 4) == ({}, set())


@pytest.mark.parametrize("streams", [1, 2, 8])
def test_with_nothing_to_copy_context_drafts_change_no_step(run, streams):
    on, off = (run(scenarios.steps_with_nothing_to_copy, streams, deep) for deep in (True, False))
    assert on == off


@pytest.mark.parametrize("stages", [2, 4, 5])
def test_decodes_are_spread_evenly_as_requests_come_and_go(run, stages):
    for count, sizes in run(scenarios.groups_as_requests_come_and_go, stages):
        assert sum(sizes) == count
        assert max(sizes) - min(sizes) <= 1


def test_pipespec_backs_off_while_its_chunks_are_rolled_back_and_then_tries_again(run):
    turning, bad, good = run(scenarios.speculation_by_text)
    assert 40 < turning < 60
    assert (bad, good) == (0, 150)


def test_low_acceptance_is_warned_of_once_with_its_usual_cause(run):
    (warning,) = run(scenarios.warnings_by_acceptance, 0.2)
    assert "without its embedding" in warning
    assert run(scenarios.warnings_by_acceptance, 0.6) == []


@pytest.mark.parametrize("rig", RIGS)
def test_a_long_prompt_leaves_room_for_others_and_loses_nothing_alone(run, rig):
    ours, stock = (
        {neighbour: run(scenarios.long_prompt, rig, side, neighbour) for neighbour in (None, "decoding", "arriving")}
        for side in (False, True)
    )
    print(f"\n{rig}\n  ours: {ours}\n  vLLM: {stock}")
    assert ours["decoding"]["gap_s"] < 1 < stock["decoding"]["gap_s"]
    assert ours["arriving"]["short_s"] < 5 < stock["arriving"]["short_s"]
    assert ours[None]["first_token_s"] <= stock[None]["first_token_s"]
