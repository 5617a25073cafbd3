"""Measure the error that each KV cache format adds to attention. Run with `-s` to see the manual's table."""

import pytest
import torch
from torch.nn.functional import rms_norm

from rigserve.patches.kernels import reference
from rigserve.patches.kernels.attention import rows
from rigserve.patches.kernels.formats import PAGE, Tokens
from tests.patches.batches import error

KEYS, HEADS = 2048, 32


def errors(size):
    """Return each format's relative error, for latents whose RMS is `size`.

    Latents are normed and weighted as the model's are, with uneven channels. Scores have a standard deviation of 2.
    """
    torch.manual_seed(0)
    weight = (torch.randn(512) / 2).exp()
    weight *= size / weight.square().mean().sqrt()
    latent, rotated = rms_norm(torch.randn(KEYS, 512), (512,)) * weight, torch.randn(KEYS, 64)
    query, tail = torch.randn(8, HEADS, 512) / size, torch.randn(8, HEADS, 64)
    tokens = Tokens(torch.zeros(8).int(), torch.full((8,), KEYS), torch.arange(KEYS // PAGE)[None])

    def attend(cache, kv_cache, gain=1):
        keys = cache.view(-1, PAGE, cache.shape[-1]), torch.arange(KEYS).repeat(8, 1), tokens
        return reference.sparse_attention(query / gain, tail, *keys, 2 / 576**0.5, kv_cache)[0] / gain

    exact, gain = torch.cat([latent, rotated], 1), rows.nvfp4_gain(weight)
    outputs = {name: attend(rows.pack_rows(latent, rotated, name), name) for name in ("int8", "fp8", "nvfp4")}
    outputs["bf16"] = attend(exact.bfloat16(), "bf16")
    outputs["nvfp4 with its gain"] = attend(rows.pack_rows(latent * gain, rotated, "nvfp4"), "nvfp4", gain)
    return {name: error(output, attend(exact, "bf16")) for name, output in outputs.items()}


@pytest.mark.parametrize("size", [1, 0.05, 0.003, 0.0003])
def test_small_latents_cost_no_format_more_than_large_ones(size):
    lost = errors(size)
    print(f"\nRMS {size}:", ", ".join(f"{name} {each:.2%}" for name, each in lost.items()))
    assert lost["bf16"] < lost["int8"] < 0.025 < lost["fp8"] < 0.07 < lost["nvfp4 with its gain"] < 0.22
    assert (lost["nvfp4"] > 1.2 * lost["nvfp4 with its gain"]) == (size < 0.01)


@pytest.mark.parametrize("outlier", [1, 8])
def test_int8_index_keys_select_more_of_the_exact_top_k_than_e4m3_ones(outlier):
    """`outlier` multiplies two dimensions of every vector, which coarsens an int8 vector's other dimensions."""
    torch.manual_seed(0)
    gains = torch.ones(128).index_fill(0, torch.tensor([3, 70]), outlier)
    keys, queries, weights = torch.randn(16384, 128) * gains, torch.randn(4, 32, 128) * gains, torch.randn(4, 32, 1)

    def selected(rounded):
        logits = ((rounded(queries) @ rounded(keys).T).relu() * weights).sum(1)
        return torch.zeros(logits.shape).scatter(1, logits.topk(2048).indices, 1)

    def kept(index_format):
        def rounded(vectors):
            values, scales = reference.round_index_vectors(vectors, index_format)
            return values.float() * scales

        return (selected(rounded) * selected(torch.clone)).sum().item() / (4 * 2048)

    print(f"\nshare of the exact top-k: int8 {kept('int8'):.3f}, e4m3 {kept('e4m3'):.3f}")
    assert kept("int8") > kept("e4m3")
