"""Decode context parallelism: a group's ranks each hold a share of every request's keys.

vLLM deals out the slots. The buffer of selected keys holds positions in the whole request and is the same on every
rank, so the drafter and the next stage take it as they do without context parallelism.
"""

from typing import Any

import torch
from vllm.distributed import get_dcp_group

from rigserve.patches.kernels.device import kernels_for
from rigserve.patches.kernels.formats import LATENT, ROTATED, WHOLE, DcpRank, Tokens
from rigserve.placement.plan import KvCache


def own_share(vllm_config: Any) -> DcpRank:
    if vllm_config.parallel_config.decode_context_parallel_size == 1:
        return WHOLE
    group = get_dcp_group()
    return DcpRank(group.rank_in_group, group.world_size)


def choose_among_ranks(offers: torch.Tensor, out: torch.Tensor) -> None:
    gathered = get_dcp_group().all_gather(offers, dim=0)
    kernels_for(out.device).choose_keys(gathered.view(-1, *offers.shape), out)


def attend_across_ranks(
    latent: torch.Tensor,
    rotated: torch.Tensor,
    cache: torch.Tensor,
    selected: torch.Tensor,
    tokens: Tokens,
    scale: float,
    kv_cache: KvCache,
) -> torch.Tensor:
    """Each rank attends for all the group's heads to the keys that it holds, and gets back its own heads' parts.

    No more than two of the large tensors are alive at once, which is what the planner counts.
    """
    group, kernels, (count, heads, _) = get_dcp_group(), kernels_for(latent.device), latent.shape
    picks, counts = kernels.own_keys(selected[:count], DcpRank(group.rank_in_group, group.world_size))
    # Heads first, so that gathering moves nothing twice.
    queries = group.all_gather(torch.cat([latent.transpose(0, 1), rotated.transpose(0, 1)], -1), dim=0).transpose(0, 1)
    mixed, log_sums = kernels.sparse_attention(
        queries[..., :LATENT], queries[..., LATENT:].contiguous(), cache, picks, tokens, scale, kv_cache, counts
    )
    del queries
    sent = torch.cat([mixed.transpose(0, 1), log_sums[..., None].view(mixed.dtype).transpose(0, 1)], -1)
    del mixed
    received = torch.empty_like(sent)
    torch.distributed.all_to_all_single(received, sent, group=group.device_group)
    del sent
    parts = received.view(group.world_size, heads * count, -1).transpose(0, 1)
    merged, _ = kernels.merge_attention(parts[..., :LATENT], parts[..., LATENT:].view(torch.float32)[..., 0])
    return merged.view(heads, count, LATENT).transpose(0, 1)


def claim_scratch(latent: torch.Tensor, share: DcpRank) -> None:
    """vLLM sizes the KV pool from the peak memory of a run that has no batch."""
    latent.new_empty(2 * share.ranks, *latent.shape[:2], LATENT + ROTATED)
