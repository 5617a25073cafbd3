"""This module makes the grammar's masks for a chunk, which may follow tokens that are not verified yet."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.request import Request

from rigserve.patches.context.widths import WIDEST
from rigserve.patches.swap import swapped


def can_mask_ahead(request: Request) -> bool:
    """Return whether the request has no grammar, or one that can roll back any number of tokens, as xgrammar's can."""
    return not request.use_structured_output or request.sampling_params.structured_outputs._backend == "xgrammar"


def chunk_masks(manager: Any, request: Request, assumed: list[int], drafts: list[int]) -> GrammarOutput:
    """Return `WIDEST` masks, of which the first are for the chunk's rows.

    vLLM walks the grammar through `assumed` and `drafts` as it does through any draft tokens, and rolls it back. The
    masks of `assumed` went with earlier chunks, so they are skipped.
    """
    model, fill = manager.vllm_config.model_config, manager._fill_bitmasks
    masks = torch.full((WIDEST, -(-model.get_vocab_size() // 32)), -1, dtype=torch.int32)

    def fill_own_rows(rows: Iterable[tuple[Any, ...]]) -> None:
        fill([(grammar, row - len(assumed), *rest) for grammar, row, *rest in rows if row >= len(assumed)])

    config = SimpleNamespace(model_config=model, num_speculative_tokens=WIDEST - 1)
    with swapped(manager, vllm_config=config, _grammar_bitmask=masks, _fill_bitmasks=fill_own_rows):
        name = request.request_id
        return GrammarOutput([name], manager.grammar_bitmask({name: request}, [name], {name: assumed + drafts}))
