"""Make random inputs on the default device, for timing attention, the indexer, projections and experts."""

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.scalar_type import scalar_types

from rigserve.patches.kernels import portable, projection, reference
from rigserve.patches.kernels.experts import grouped
from rigserve.patches.kernels.experts.marlin import PackedExperts
from rigserve.patches.kernels.experts.shared import Int8Weight, SharedWeights
from rigserve.patches.kernels.formats import (
    INDEX_DIM,
    INDEX_ROW_BYTES,
    LATENT,
    PAGE,
    ROTATED,
    IndexFormat,
    Span,
    Tokens,
)
from rigserve.patches.kernels.indexer import MAX_GROUP
from rigserve.patches.weights.repack import repack_nvfp4
from rigserve.placement.models.quantization import INT4
from rigserve.placement.plan import KvCache
from rigserve.placement.tuning.workload import ExpertShape

POOL_TOKENS = 524288
SCALE = 0.0625

Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""A batch holds the tokens, `topk_weights` and `topk_ids`."""
ExpertLayer = tuple[PackedExperts, PackedExperts]


def last_tokens(count: int, keys: int) -> Tokens:
    """Return the last `count` tokens of one request of `keys` tokens, whose pages are scattered."""
    lengths = torch.arange(keys - count + 1, keys + 1, dtype=torch.int32)
    return Tokens(torch.zeros_like(lengths), lengths, torch.randperm(keys // PAGE, dtype=torch.int32)[None])


def latent_cache(kv_cache: KvCache, rotary: bool = True) -> torch.Tensor:
    """Return a latent cache that holds POOL_TOKENS random keys. Keys without a rotary part are BF16."""
    if not rotary:
        return torch.randn(POOL_TOKENS // PAGE, PAGE, LATENT, dtype=torch.bfloat16)
    chunks = (torch.randn(1024, PAGE, LATENT + ROTATED) for _ in range(POOL_TOKENS // PAGE // 1024))
    rows = torch.cat([reference.pack_rows(keys[..., :LATENT], keys[..., LATENT:], kv_cache) for keys in chunks])
    return rows.bfloat16() if kv_cache == "bf16" else rows


class Queries:
    """These are random attention queries, and the scattered keys that they have selected."""

    def __init__(self, count: int, keys: int, heads: int, top_k: int, dcp: int = 1) -> None:
        self.tokens = last_tokens(count, keys)
        self.selected = torch.randint(keys - count, (count, top_k), dtype=torch.int32)
        self.latent, self.rotated = (torch.randn(count, heads, size).bfloat16() for size in (LATENT, ROTATED))
        self._counts = torch.full((count,), top_k // dcp, dtype=torch.int32) if dcp > 1 else None

    def attention(self, rows: torch.Tensor, kv_cache: KvCache) -> Callable[..., tuple[torch.Tensor, torch.Tensor]]:
        """Return a function that runs our attention for these queries on the cache `rows`."""
        rotated = None if kv_cache == "bf16" and rows.shape[2] == LATENT else self.rotated
        keys = (rows, self.selected, self.tokens)
        return partial(portable.sparse_attention, self.latent, rotated, *keys, SCALE, kv_cache, self._counts)


class IndexQueries:
    """These are random index queries for the last `count` tokens of a request, and its `keys` random keys."""

    def __init__(self, count: int, keys: int, heads: int, index_format: IndexFormat) -> None:
        self.tokens, self.weights = last_tokens(count, keys), torch.randn(count, heads)
        self.keys, self.scales = reference.round_index_vectors(torch.randn(keys, INDEX_DIM), index_format)
        self.queries = reference.round_index_vectors(torch.randn(count, heads, INDEX_DIM), index_format)[0]
        self.cache = torch.empty(keys // PAGE, PAGE, INDEX_ROW_BYTES, dtype=torch.uint8)
        contents = (self.keys.view(torch.uint8), self.scales)
        for view, content in zip(reference.index_cache_views(self.cache), contents, strict=True):
            view.copy_(content.view(view.shape))
        # As in serving, a decode step's logits have room for the longest context.
        span = Span(0, count, min(count, MAX_GROUP), keys if count > MAX_GROUP else POOL_TOKENS)
        held = self.queries if index_format == "int8" else self.queries.half()
        self.arguments = (held, self.weights, self.cache, self.tokens, span, 0)
        """These are the arguments of `index_logits`."""

    def logits(self) -> torch.Tensor:
        return portable.index_logits(*self.arguments)


@cache
def _marlin_locks(kernel: str) -> torch.Tensor:
    """Return the locks of one of Marlin's kernels. Outside an engine, vLLM would clear new ones for each call."""
    return marlin_utils.get_marlin_workspace(torch.device("cuda", torch.cuda.current_device()))


def int8_weight(inputs: int, outputs: int) -> Int8Weight:
    """Return a random projection in Marlin's layout, whose outputs are about as large as its inputs."""
    words = torch.randint(-(2**31), 2**31 - 1, (inputs // 16, 4 * outputs), dtype=torch.int32)
    return Int8Weight(words, (torch.rand(inputs // projection.GROUP, outputs) / 40 / inputs**0.5).bfloat16())


def project_on_marlin(tokens: torch.Tensor, words: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return marlin_utils.apply_gptq_marlin_linear(
        *(tokens, words, scales),
        weight_zp=marlin_utils.marlin_make_empty(words.device),
        workspace=_marlin_locks("projections"),
        wtype=scalar_types.uint8b128,
        input_size_per_partition=tokens.shape[1],
        output_size_per_partition=scales.shape[1],
    )


def shared_expert(shape: ExpertShape) -> SharedWeights:
    return int8_weight(shape.hidden, 2 * shape.width), int8_weight(shape.width, shape.hidden)


def run_shared_on_marlin(tokens: torch.Tensor, weights: SharedWeights) -> torch.Tensor:
    both = project_on_marlin(tokens, *weights[0])
    middle = both.new_empty(len(both), both.shape[1] // 2)
    torch.ops._C.silu_and_mul(middle, both)
    return project_on_marlin(middle, *weights[1])


def expert_layer(shape: ExpertShape) -> ExpertLayer:
    """Return random gate and up projections, and random down projections, in Marlin's layout."""
    first, second = _nvfp4_layer(shape) if shape.format == "nvfp4" else _int4_layer(shape)
    return first._replace(limit=shape.swiglu_limit), second


def _int4_layer(shape: ExpertShape) -> ExpertLayer:
    def matrices(inputs: int, outputs: int) -> PackedExperts:
        words = torch.randint(-(2**31), 2**31 - 1, (shape.experts, inputs // 16, 2 * outputs), dtype=torch.int32)
        return PackedExperts(words, (torch.rand(shape.experts, inputs // INT4.group, outputs) / inputs**0.5).bfloat16())

    return matrices(shape.hidden, 2 * shape.width), matrices(shape.width, shape.hidden)


def _nvfp4_layer(shape: ExpertShape) -> ExpertLayer:
    stored: tuple[Any, ...] = ()
    for rows, columns in ((2 * shape.width, shape.hidden), (shape.hidden, shape.width)):
        values = torch.randint(256, (shape.experts, rows, columns // 2), dtype=torch.uint8)
        scales = torch.randint(0x30, 0x40, (shape.experts, rows, columns // 16), dtype=torch.uint8)  # From 0.5 to 2.
        stored += (values, scales.view(torch.float8_e4m3fn), (torch.rand(shape.experts) + 0.5) / 100)
    sizes = {"hidden_size": shape.hidden, "intermediate_size_per_partition": shape.width}
    laid_out = repack_nvfp4(SimpleNamespace(params_dtype=torch.bfloat16, **sizes), *(*stored, True))
    return PackedExperts(*laid_out[:3]), PackedExperts(*laid_out[3:])


def routed(shape: ExpertShape, count: int, sets: int) -> tuple[list[Batch], float]:
    """Return `sets` batches of `count` tokens with different routing, and the mean number of experts that one uses."""
    tokens, topk_weights = torch.randn(count, shape.hidden, dtype=torch.bfloat16), torch.rand(count, shape.per_token)
    # Each routing is a tensor of its own, and so aligned as in serving. Triton compiles anew for another alignment.
    routings = [
        torch.rand(count, shape.experts).argsort()[:, : shape.per_token].int().contiguous() for _ in range(sets)
    ]
    return [(tokens, topk_weights, ids) for ids in routings], sum(len(ids.unique()) for ids in routings) / sets


def run_marlin(
    tokens: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    weights: ExpertLayer,
) -> torch.Tensor:
    first, second = weights
    return fused_marlin_moe(
        *(tokens, first.words, second.words, None, None, first.scales, second.scales, topk_weights, topk_ids),
        quant_type_id=(scalar_types.float4_e2m1f if first.format == "nvfp4" else scalar_types.uint4b8).id,
        activation_config=ApplyMoEActivationConfig(clamp_limit=first.limit),
        global_scale1=first.multipliers,
        global_scale2=second.multipliers,
        workspace=_marlin_locks("experts"),
        moe_sum=lambda results, out, *unused: ops.moe_sum(results, out) or out,  # As serving does.
    )


def run_grouped(
    tokens: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, weights: ExpertLayer
) -> torch.Tensor:
    """Run our prefill kernel, with workspaces like those that vLLM gives it."""
    first, second = tokens.new_empty(2, topk_ids.numel(), max(tokens.shape[1], weights[1].inputs))
    return grouped.run_experts(tokens, topk_weights, topk_ids, weights, (first, second), torch.empty_like(tokens))
