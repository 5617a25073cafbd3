"""This module redoes the runner's bookkeeping kernels in NumPy. Interpreted, they take as long as the demo model does.

Each function takes its kernel's arguments in order. A *row* is a request's index in the batch, and its *state* is its
index in the runner's persistent tables. Tests check each function against the kernel that it replaces.
"""

import ctypes
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

Array = Any


class Launcher:
    """Lets `function(grid, *arrays)` be launched as a kernel is. Tensors arrive as arrays that share their memory."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self, grid)

    def __call__(self, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        self.function(grid, *(arg.numpy() if isinstance(arg, torch.Tensor) else arg for arg in args), **constants)


def _rows(count: int, states: Array, starts: Array) -> Iterator[tuple[int, int, int, int]]:
    """Yield each request's row and state, and the start and end of its range in `starts`."""
    for row in range(count):
        yield row, int(states[row]), int(starts[row]), int(starts[row + 1])


def _table_row(addresses: Array, widths: Array, group: int, row: int) -> Array:
    """Return a view of one row of a cache group's block table, which vLLM passes as a bare address."""
    width = int(widths[group])
    return np.frombuffer((ctypes.c_int32 * width).from_address(int(addresses[group]) + 4 * row * width), np.int32)


def prepare_positions(
    grid: Any, positions: Array, seq_lens: Array, states: Array, starts: Array, computed: Array, rows: int, **_: Any
) -> None:
    seq_lens[grid[0] - 1 : rows] = 0
    for row, state, start, stop in _rows(grid[0] - 1, states, starts):
        seq_lens[row] = computed[state] + stop - start
        positions[start:stop] = np.arange(computed[state], seq_lens[row])


def update_computed_tokens(grid: Any, states: Array, computed: Array, starts: Array, **_: Any) -> None:
    for _row, state, start, stop in _rows(grid[0], states, starts):
        computed[state] += stop - start


def count_sampled_and_rejected(
    grid: Any,
    sampled: Array,
    rejected: Array,
    seq_lens: Array,
    logit_starts: Array,
    states: Array,
    prompts: Array,
    **_: Any,
) -> None:
    for row, state, start, stop in _rows(grid[0], states, logit_starts):
        if seq_lens[row] < prompts[state]:
            sampled[row] = rejected[row] = 0
        else:
            rejected[row] = stop - start - sampled[row]


def combine_sampled_and_drafts(
    grid: Any,
    inputs: Array,
    states: Array,
    last_tokens: Array,
    starts: Array,
    seq_lens: Array,
    prompts: Array,
    drafts: Array,
    drafts_stride: int,
    logit_starts: Array,
    logit_rows: Array,
    NUM_NEW_SAMPLED_TOKENS: int = 1,
    **_: Any,
) -> None:
    """Put each decoding request's last sampled token and its draft tokens into the batch."""
    for row, state, first, last in _rows(grid[0], states, logit_starts):
        end, count = starts[row + 1], last - first
        logit_rows[first:last] = np.arange(end - count, end)
        if seq_lens[row] > prompts[state]:
            if NUM_NEW_SAMPLED_TOKENS and seq_lens[row] - count >= prompts[state]:
                inputs[end - count] = last_tokens.flat[state]
            if (drafted := count - NUM_NEW_SAMPLED_TOKENS) > 0:
                inputs[end - drafted : end] = drafts[state, :drafted]


def post_update(
    grid: Any,
    states: Array,
    computed: Array,
    last_tokens: Array,
    histograms: Array,
    histograms_stride: int,
    tokens: Array,
    tokens_stride: int,
    sampled: Array,
    rejected: Array,
    starts: Array,
    histories: Array,
    histories_stride: int,
    totals: Array,
    drafts: Array,
    kept_drafts: Array,
    draft_count: int,
    **_: Any,
) -> None:
    """Record a step's accepted tokens. A negative state marks a request that has ended."""
    for row, state in enumerate(states[: grid[0]].tolist()):
        if state < 0:
            continue
        if drafts is not None:
            kept_drafts[state] = drafts[row]
        for token in tokens[row, : sampled[row]]:
            histories[state, totals[state]] = last_tokens.flat[state] = token
            totals[state] += 1
            if histograms is not None:
                histograms[state, token] += 1
        computed[state] += (0 if starts is None else starts[row + 1] - starts[row]) - rejected[row]


def gather_block_tables(
    grid: Any,
    states: Array,
    sources: Array,
    targets: Array,
    widths: Array,
    used: Array,
    used_stride: int,
    rows: int,
    computed: Array,
    reaches: Array,
    page_sizes: Array,
    MASK_SLIDING_WINDOW: bool,
    **_: Any,
) -> None:
    for group, row in np.ndindex(*grid):
        target = _table_row(targets, widths, group, row)
        if row < rows:
            count = used[group, states[row]]
            target[:count] = _table_row(sources, widths, group, int(states[row]))[:count]
            if MASK_SLIDING_WINDOW and reaches[group] > 0:
                target[: min(max(computed[states[row]] - reaches[group], 0) // page_sizes[group], count)] = 0
        else:
            target[:] = 0


def compute_slot_mappings(
    grid: Any,
    capacity: int,
    states: Array,
    starts: Array,
    positions: Array,
    tables: Array,
    widths: Array,
    page_sizes: Array,
    enabled: Array,
    sharded: Array,
    slots: Array,
    slots_stride: int,
    rank: int,
    CP_SIZE: int,
    CP_INTERLEAVE: int,
    PAD_ID: int,
    **_: Any,
) -> None:
    assert CP_INTERLEAVE == 1, "ranks take turns at single tokens"
    for group, size in enumerate(page_sizes[: grid[0]]):
        slots[group, :capacity] = PAD_ID
        for _row, state, start, stop in _rows(grid[1] - 1, states, starts):
            if state >= 0 and enabled[group]:
                ranks = CP_SIZE if CP_SIZE > 1 and sharded[group] else 1
                own, holder = np.divmod(positions[start:stop], ranks)
                page, offset = np.divmod(own, size)
                held = _table_row(tables, widths, group, state)[page] * size + offset
                slots[group, start:stop] = np.where(holder == rank % ranks, held, PAD_ID)


BOOKKEEPING = {
    f"vllm.v1.worker.gpu.{kernel}": Launcher(function)
    for kernel, function in (
        ("input_batch._prepare_pos_seq_lens_kernel", prepare_positions),
        ("input_batch._post_update_num_computed_tokens_kernel", update_computed_tokens),
        ("input_batch._get_num_sampled_and_rejected_kernel", count_sampled_and_rejected),
        ("input_batch._combine_sampled_and_draft_tokens_kernel", combine_sampled_and_drafts),
        ("input_batch._post_update_kernel", post_update),
        ("block_table._gather_block_tables_kernel", gather_block_tables),
        ("block_table._compute_slot_mappings_kernel", compute_slot_mappings),
    )
}
