"""A structured request must not end its turn inside its thinking block, where no grammar holds it.

Its answer would be empty. A model that wants to stop there has finished thinking, so the chance of stopping goes to
the token that closes the block.
"""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.input_batch import InputBatch

from rigserve.patches.reasoning.rows import ReasoningRows


def closing_token(vllm_config: Any) -> int | None:
    """None for a model that does not think, or takes several tokens to stop."""
    tokens = vllm_config.reasoning_config and vllm_config.reasoning_config.natural_reasoning_end_token_ids
    return tokens[0] if tokens and len(tokens) == 1 else None


def close_instead_of_stopping(
    logits: torch.Tensor, batch: InputBatch, reasoning: Sequence[ReasoningRows], close: int
) -> None:
    for name, count, stop_tokens in reasoning:
        if close in stop_tokens:  # The user has asked for the thought alone.
            continue
        index = batch.req_ids.index(name)
        rows = logits[batch.cu_num_logits_np[index] : batch.cu_num_logits_np[index + 1]][:count]
        endings = async_tensor_h2d([close, *stop_tokens], device=logits.device, dtype=torch.int64)
        together = rows[:, endings].float().logsumexp(-1)
        rows.index_fill_(1, endings, float("-inf"))
        rows[:, close] = together
