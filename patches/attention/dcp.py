"""Run attention under decode context parallelism (DCP), where each rank holds a part of every request's keys.

vLLM assigns the KV cache slots to the ranks. The buffer of selected keys holds positions in the whole request and is
the same on every rank, so the drafter and the next stage read it as they do without DCP.
"""

from typing import Any

import torch
from vllm.distributed import get_dcp_group

from rigserve.patches.kernels.device import kernels_for
from rigserve.patches.kernels.formats import LATENT, NO_DCP, ROTATED, DcpRank, Tokens
from rigserve.placement.plan import KvCache


def own_dcp_rank(vllm_config: Any) -> DcpRank:
    if vllm_config.parallel_config.decode_context_parallel_size == 1:
        return NO_DCP
    group = get_dcp_group()
    return DcpRank(group.rank_in_group, group.world_size)


def choose_among_ranks(offers: torch.Tensor, out: torch.Tensor) -> None:
    """Gather every rank's `offers` [tokens, top-k], and write the positions of the overall top-k to `out`."""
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
    """Return attention [tokens, heads, 512] for this rank's heads, over the selected keys of all the ranks.

    Each rank attends to its own keys for all the group's heads. An all-to-all then brings each rank the parts for its
    own heads, which it merges. No more than two of the large tensors are alive at once, which is what the planner
    counts.
    """
    group, kernels, (count, heads, _) = get_dcp_group(), kernels_for(latent.device), latent.shape
    picks, counts = kernels.own_keys(selected[:count], DcpRank(group.rank_in_group, group.world_size))
    # Heads go on the first axis, so that the all-gather needs no second copy.
    queries = group.all_gather(torch.cat([latent.transpose(0, 1), rotated.transpose(0, 1)], -1), dim=0).transpose(0, 1)
    attended, log_sums = kernels.sparse_attention(
        queries[..., :LATENT], queries[..., LATENT:].contiguous(), cache, picks, tokens, scale, kv_cache, counts
    )
    del queries
    sent = torch.cat([attended.transpose(0, 1), log_sums[..., None].view(attended.dtype).transpose(0, 1)], -1)
    del attended
    received = torch.empty_like(sent)
    torch.distributed.all_to_all_single(received, sent, group=group.device_group)
    del sent
    parts = received.view(group.world_size, heads * count, -1).transpose(0, 1)
    merged, _ = kernels.merge_attention(parts[..., :LATENT], parts[..., LATENT:].view(torch.float32)[..., 0])
    return merged.view(heads, count, LATENT).transpose(0, 1)


def reserve_scratch(latent: torch.Tensor, dcp: DcpRank) -> None:
    """Allocate and free as much memory as `attend_across_ranks` needs.

    vLLM sizes the KV cache from the peak memory of a profiling run, which has no attention metadata.
    """
    latent.new_empty(2 * dcp.ranks, *latent.shape[:2], LATENT + ROTATED)
