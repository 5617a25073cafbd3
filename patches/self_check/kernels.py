"""Our kernels against their references, on each card. On a new architecture, a kernel can silently do nothing."""

from collections.abc import Iterator
from types import ModuleType

import torch

from patches.kernels import portable, reference
from patches.kernels.formats import PAGE, Norm, Rope, Span, Tokens

_KEYS, _QUERIES, _HEADS, _TOP_K = 2 * PAGE, 3, 32, 64
_TOLERANCE = 0.02


def _outputs(kernels: ModuleType, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """A short decode step, in which each kernel reads what the one before it wrote."""
    torch.manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape).to(dtype)

    angles, slots = torch.rand(_KEYS, 32) * 7, torch.arange(_KEYS)
    rope, last = Rope(torch.cat([angles.cos(), angles.sin()], 1).to(dtype), True), slots[-_QUERIES:]
    tokens = Tokens(torch.zeros(_QUERIES).int(), torch.zeros(_QUERIES).int(), torch.tensor([[0, 1]]).int())
    kernels.locate_tokens(torch.tensor([0, _QUERIES]).int(), torch.tensor([_KEYS]).int(), tokens)

    rows = reference.pack_rows(torch.zeros(2, PAGE, 512), torch.zeros(2, PAGE, 64), "int8")
    norms = Norm(torch.rand(96).to(dtype), 1e-5), Norm(torch.rand(512).to(dtype), 1e-5)
    query = kernels.write_latents(noise(_KEYS, 96 + 576), slots, *norms, rope, rows, slots, "int8")
    keys = torch.zeros(2, PAGE, 132, dtype=torch.uint8)
    kernels.write_index_keys(noise(_KEYS, 128), slots, Norm(torch.rand(128), 1e-6, torch.randn(128)), rope, keys, slots)

    asking = kernels.index_queries(noise(_QUERIES, _HEADS, 128), noise(_QUERIES, _HEADS), last, rope)
    logits = kernels.index_logits(*asking, keys, tokens, Span(0, _QUERIES, _QUERIES, _KEYS), _TOP_K)
    selected = torch.randperm(_KEYS - _QUERIES)[:_TOP_K].int().repeat(_QUERIES, 1)
    latent, rotated = (
        noise(_HEADS, _QUERIES, 512).transpose(0, 1),
        kernels.rotate_queries(noise(_QUERIES, _HEADS, 64), last, rope),
    )
    attended = kernels.sparse_attention(latent, rotated, rows, selected, tokens, 0.1, "int8")[0]
    return {"the cache writer": query, "the indexer": logits[:, : _KEYS - _QUERIES], "sparse attention": attended}


def _wrong(device: torch.device) -> Iterator[str]:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with device:
        got, want = _outputs(portable, dtype), _outputs(reference, dtype)
    for name in want:
        error = (got[name].double() - want[name].double()).norm() / want[name].double().norm()
        if not error < _TOLERANCE:
            yield f"{name} is off by {error:.0%}"


def check() -> Iterator[tuple[str, str]]:
    cards = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in cards or [torch.device("cpu")]:
        where = f"card {device.index}" if cards else "the CPU, in Triton's interpreter"
        if cards:
            torch.cuda.set_device(device)
        if cards and torch.cuda.get_device_capability() < (8, 0):
            yield "skipped", f"{where} is older than sm_80"
        elif wrong := list(_wrong(device)):
            yield (
                "fail",
                f"on {where}, {' and '.join(wrong)}. Do not serve on it; report this with `rigserve logs --bundle`",
            )
        else:
            yield "ok", f"they match their references on {where}"
