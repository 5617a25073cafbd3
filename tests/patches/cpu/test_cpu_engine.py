"""These tests compare the CPU engine's replacements with vLLM's kernels, and the rebindings with the installed vLLM.

vLLM picks its platform once in a process, so the comparisons run in a process of their own.
"""

import copy
import subprocess
import sys
from pkgutil import resolve_name

import pytest
import torch

from rigserve.patches import rebind
from tests.servers import users_env

STATES, WIDTH, DRAFTS = 6, 40, 2


@pytest.mark.engine
def test_in_a_process_on_the_cpu_platform():
    env = users_env(RIGSERVE_CPU_ENGINE="1", TRITON_INTERPRET="1", VLLM_NO_USAGE_STATS="1", PYTHONPATH=".")
    done = subprocess.run([sys.executable, __file__], env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]


def test_another_vllm_is_refused(monkeypatch):
    monkeypatch.setattr(rebind, "VLLM_VERSION", "0.34.0")
    with pytest.raises(rebind.IncompatibleVllmError, match=r"needs vLLM 0\.34\.0"):
        rebind.check([])


@pytest.mark.parametrize("name", ["dedent", "gone"])
def test_a_name_that_changed_or_went_is_refused(name):
    with pytest.raises(rebind.IncompatibleVllmError, match=f"textwrap.{name} should take"):
        rebind.check([rebind.Rebinding("cpu", "textwrap", name, "text width", "textwrap:fill")])


def ints(high, *shape, low=0, dtype=torch.int32):
    return torch.randint(low, high, shape, dtype=dtype)


def starts_of(counts):
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()


def launches():
    """Yield each kernel's grid and arguments for a random batch. A list of tensors stands for their addresses."""
    rows = int(ints(STATES, 1, low=1))
    states = torch.randperm(STATES)[:rows]
    some_gone = states.masked_fill(torch.rand(rows) < 0.3, -1)
    logits = ints(DRAFTS + 2, rows, low=1)
    starts, logit_starts = starts_of(logits + ints(4, rows)), starts_of(logits)
    computed, prompts, seq_lens = ints(12, STATES), ints(12, STATES), ints(16, STATES)
    drafts, last = ints(WIDTH, STATES, DRAFTS).long(), ints(WIDTH, STATES, 1).long()
    tables, widths = [ints(99, STATES, 8), ints(99, STATES, 8)], torch.tensor([8, 8])

    def maybe(value):
        return value if torch.rand(1) < 0.5 else None

    yield (
        "_prepare_pos_seq_lens_kernel",
        (rows + 1,),
        [ints(9, 64).long(), seq_lens, states, starts, computed, STATES],
        {"BLOCK_SIZE": 4},
    )
    yield "_post_update_num_computed_tokens_kernel", (rows,), [states, computed, starts], {}
    yield (
        "_get_num_sampled_and_rejected_kernel",
        (rows,),
        [ints(2, rows), ints(9, rows), seq_lens, logit_starts, states, prompts],
        {},
    )
    feed = [ints(9, 64), states, last, starts, seq_lens, prompts, drafts, DRAFTS, logit_starts, ints(9, 32).long()]
    yield "_combine_sampled_and_draft_tokens_kernel", (rows,), feed, {"BLOCK_SIZE": 4, "NUM_NEW_SAMPLED_TOKENS": 1}
    commit = [
        some_gone,
        computed,
        last,
        maybe(ints(5, STATES, WIDTH)),
        WIDTH,
        ints(WIDTH, rows, 3).long(),
        3,
        ints(4, rows),
    ]
    commit += [ints(3, rows), maybe(starts), ints(9, STATES, WIDTH), WIDTH, ints(30, STATES)]
    yield "_post_update_kernel", (rows,), [*commit, maybe(ints(9, rows, DRAFTS).long()), drafts, DRAFTS], {}
    gather = [
        states,
        tables,
        [ints(9, STATES, 8), ints(9, STATES, 8)],
        widths,
        ints(9, 2, STATES),
        STATES,
        rows,
        ints(40, STATES),
        ints(9, 2),
        torch.tensor([4, 16]).int(),
    ]
    yield "_gather_block_tables_kernel", (2, STATES), gather, {"MASK_SLIDING_WINDOW": bool(ints(2, 1)), "BLOCK_SIZE": 4}
    slots = [64, some_gone, starts, ints(32, 64).long(), tables, widths, torch.tensor([4, 16]), *ints(2, 2, 2).bool()]
    ranks = int(ints(4, 1, low=1))
    constants = {"CP_SIZE": ranks, "CP_INTERLEAVE": 1, "PAD_ID": -1, "TRITON_BLOCK_SIZE": 16}
    yield "_compute_slot_mappings_kernel", (2, rows + 1), [*slots, ints(9, 2, 64).long(), 64, ranks // 2], constants


def after(kernel, grid, args, constants):
    """Run `kernel` on a copy of `args`, and return the copy."""
    args = copy.deepcopy(args)
    passed = [
        torch.tensor([t.data_ptr() for t in arg], dtype=torch.uint64) if isinstance(arg, list) else arg for arg in args
    ]
    kernel[grid](*passed, **constants)
    return args


def check_bookkeeping():
    from rigserve.patches.cpu.bookkeeping import BOOKKEEPING

    for seed in range(20):
        torch.manual_seed(seed)
        for (name, ours), (short, *launch) in zip(BOOKKEEPING.items(), launches(), strict=True):
            assert name.endswith(short)
            torch.testing.assert_close(
                after(ours, *launch), after(resolve_name(name), *launch), msg=f"{short}, seed {seed}"
            )


def check_sampler():
    from vllm.v1.worker.gpu.sample import gumbel, logprob

    from rigserve.patches.cpu.helpers import HELPERS

    inputs = (
        torch.randn(3, 3000),
        torch.arange(3),
        torch.tensor([0, 1, 2.0]),
        torch.arange(3),
        torch.arange(3),
        True,
        False,
    )
    want = gumbel.gumbel_sample(*inputs)
    scores = logprob.compute_topk_scores(inputs[0], 5, want)
    resolve_name("vllm.triton_utils.dispatcher:register_kernels")(HELPERS)
    assert torch.equal(gumbel.gumbel_sample(*inputs), want)
    torch.testing.assert_close(logprob.compute_topk_scores(inputs[0], 5, want)[:3], scores[:3])


def check_embedding():
    from vllm.model_executor.layers.fused_embed_norm import fused_embed_eh_norm, fused_embed_norm

    from rigserve.patches.cpu.embedding import EMBEDDING

    ids, table, hidden, weights = ints(9, 5), torch.randn(9, WIDTH), torch.randn(5, WIDTH), torch.randn(2, WIDTH)

    def results():
        for_mtp = fused_embed_eh_norm(torch.arange(5), ids, table, hidden, *weights, 0.1)
        return fused_embed_norm(ids, table), fused_embed_norm(ids, table, weights[0], 0.1), for_mtp

    want = results()
    resolve_name("vllm.triton_utils.dispatcher:register_kernels")(EMBEDDING)
    torch.testing.assert_close(results(), want)


if __name__ == "__main__":
    import vllm.v1.worker.cpu.shm  # noqa: F401

    rebind.check()
    check_bookkeeping()
    check_sampler()
    check_embedding()
