"""Time vLLM's own top-p sampler, which rigserve uses, beside FlashInfer's, which vLLM prefers where it finds nvcc.

It needs a CUDA card and nvcc. FlashInfer compiles for about five minutes on the first run.
"""

import os
import statistics
import time
from collections.abc import Callable

os.environ.setdefault("FLASHINFER_NO_DOWNLOAD", "1")

import torch
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p, flashinfer_sample
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

from rigserve.placement.models.families.glm5 import GLM_5

TOP_P, REPEATS = 0.95, 200


def median_us(sample: Callable[[torch.Tensor], object], logits: torch.Tensor) -> float:
    """Time `sample` from its call to its result, launches included, because vLLM samples outside its CUDA graphs."""
    times = []
    for _ in range(REPEATS):
        fresh = logits.clone()
        torch.cuda.synchronize()
        start = time.perf_counter()
        sample(fresh)
        torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times)


def compare(streams: int) -> None:
    logits, top_p = 3 * torch.randn(streams, GLM_5["vocab_size"]), torch.full((streams,), TOP_P)
    rows, ones = torch.arange(streams), torch.ones(streams)

    def own(logits: torch.Tensor) -> object:
        kept = apply_top_k_top_p(logits, None, top_p)
        return gumbel_sample(kept, rows.int(), ones, rows, rows, apply_temperature=False, is_drafting=False)

    ours = median_us(own, logits)
    peer = median_us(lambda logits: flashinfer_sample(logits, None, top_p).long(), logits)
    print(f"{streams} stream(s): vLLM's own {ours:.0f} µs, FlashInfer {peer:.0f} µs")


if __name__ == "__main__":
    print(f"Measured on {torch.cuda.get_device_name()}, with top-p {TOP_P}")
    torch.manual_seed(0)
    with torch.device("cuda"):
        for count in (1, 8):
            compare(count)
