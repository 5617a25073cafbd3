"""These tests put a real xgrammar matcher on a budget, with a clock that says what each call cost."""

from itertools import count

import torch
import xgrammar
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

from rigserve.patches.scheduler.grammar_budget import BURST_S, PER_MASK_S, BudgetedGrammar


def tokens_accepted(call_s, most=500):
    compiled = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(["a", "b"])).compile_regex("a+")
    ticks, mask = count(), torch.zeros((1, 1), dtype=torch.int32)
    now = [0.0]

    def clock():
        now[0] += call_s(next(ticks) // 4)
        return now[0]

    grammar = BudgetedGrammar(XgrammarGrammar(2, xgrammar.GrammarMatcher(compiled), compiled), clock)
    for accepted in range(most):
        grammar.fill_bitmask(mask, 0)
        assert mask.item() & 0b11 == 0b01
        if not grammar.accept_tokens("r", [0]):
            assert grammar.validate_tokens([0]) == []
            return accepted
    return most


def test_a_grammar_within_its_rate_runs_on_even_after_one_slow_token():
    assert tokens_accepted(lambda token: 0.4 * BURST_S if token == 3 else 0.4 * PER_MASK_S) == 500


def test_a_grammar_that_turns_slow_is_stopped_however_long_it_was_quick():
    assert tokens_accepted(lambda token: 0 if token < 400 else 0.3 * BURST_S) in (401, 402)
