"""These tests draft from a request's own text, with no engine."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rigserve.patches.context.drafter import ContextDrafter
from rigserve.patches.context.index import SLICE_TOKENS, NgramIndex
from rigserve.patches.context.widths import ChunkTimes, chunk_widths, copy_rates, mtp_rate

TIMES = ChunkTimes(chunk_widths(2, 2048)).assumed


def text(length, seed=0):
    return random.Random(seed).choices(range(150_000), k=length)


def drafter_after(prompt, output):
    drafter = ContextDrafter(prompt, len(prompt) + len(output) + 4096)
    for token in output:
        drafter.extend([token])
    return drafter


def drafts(drafter, count, skip=0):
    return drafter.match and drafter.draft(drafter.match, skip, count)


def best_width(drafter, times=TIMES):
    rates = copy_rates(drafter.survival(drafter.match), times, depth=4)
    return max(rates, key=rates.get)


def test_it_copies_from_the_prompt_and_from_the_output():
    prompt, fresh = text(500), text(40, seed=1)
    assert drafts(drafter_after(prompt, prompt[100:104]), 8, skip=3) == prompt[107:115]
    assert drafts(drafter_after(prompt, fresh + fresh[:5]), 8) == fresh[5:13]
    assert drafts(drafter_after(prompt, fresh), 8) is None


def test_a_copy_runs_on_into_itself():
    assert drafts(drafter_after([9], [1, 2, 3, 1, 2]), 7) == [3, 1, 2, 3, 1, 2, 3]


def test_after_a_changed_line_it_resumes_where_it_was_and_not_at_a_later_twin():
    body = text(300)
    prompt = body + body[110:112] + text(50, seed=1)
    drafter = drafter_after(prompt, body[:100] + text(7, seed=2) + body[110:112])
    assert (drafts(drafter, 8), drafter.match.resumes) == (body[112:120], True)


def test_a_long_prompt_is_indexed_from_its_end_a_slice_at_a_time():
    prompt = text(3 * SLICE_TOKENS)
    assert drafts(drafter_after(prompt, prompt[-50:-48]), 4) == prompt[-48:-44]
    assert drafts(drafter_after(prompt, prompt[50:52]), 4) is None
    across = 2 * SLICE_TOKENS - 5
    for start in (50, across):
        assert drafts(drafter_after(prompt, prompt[start : start + 10]), 4) == prompt[start + 10 : start + 14]


@given(*[st.lists(st.integers(0, 3), min_size=1, max_size=60)] * 2, st.integers(1, 40))
def test_a_match_is_always_true_of_the_text(prompt, output, step):
    drafter = ContextDrafter(prompt, len(prompt) + len(output))
    for start in range(0, len(output), step):
        drafter.extend(output[start : start + step])
        tokens = prompt + output[: start + step]
        if match := drafter.match:
            assert 0 < match.distance <= match.start < len(tokens)
            assert tokens[match.start :] == tokens[match.start - match.distance : -match.distance]


def test_the_index_gives_the_latest_occurrence_of_each_ngram():
    tokens = text(40)
    index = NgramIndex([*tokens, 7, *tokens[16:20], 8], 100)
    index.index_slice()
    index.append(tokens[4:20])
    assert index.earlier_ends().tolist() == [45, 45, 20, 20]
    assert index.match_lengths(np.array([45, 20, 3])).tolist() == [4, 16, 0]


def test_chunks_widen_as_a_copy_holds_and_a_short_match_does_not_beat_mtp():
    prompt = text(2000)
    short, middling, long = (drafter_after(prompt, prompt[:length]) for length in (2, 8, 1000))
    assert best_width(short) <= best_width(middling) < best_width(long) == 16
    beats = [max(copy_rates(each.survival(each.match), TIMES, 4).values()) for each in (short, middling)]
    assert beats[0] < mtp_rate(0.75, 2, TIMES) < beats[1]


def test_matches_that_keep_failing_stop_beating_mtp():
    """A summary quotes a few words and then goes its own way."""
    prompt, output = text(4000), []
    for number in range(60):
        output += prompt[60 * number : 60 * number + 8] + text(3, seed=number + 1)
    drafter = drafter_after(prompt, output + prompt[3800:3808])
    assert max(copy_rates(drafter.survival(drafter.match), TIMES, 4).values()) < mtp_rate(0.75, 2, TIMES)


def test_a_width_that_is_timed_as_slow_is_avoided_until_that_is_forgotten():
    prompt, times = text(2000), ChunkTimes(chunk_widths(2, 2048))
    drafter = drafter_after(prompt, prompt[:1000])
    for width, seconds in [(3, 0.013), (10, 0.023), (16, 0.2)] * 3:
        times.observe(width, seconds)
    assert best_width(drafter, times.measured) == 10
    for _ in range(64):
        times.observe(10, 0.023)
    assert best_width(drafter, times.measured) == 16


@pytest.mark.parametrize(
    ("drafts", "most", "widths"), [(2, 2048, [3, 6, 10, 16]), (8, 2048, [9, 10, 16]), (2, 8, [3, 6])]
)
def test_widths_start_at_an_mtp_step_and_fit_the_steps_budget(drafts, most, widths):
    assert chunk_widths(drafts, most) == widths
