"""Adjusts the cost model's constants, which are fitted to published runs, to what an owner has measured."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from rigserve.common.errors import UserError
from rigserve.placement.constants import FITTED, Constants
from rigserve.placement.cost.fitting import least_squares
from rigserve.placement.cost.pipeline import Pipeline
from rigserve.placement.cost.speed import first_draft_share

PRIOR_SPREAD = {
    # The factor by which a rig could plausibly differ from the published ones. A run cannot tell these apart, so each
    # takes a part of the difference.
    "runtime_gib": 2,
    "bandwidth_share": 1.2,
    "gemm_share": 1.4,
    "attention_share": 1.4,
    "indexer_share": 1.4,
    "unpack_operations": 1.4,
    "launch_us": 1.5,
    "expert_reuse": 1.1,
    "step_ms": 1.5,
    "verify_ms": 1.5,
    "hop_ms": 1.5,
}
_NOISE = {"pool": 0.003, "decode": 0.01, "streams": 0.1, "prefill": 0.01}


class Measurement(NamedTuple):
    """One figure that `rigserve validate` measured on a running pipeline."""

    kind: Literal["pool", "decode", "streams", "prefill"]
    size: int
    """The context for `pool`, the prompt's tokens for `prefill`, and otherwise the number of streams."""
    value: float
    """The measured tokens for `pool`, and otherwise the tokens per second."""
    tokens_per_step: float | None = None
    """The tokens that a step yielded. It depends on the text, so it is kept out of the hardware's constants."""

    @property
    def label(self) -> str:
        names = {"pool": "KV pool", "decode": "One stream", "streams": f"{self.size} streams"}
        return names.get(self.kind, f"Prefill of {self.size:,}")

    def predict(self, pipeline: Pipeline, constants: Constants = FITTED) -> float:
        """Return what the cost model predicts for `value`."""
        if self.tokens_per_step and pipeline.engine.mtp:
            constants = replace(constants, acceptance=first_draft_share(pipeline.engine.mtp, self.tokens_per_step))
        pipeline = replace(pipeline, constants=constants)
        if self.kind == "pool":  # Not floored to whole pages, so that the fit has a slope to follow.
            return max(1, min(stage.room / stage.token_bytes for stage in pipeline.memory(self.size)))
        if self.kind == "prefill":
            return pipeline.prefill_tok_s(self.size)
        return pipeline.decode_tok_s() if self.kind == "decode" else pipeline.spread_tok_s(self.size)


def calibrate(pipeline: Pipeline, measurements: Sequence[Measurement]) -> Constants:
    """Return the constants that best explain the measurements of `pipeline`, while staying near the shipped ones."""
    start, spread = np.log([getattr(FITTED, name) for name in PRIOR_SPREAD]), np.log(list(PRIOR_SPREAD.values()))

    def constants(logs: np.ndarray) -> Constants:
        values = dict(zip(PRIOR_SPREAD, map(math.exp, logs), strict=True))
        return replace(FITTED, **values | {"expert_reuse": min(1, values["expert_reuse"])})

    def residuals(logs: np.ndarray) -> np.ndarray:
        trial = constants(logs)
        errors = [math.log(each.predict(pipeline, trial) / each.value) / _NOISE[each.kind] for each in measurements]
        return np.concatenate([errors, (logs - start) / spread])

    try:
        return constants(least_squares(residuals, start))
    except ArithmeticError:
        raise UserError("the cost model cannot be fitted to this run; was it made on this rig and model?") from None
