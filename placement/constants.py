"""The constants of the memory and speed models. scripts/fit_cost_model.py writes their values to fitted.json."""

import json
from dataclasses import dataclass
from importlib.resources import files


@dataclass(frozen=True)
class Constants:
    runtime_gib: float
    """The memory that a rank's CUDA context, graphs, activations and NCCL buffers take."""
    last_stage_gib: float
    """The memory that sampling and drafting add on the last stage."""
    staging_gib: float
    """The memory that tensor parallelism adds on cards without P2P."""
    bandwidth_share: float
    """The share of the card's nominal memory bandwidth that reading weights reaches."""
    gemm_share: float
    """The share of the card's nominal BF16 rate that the projections, the experts and dense attention reach."""
    attention_share: float
    """The share of that rate that sparse, latent and linear attention reach."""
    indexer_share: float
    """The share of that rate that the indexer's scoring and top-k reach."""
    unpack_operations: float
    """What unpacking one quantised weight costs, in nominal operations."""
    power_exponent: float
    """Arithmetic slows by (full draw / cap) to this power."""
    launch_us: float
    """The least time that one kernel takes inside a CUDA graph."""
    expert_reuse: float
    """How much of a drafted token's routing repeats that of the tokens before it."""
    step_ms: float
    """The time that scheduling and sampling take in each step."""
    verify_ms: float
    """The time that verifying and returning draft tokens takes in each step."""
    hop_ms: float
    """The time to hand a step to the next stage, apart from the transfer itself."""
    overlap: float
    """How many more batches are in flight for each further stage, with several streams."""
    crowding_exponent: float
    """Small peer transfers slow by (the group's cards behind one switch / 2) to this power."""
    staged_us: float
    """The latency of an all-reduce through host memory, for each doubling of the ranks."""
    crowded_us: float
    """This replaces `staged_us` when the whole group, of three or more cards, shares one switch."""
    staged_share: float
    """The share of the PCIe line rate that a pair of cards reaches when it copies through host memory."""
    acceptance: float = 0.79
    """How often the first draft token is accepted. It is quoted from cebeuq's 1.79 tokens a step, not fitted."""


_FIT = json.loads(files(__package__).joinpath("fitted.json").read_text(encoding="utf-8"))

FITTED = Constants(**_FIT["constants"])
ERROR: dict[str, float] = _FIT["error"]
"""The root-mean-square relative error of each quantity, on published layouts that were left out of the fit."""
