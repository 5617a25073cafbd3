"""These tests check the fair-prefill policies on their own, without vLLM."""

from hypothesis import given
from hypothesis import strategies as st

from rigserve.patches.scheduler.prefill import SMALLEST_CAP, TOKEN_GAP_S, PrefillCap, split_budget


@given(st.lists(st.integers(1, 5000), max_size=8), st.integers(0, 2048), st.booleans())
def test_shares_fill_the_budget_and_starve_neither_the_oldest_nor_a_newcomer(remaining, budget, admitting):
    shares = split_budget(remaining, budget, admitting)
    assert all(0 <= share <= left for share, left in zip(shares, remaining, strict=True))
    kept = min(128, budget // 2) * admitting
    assert sum(shares) == min(sum(remaining), budget - kept)
    assert not remaining or shares[0] >= min(remaining[0], (budget - kept) / 2)


def test_a_short_prompt_passes_a_long_one_and_two_long_ones_go_in_order():
    assert split_budget([60_000, 300], 2048, False) == [1748, 300]
    assert split_budget([50_000, 60_000], 2048, False) == [2048, 0]


@given(st.integers(1, 10), st.floats(0, 0.05), st.floats(1e-5, 1e-2))
def test_the_cap_converges_to_where_a_round_of_steps_takes_the_gap(stages, fixed_s, token_s):
    cap, now = PrefillCap(stages, 2048), 0.0
    for _ in range(60 * stages):
        now += fixed_s + token_s * cap.tokens
        cap.observe(now, cap.tokens)
    best = min(max((TOKEN_GAP_S / stages - fixed_s) / token_s, SMALLEST_CAP), 2048)
    assert 0.9 * best <= cap.tokens <= 1.02 * best
