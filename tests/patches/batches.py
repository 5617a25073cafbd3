"""Make inputs for the kernel tests: in BF16 on a card, or in fp32 under Triton's interpreter."""

import pytest
import torch
import triton

from rigserve.patches.kernels import reference
from rigserve.patches.kernels.formats import PAGE, Rope, Tokens

ON_GPU = not triton.knobs.runtime.interpret
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
TOLERANCE = 6e-3 if ON_GPU else 1e-5
CACHES = ["bf16", "int8", "fp8", "nvfp4"]
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA card")


def on_a_card(*values):
    """Return a test's parameters for a Gluon kernel, which Triton cannot interpret."""
    return pytest.param(*values, marks=[needs_gpu, pytest.mark.gpu])


def error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def rope(interleaved=True):
    angles = torch.rand(500, 32) * 7
    return Rope(torch.cat([angles.cos(), angles.sin()], 1).to(DTYPE), interleaved)


def ragged(queries, seq_lens, padding=0, first_page=0):
    """Return a batch whose requests own shuffled pages, and how many pages that takes."""
    width = -(-max(seq_lens) // PAGE)
    pages = torch.randperm(len(queries) * width).view(len(queries), width).int() + first_page
    tokens = Tokens(*torch.full((2, sum(queries) + padding), 9999, dtype=torch.int32), pages)
    starts = torch.tensor([0, *queries]).cumsum(0).int()
    reference.locate_tokens(starts, torch.tensor(seq_lens).int(), tokens)
    return tokens, pages.numel()


def latent_cache(pages, kv_cache, size=1.0):
    # The tiles differ in magnitude, so that a scale applied to the wrong tile shows.
    latent = torch.randn(pages, PAGE, 4, 128) * torch.rand(pages, PAGE, 4, 1) * size
    rows = reference.pack_rows(latent.flatten(2), torch.randn(pages, PAGE, 64) * size, kv_cache)
    return rows.to(DTYPE) if kv_cache == "bf16" else rows


def index_cache(pages, index_format="e4m3", size=1.0):
    cache = torch.empty(pages, PAGE, 132, dtype=torch.uint8)
    keys = torch.randn(pages, PAGE, 128) * torch.rand(pages, PAGE, 1) * size
    values, scales = reference.round_index_vectors(keys, index_format)
    stored_values, stored_scales = reference.index_cache_views(cache)
    stored_values[:], stored_scales[:] = values.view(torch.uint8), scales[..., 0]
    return cache


def selection(tokens, top_k):
    out = torch.empty(len(tokens.lengths), top_k, dtype=torch.int32)
    reference.select_keys(torch.rand(len(out), int(tokens.lengths.max())), tokens.lengths, out)
    return out


def attention_queries(count, heads, size=1.0):
    # The latent part is head-major in memory, as `absorb_queries` leaves it for a large batch.
    latent = (torch.randn(heads, count, 512) * size).to(DTYPE).transpose(0, 1)
    return latent, (torch.randn(count, heads, 64) * size).to(DTYPE)


def in_marlins_layout(codes, scales):
    """Lay out INT8 `codes` [inputs, outputs] and their `scales` [inputs / 128, outputs] with vLLM's own code."""
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_permute_scales
    from vllm.model_executor.layers.quantization.utils.marlin_utils_test import get_weight_perm, marlin_weights

    words = marlin_weights(codes + 128, *codes.shape, 8, get_weight_perm(8))
    return words, marlin_permute_scales(scales, *codes.shape, 128)
