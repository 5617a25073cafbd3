"""This module keeps a structured request from stopping inside its reasoning block, where no grammar constrains it.

Its answer would be empty. A model that wants to stop there has finished reasoning, so the probability of stopping
moves to the token that closes the block.
"""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.input_batch import InputBatch

from rigserve.patches.reasoning.rows import ReasoningRows


def reasoning_end_token(vllm_config: Any) -> int | None:
    """Return the token that closes a reasoning block, or None if the model has no such block or needs several."""
    tokens = vllm_config.reasoning_config and vllm_config.reasoning_config.natural_reasoning_end_token_ids
    return tokens[0] if tokens and len(tokens) == 1 else None


def close_instead_of_stopping(
    logits: torch.Tensor, batch: InputBatch, reasoning: Sequence[ReasoningRows], end_token: int
) -> None:
    """In each reasoning row of `logits`, move the stop tokens' probability to `end_token`, in place."""
    for req_id, count, stop_tokens in reasoning:
        if end_token in stop_tokens:  # The user has asked for the reasoning alone.
            continue
        index = batch.req_ids.index(req_id)
        rows = logits[batch.cu_num_logits_np[index] : batch.cu_num_logits_np[index + 1]][:count]
        endings = async_tensor_h2d([end_token, *stop_tokens], device=logits.device, dtype=torch.int64)
        combined = rows[:, endings].float().logsumexp(-1)
        rows.index_fill_(1, endings, float("-inf"))
        rows[:, end_token] = combined
