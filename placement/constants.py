"""The constants of the memory and speed models. scripts/fit_cost_model.py writes their values to fitted.json."""

import json
from dataclasses import dataclass
from importlib.resources import files


@dataclass(frozen=True)
class Constants:
    runtime_gib: float
    """A rank's CUDA context, graphs, activations and NCCL buffers."""
    last_stage_gib: float
    """What sampling and drafting add to that."""
    staging_gib: float
    """What a host without P2P adds to that."""
    bandwidth_share: float
    """Of the card's nominal memory bandwidth, when reading weights."""
    gemm_share: float
    """Of its nominal BF16 rate, in the projections and the experts."""
    attention_share: float
    """The same in attention."""
    indexer_share: float
    """The same in the indexer's scores and top-k."""
    unpack_operations: float
    """What unpacking one quantised weight costs, in nominal operations."""
    power_exponent: float
    """Arithmetic slows by (full draw / cap) to this power."""
    launch_us: float
    """The floor of one kernel inside a CUDA graph."""
    expert_reuse: float
    """How much of a drafted token's routing repeats that of the tokens before it."""
    step_ms: float
    """Scheduling and sampling, once a step."""
    verify_ms: float
    """Checking and handing back drafts, once a step."""
    hop_ms: float
    """Handing a step to the next stage, apart from the transfer."""
    overlap: float
    """How many more batches are in flight for each further stage, with several streams."""
    crowding_exponent: float
    """Small peer transfers slow by (cards behind switches / 2) to this power."""
    staged_us: float
    """The latency of an all-reduce through host memory, for each doubling of the ranks."""
    crowded_us: float
    """The same when the whole group, of three or more cards, shares one switch."""
    staged_share: float
    """Of the PCIe line rate, for a pair that goes through host memory."""
    acceptance: float = 0.79
    """How often the first draft is accepted. It is quoted, from cebeuq's 1.79 tokens a step, and not fitted."""


_FIT = json.loads(files(__package__).joinpath("fitted.json").read_text(encoding="utf-8"))

FITTED = Constants(**_FIT["constants"])
ERROR: dict[str, float] = _FIT["error"]
"""By quantity, the root-mean-square relative error on published layouts that were left out of the fit."""
