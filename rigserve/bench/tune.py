"""Time each variant of a kernel on this card, at GLM-5's shapes, and keep those that win clearly."""

from collections.abc import Iterator
from functools import partial

import torch
from vllm.model_executor.layers.quantization.utils.marlin_utils import apply_gptq_marlin_linear, marlin_make_empty
from vllm.scalar_type import scalar_types

from patches.kernels import experts, projection, tuning
from patches.kernels.agreement import disagreement
from patches.kernels.attention import choose_tiling, tilings_for
from patches.kernels.card import current_card
from patches.kernels.pairs import sort_pairs
from placement.errors import UserError
from placement.presets import GLM_5
from rigserve.bench import kernels
from rigserve.bench.experts import EXPERTS, HIDDEN, PICKS, nvfp4_layer, routed, run_marlin
from rigserve.bench.results import Row
from rigserve.bench.timing import median_us

MARGIN = 1.03
"""A smaller gain could be noise."""
_STREAMS, _QUERIES = (1, 2, 3, 4, 6, 8), (1, 3)
_TIMED_AT = {4: 3, 8: 6, 16: 12, 32: 24}
"""Whole streams, with two drafts each."""
_SETS, _SETS_BYTES = 12, 512 << 20


def projection_shapes(tp: int) -> dict[str, tuple[int, int]]:
    """One rank's inputs and outputs."""
    hidden, rank, heads = GLM_5["hidden_size"], GLM_5["q_lora_rank"], GLM_5["num_attention_heads"] // tp
    shared, dense = GLM_5["moe_intermediate_size"] // tp, GLM_5["intermediate_size"] // tp
    return {
        "latents": (hidden, rank + GLM_5["kv_lora_rank"] + GLM_5["qk_rope_head_dim"]),
        "queries": (rank, heads * (GLM_5["qk_nope_head_dim"] + GLM_5["qk_rope_head_dim"])),
        "output": (heads * GLM_5["v_head_dim"], hidden),
        "shared up": (hidden, 2 * shared),
        "shared down": (shared, hidden),
        "dense up": (hidden, 2 * dense),
        "dense down": (dense, hidden),
        "draft input": (2 * hidden, hidden),
        "draft head": (hidden, GLM_5["vocab_size"] // tp),
    }


def require_agreement(work: str, got: torch.Tensor, want: torch.Tensor) -> None:
    """A variant that skips its work on this card would be the fastest."""
    if fault := disagreement(got, want):
        raise UserError(f"the fastest variant for {work} {fault}. Nothing was stored; run `rigserve doctor`")


def _projections(tp: int, found: tuning.Tuning) -> Iterator[Row]:
    for name, (inputs, outputs) in projection_shapes(tp).items():
        if outputs % 64:  # Marlin pads it, and our kernel does not.
            continue
        sets = max(1, min(_SETS, _SETS_BYTES // (inputs * outputs)))
        words = torch.randint(2**31 - 1, (sets, inputs // 16, 4 * outputs), dtype=torch.int32)
        weights = list(zip(words, torch.rand(sets, inputs // projection.GROUP, outputs).bfloat16(), strict=True))
        marlin = partial(
            apply_gptq_marlin_linear,
            weight_zp=marlin_make_empty(words.device),
            workspace=None,
            wtype=scalar_types.uint8b128,
            input_size_per_partition=inputs,
            output_size_per_partition=outputs,
        )
        for padded in tuning.TUNED_TOKENS:
            tokens = torch.randn(_TIMED_AT[padded], inputs, dtype=torch.bfloat16)
            peer = median_us([partial(marlin, tokens, *weight) for weight in weights])
            ours, variant = min(
                (median_us([partial(projection.project, tokens, *weight, each) for weight in weights]), each)
                for each in projection.variants_for(padded)
            )
            work, key = f"INT8 {name}, {len(tokens)} tokens", tuning.product_key(padded, inputs, outputs)
            found.projections.pop(key, None)
            if ours * MARGIN < peer:
                require_agreement(work, projection.project(tokens, *weights[0], variant), marlin(tokens, *weights[0]))
                found.projections[key] = variant
            yield Row(work, ours, "Marlin", peer, words[0].nbytes)


def _fastest_product(
    inputs: torch.Tensor, weights: experts.Weights, routings: list[torch.Tensor], outputs: int
) -> experts.Variant:
    out = inputs.new_empty(routings[0].numel(), outputs, dtype=torch.float32 if outputs == HIDDEN else inputs.dtype)
    sorts = [sort_pairs(chosen, EXPERTS, experts.ROWS.value) for chosen in routings]

    def time_of(variant: experts.Variant) -> float:
        return median_us([partial(experts.multiply, inputs, weights, blocks, variant, out) for blocks in sorts])

    return min(experts.variants_for(inputs.shape[1]), key=time_of)


def _experts(tp: int, found: tuning.Tuning) -> Iterator[Row]:
    layer = nvfp4_layer(width := GLM_5["moe_intermediate_size"] // tp)
    for count in _TIMED_AT.values():
        batches, touched = routed(count)
        tokens, routings = batches[0][0], [chosen for *_, chosen in batches]
        variants = (
            _fastest_product(tokens, layer[0], routings, width),
            _fastest_product(torch.randn(count * PICKS, width, dtype=tokens.dtype), layer[1], routings, HIDDEN),
        )
        run = partial(experts.run_experts, weights=layer, variants=variants, out=torch.empty_like(tokens))
        ours = median_us([partial(run, *batch) for batch in batches])
        peer = median_us([partial(run_marlin, *batch, layer) for batch in batches])
        work, key = f"NVFP4 experts, {count} tokens", tuning.product_key(count, HIDDEN, width)
        found.experts.pop(key, None)
        if ours * MARGIN < peer:
            require_agreement(work, run(*batches[0]), run_marlin(*batches[0], layer))
            found.experts[key] = variants
        yield Row(work, ours, "Marlin", peer, touched * sum(part[0].nbytes for each in layer for part in each))


def _attention(tp: int, found: tuning.Tuning) -> Iterator[Row]:
    heads, cache, card = GLM_5["num_attention_heads"] // tp, kernels.latent_cache("int8"), current_card()
    for count in sorted({streams * queries for streams in _STREAMS for queries in _QUERIES}):
        calls = [kernels.Attention(count, kernels.POOL, heads).ours(cache, "int8") for _ in range(_SETS)]
        usual = choose_tiling(count, heads, kernels.TOP_K, "int8", card)
        times = {
            tiling: median_us([partial(call, tiling=tiling) for call in calls])
            for tiling in {usual, *tilings_for(kernels.TOP_K, "int8", card)}
            if tiling == usual or card.sms / 4 <= count * tiling.parts * -(-heads // tiling.heads) <= 4 * card.sms
        }
        best, key = min(times, key=times.__getitem__), tuning.attention_key("int8", count, heads, kernels.TOP_K)
        work = f"Sparse attention, {count} tokens"
        found.attention.pop(key, None)
        if times[best] * MARGIN < times[usual]:
            require_agreement(work, calls[0](tiling=best)[0], calls[0](tiling=usual)[0])
            found.attention[key] = best
        nbytes = count * kernels.TOP_K * cache.shape[-1]
        yield Row(work, times[best], "Untuned", times[usual], nbytes)


def tune(tp: int, found: tuning.Tuning) -> list[Row]:
    """Updates `found`, and leaves what it holds for other TP sizes."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        return [*_projections(tp, found), *_experts(tp, found), *_attention(tp, found)]
