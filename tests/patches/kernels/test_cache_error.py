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
