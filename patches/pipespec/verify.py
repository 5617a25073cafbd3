"""This module verifies both chunks in a way that equals rejection sampling over all 2k + 1 draft tokens at once.

Each function wraps vLLM's rejection sampler, and takes its place for one chunk.
"""

import copy
from dataclasses import replace

import numpy as np
import torch
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler


def verify_first(
    sampler: RejectionSampler,
    first_of_b: torch.Tensor,
    logits: torch.Tensor,
    batch: InputBatch,
    draft_logits: DraftLogitsCache | None,
) -> tuple[SamplerOutput, torch.Tensor]:
    """Return chunk A's sampled tokens, and whether chunk B is accepted.

    B's first token is verified as one more draft token, against A's last row of logits. Sampling that row freely and
    comparing would be exact too, but would reject most chunks wherever several tokens are likely. The sampler needs one
    more row, which only B can compute, so a copy of the last row fills its place and its token is dropped.
    """
    size = len(logits)
    rows = torch.arange(size + 1, device=logits.device)
    longer = replace(
        batch,
        input_ids=torch.cat([batch.input_ids[:size], first_of_b.to(batch.input_ids.dtype)]),
        positions=batch.positions[0] + rows,
        logits_indices=rows,
        expanded_idx_mapping=batch.idx_mapping.repeat(size + 1),
        expanded_local_pos=rows.int(),
        cu_num_logits=rows[:2].int() * (size + 1),
        cu_num_logits_np=np.array([0, size + 1], np.int32),
    )
    wider = copy.copy(sampler)
    wider.num_speculative_steps = size
    output = wider(torch.cat([logits, logits[-1:]]), longer, draft_logits)
    kept = output.num_sampled.clamp(max=size)
    tokens = output.sampled_token_ids[:, :size]
    return replace(
        output, sampled_token_ids=tokens, num_sampled=kept, num_rejected=size - kept
    ), output.num_sampled > size


def verify_second(
    sampler: RejectionSampler, logits: torch.Tensor, batch: InputBatch, draft_logits: DraftLogitsCache | None
) -> SamplerOutput:
    """Return chunk B's sampled tokens. Its draft logits follow the k + 1 that `verify_first` used."""
    if draft_logits is not None:
        draft_logits = copy.copy(draft_logits)
        draft_logits.values = draft_logits.values[:, len(logits) :]
    return sampler(logits, batch, draft_logits)
