"""This module makes the runner's helper kernels quick enough for a CPU.

In Triton's interpreter, time grows with the number of programs and nested calls, and hardly with a block's size. So
the samplers stay vLLM's own, but run with fewer programs and cheaper calls.
"""

import ctypes
import inspect
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.gpu.sample.gumbel import _gumbel_sample_kernel


def log1p(values: tl.tensor) -> tl.tensor:
    return tl.log(1 + values.to(tl.float64)).to(values.dtype)


def mask_unlikely_tokens(logits: Tensor, k: Tensor | None, p: Tensor | None, **hints: Any) -> Tensor:
    """Apply top-k and top-p with vLLM's PyTorch code instead of its Triton kernel."""
    return apply_top_k_top_p_pytorch(logits, k, p, allow_cpu_sync=True)


def _sample_whole_rows(*args: Any, kernel: Any = _gumbel_sample_kernel, **kwargs: Any) -> None:
    """Run vLLM's sampler with one block a row. Noise depends on the token, not the block, so draws are the same."""
    given = inspect.signature(kernel.fn).bind(*args, **kwargs).arguments
    given["local_max_ptr"].fill_(float("-inf"))
    kernel[len(given["logits_ptr"]), 1](**given | {"BLOCK_SIZE": triton.next_power_of_2(given["vocab_size"])})


def _zero_pages(starts: Tensor, strides: Tensor, sizes: Tensor, pages: Tensor, BLOCK_SIZE: int) -> None:
    """Zero the given KV cache pages. `starts` holds addresses, and `strides` and `sizes` count 32-bit words."""
    for start, stride, size in zip(starts.tolist(), strides.tolist(), sizes.tolist(), strict=True):
        for page in pages.tolist():
            ctypes.memset(start + 4 * page * stride, 0, 4 * size)


def _log_softmax_at(out: Tensor, logits: Tensor, stride: int, tokens: Tensor, *sizes: int, **blocks: int) -> None:
    out.copy_(logits.gather(1, tokens) - logits.logsumexp(1, keepdim=True))


def _rank_tokens(out: Tensor, logits: Tensor, stride: int, tokens: Tensor, *sizes: int, **blocks: int) -> None:
    out.copy_((logits >= logits.gather(1, tokens.long()[:, None])).sum(1))


HELPERS = {
    "vllm.v1.worker.gpu.sample.logprob._topk_log_softmax_kernel": _log_softmax_at,
    "vllm.v1.worker.gpu.sample.logprob._ranks_kernel": _rank_tokens,
    "vllm.v1.worker.gpu.sample.gumbel._gumbel_sample_kernel": _sample_whole_rows,
    "vllm.v1.worker.utils._zero_kv_blocks_kernel": _zero_pages,
}
