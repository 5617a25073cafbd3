"""Check our kernels against their PyTorch references, on each card.

A *trial* runs a chain of kernels, each of which reads what the one before it wrote, and returns the outputs to compare.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import get_args

import torch

from rigserve.patches.kernels import portable, portable_flash, reference, reference_flash
from rigserve.patches.kernels.agreement import disagreement
from rigserve.patches.kernels.compiling import compiling_in_parallel
from rigserve.patches.kernels.experts.exl3 import portable as exl3_portable
from rigserve.patches.kernels.experts.exl3 import reference as exl3_reference
from rigserve.patches.kernels.formats import PAGE, DcpRank, Mix, Mixer, Norm, Ring, Rope, Router, Span, Tokens
from rigserve.placement.models.exl3 import TILE
from rigserve.placement.plan import KvCache

_KEYS, _QUERIES, _HEADS, _TOP_K = 2 * PAGE, 3, 32, 64

Outputs = tuple[torch.Tensor, ...]
Trial = Callable[[ModuleType], Outputs]


def _on_a_card() -> bool:
    return bool(torch.get_default_device().type == "cuda")


def _dtype() -> torch.dtype:
    """Return BF16 on a card, and fp32 elsewhere because Triton's interpreter cannot multiply BF16."""
    return torch.bfloat16 if _on_a_card() else torch.float32


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape).to(_dtype())


def _step(kernels: ModuleType) -> tuple[Tokens, Rope, torch.Tensor]:
    """Return a short decode step's tokens, a RoPE table, and the request's slots, which are also its positions."""
    angles = torch.rand(_KEYS, 32) * 7
    tokens = Tokens(torch.zeros(_QUERIES).int(), torch.zeros(_QUERIES).int(), torch.tensor([[0, 1]]).int())
    kernels.locate_tokens(torch.tensor([0, _QUERIES]).int(), torch.tensor([_KEYS]).int(), tokens)
    return tokens, Rope(torch.cat([angles.cos(), angles.sin()], 1).to(_dtype())), torch.arange(_KEYS)


def _attention(kv_cache: KvCache, kernels: ModuleType) -> Outputs:
    (tokens, rope, slots), projected = _step(kernels), _noise(_KEYS, 96 + 576)
    rows = reference.pack_rows(torch.zeros(2, PAGE, 512), torch.zeros(2, PAGE, 64), kv_cache)
    rows = rows.to(_dtype()) if kv_cache == "bf16" else rows
    norms = (Norm(torch.rand(size).to(_dtype()), 1e-5) for size in (96, 512))
    query = kernels.write_latents(projected, slots, *norms, rope, rows, slots, kv_cache)
    selected = torch.randperm(_KEYS - _QUERIES)[:_TOP_K].int().repeat(_QUERIES, 1)
    latent, rotated = kernels.absorb_queries(
        _noise(_QUERIES, _HEADS, 256), _noise(_HEADS, 192, 512) / 14, slots[-_QUERIES:], rope
    )
    return query, kernels.sparse_attention(latent, rotated, rows, selected, tokens, 0.1, kv_cache)[0]


def _indexer(kernels: ModuleType) -> Outputs:
    (tokens, rope, slots), keys = _step(kernels), torch.zeros(2, PAGE, 132, dtype=torch.uint8)
    norm = Norm(torch.rand(128), 1e-6, torch.randn(128))
    kernels.write_index_keys(_noise(_KEYS, 128), slots, norm, rope, keys, slots)
    index_inputs = kernels.index_queries(
        _noise(_QUERIES, _HEADS, 128), _noise(_QUERIES, _HEADS), slots[-_QUERIES:], rope
    )
    logits = kernels.index_logits(*index_inputs, keys, tokens, Span(0, _QUERIES, _QUERIES, _KEYS), _TOP_K)
    return (logits[:, : _KEYS - _QUERIES],)


def _router(kernels: ModuleType) -> Outputs:
    # The biases lie further apart than any two scores, so that rounding cannot change the choice of experts.
    router = Router(_noise(32, 512) / 23, torch.randperm(32).float(), 4, 2.5)
    routing = kernels.route(_noise(_QUERIES, 512), _noise(_QUERIES, 512), Norm(_noise(512), 1e-5), router, None)
    return tuple(routing)


def _flash_kernels(kernels: ModuleType) -> Outputs:
    lengths, cache = torch.arange(1, 13).int(), torch.zeros(1, PAGE, 132, dtype=torch.uint8)
    tokens, ring = Tokens(lengths * 0, lengths, lengths[None, :1] * 0), Ring(_noise(1, 2, 8, 128), torch.arange(12) % 8)
    pooling = (torch.randn(4, 128), Norm(torch.rand(128), 1e-6, torch.randn(128)))
    kernels.write_pooled_keys(_noise(12, 128), _noise(12, 128), *pooling, ring, cache, tokens)
    (codes, scales), selected = reference.index_cache_views(cache), torch.zeros(12, 12).int()
    kernels.expand_pools(torch.randint(3, (12, 2)).int(), lengths, selected)
    mixer = Mixer(torch.randn(24, 512) / 23, torch.ones(3), torch.randn(24), 1e-6, 20), Norm(_noise(128), 1e-5)
    last = Mix(torch.rand(_QUERIES, 4), torch.rand(_QUERIES, 4, 4))
    streams, mix, normed = kernels.mix_streams(_noise(_QUERIES, 128), _noise(_QUERIES, 4, 128), last, *mixer)
    return codes.view(torch.float8_e4m3fn).float() * scales[..., None], ring.rows, selected, streams, *mix, normed


def _dcp_kernels(kernels: ModuleType) -> Outputs:
    offers, selected = torch.zeros(2, _QUERIES, _TOP_K).long(), torch.zeros(_QUERIES, _TOP_K).int()
    for rank, logits in enumerate(torch.randn(2, _QUERIES, _KEYS)):
        kernels.offer_keys(logits, logits.topk(_TOP_K).indices.int(), DcpRank(rank, 2), offers[rank])
    kernels.choose_keys(offers, selected)
    merged = kernels.merge_attention(_noise(2, _HEADS, 512).transpose(0, 1), torch.randn(2, _HEADS).T)
    return *kernels.own_keys(selected, DcpRank(1, 2)), *merged


def _experts(kernels: ModuleType) -> Outputs:
    hidden, width = (6144, 512) if _on_a_card() else (128, 128)
    shapes = [(hidden // TILE, width // TILE)] * 2 + [(width // TILE, hidden // TILE)]
    trellises = [torch.randint(-(2**15), 2**15, (*shape, TILE * bits)).short() for bits in (3, 4) for shape in shapes]
    vectors = torch.randn(2, 2, hidden), torch.randn(2, 3, width) / hidden**0.5, torch.randn(2, hidden)
    experts = exl3_reference.Experts.pack(trellises, *(each.half() for each in vectors))
    counts = (2, 80) if _on_a_card() else (2,)  # A prefill has a kernel of its own, which is slow to interpret.
    batches = ((_noise(count, hidden), torch.rand(count, 2), torch.rand(count, 2).argsort().int()) for count in counts)
    return tuple(kernels.run_experts(*batch, experts) for batch in batches)


def _trials(
    caches: Sequence[KvCache], dcp: bool, exl3: bool, flash: bool
) -> dict[str, tuple[Trial, ModuleType, ModuleType]]:
    """Return each trial by name, with the Triton module and the reference module to run it on."""
    trials = {f"attention on {each} rows": (partial(_attention, each), portable, reference) for each in caches}
    return {
        **trials,
        **({"the indexer": (_indexer, portable, reference)} if caches else {}),
        **({"the router": (_router, portable, reference)} if caches else {}),
        **({"context parallelism": (_dcp_kernels, portable, reference)} if dcp else {}),
        **({"an EXL3 layer": (_experts, exl3_portable, exl3_reference)} if exl3 else {}),
        **({"pooling and stream mixing": (_flash_kernels, portable_flash, reference_flash)} if flash else {}),
    }


def _faults(trials: dict[str, tuple[Trial, ModuleType, ModuleType]]) -> Iterator[str]:
    """Run each trial on both modules with the same seed, and describe each trial whose outputs differ."""
    if _on_a_card():
        with compiling_in_parallel():
            for trial, kernels, _ in trials.values():
                trial(kernels)
    for name, (trial, *sides) in trials.items():
        outputs = []
        for kernels in sides:
            torch.manual_seed(0)
            outputs.append(trial(kernels))
        if fault := next(filter(None, map(disagreement, *outputs)), None):
            yield f"{name} {fault}"


def check(
    gpus: Sequence[int] = (),
    caches: Sequence[KvCache] = get_args(KvCache),
    dcp: bool = True,
    exl3: bool = True,
    flash: bool = False,
) -> Iterator[tuple[str, str]]:
    """Yield a level and a message for each visible card, or for Triton's interpreter if there is none.

    `gpus` has the host's index of each visible card. The other arguments choose the kernels to check.
    """
    cards = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if len(cards) < len(gpus):
        yield (
            "fail",
            f"CUDA sees {len(cards)} of GPUs {', '.join(map(str, gpus))}. Run `nvidia-smi`, and look for Xid errors",
        )
        return
    for device in cards or [torch.device("cpu")]:
        where = f"GPU {gpus[device.index] if gpus else device.index}" if cards else "the CPU, in Triton's interpreter"
        if cards:
            torch.cuda.set_device(device)
        if cards and torch.cuda.get_device_capability() < (8, 0):
            yield "skipped", f"{where} is older than sm_80"
            continue
        with device:
            faults = "; ".join(_faults(_trials(caches, dcp, exl3, flash)))
        if faults:
            yield "fail", f"on {where}, {faults}. Do not serve on it; report this with `rigserve logs --bundle`"
        else:
            yield "ok", f"the kernels match their PyTorch references on {where}"
