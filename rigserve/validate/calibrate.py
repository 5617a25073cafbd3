"""Fit the cost model's constants to a validation run, for `rigserve plan --calibrate`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from pydantic import ValidationError

from rigserve.common.errors import UserError
from rigserve.placement.constants import Constants
from rigserve.placement.cost.calibration import Measurement, calibrate
from rigserve.placement.cost.deployed import Deployed
from rigserve.placement.cost.pipeline import Pipeline
from rigserve.placement.cost.speed import first_draft_share
from rigserve.validate.client.prompts import EDITS
from rigserve.validate.folder import RunFolder
from rigserve.validate.results import Chat, Decode, Prefill, Provenance

_MAX_RATIO = 2
"""A measurement that differs from its prediction by this factor suggests a fault or another rig."""


class Fit(NamedTuple):
    """A fit holds one measured figure, with its predictions before and after calibration."""

    figure: str
    measured: float
    before: float
    after: float


class Calibration(NamedTuple):
    constants: Constants
    fits: list[Fit]
    notes: list[str]

    def data(self) -> dict[str, Any]:
        return {"fits": [fit._asdict() for fit in self.fits], "notes": self.notes}


def measured_speeds(run: RunFolder) -> Iterator[Measurement]:
    """Yield the run's usable decode and prefill rates.

    A flagged cell is left out, because it does not show what the hardware can do. So is a cell of several streams that
    several replicas may have shared.
    """
    for cell in run.get(Decode).cells:
        streams = cell.concurrency
        if cell.aggregate_tok_s > 0 and not cell.flags and (streams == 1 or (run.get(Provenance).replicas or 1) == 1):
            yield Measurement(
                "streams" if streams > 1 else "decode", streams, cell.aggregate_tok_s, cell.tokens_per_step
            )
    for prefill in run.get(Prefill).cells:
        if prefill.client_tok_s > 0 and not prefill.flags:
            yield Measurement("prefill", prefill.prompt_tokens, prefill.client_tok_s)


def calibration_from(run: RunFolder, assumed: Callable[[], Pipeline | None]) -> Calibration:
    """Fit the constants to `run`. If its server did not report a plan, `assumed` supplies the pipeline."""
    measurements, notes = list(measured_speeds(run)), []
    if not measurements:
        raise UserError(f"{run.path} has no decode or prefill cell without flags, so there is nothing to fit")
    if described := run.get(Provenance).deployed:
        try:
            deployed = Deployed.model_validate(described)
        except ValidationError:
            raise UserError(f"the plan in {run.path / 'provenance.json'} is damaged, or from a later release") from None
        pipeline = deployed.pipeline()
        measurements.insert(0, Measurement("pool", deployed.plan.layout.context, deployed.kv_pool_tokens))
    else:
        pipeline = assumed()
        notes.append("The run does not record its plan, so it is taken to be this command's plan without --calibrate.")
    if pipeline is None:
        raise UserError("the cost model does not cover the CPU engine, or a card without speed figures")
    steps = [each.tokens_per_step for each in run.get(Chat).workloads if each.tokens_per_step and each.name != EDITS]
    step = max(steps + [each.tokens_per_step or 1 for each in measurements])
    if not described and step > pipeline.engine.mtp + 1:
        raise UserError(
            f"the run gave {step:.2f} tokens per step, more than this plan can; give --mtp as the server had it"
        )
    constants = calibrate(pipeline, measurements)
    fits = [Fit(m.label, m.value, m.predict(pipeline), m.predict(pipeline, constants)) for m in measurements]
    for each, fit in zip(measurements, fits, strict=True):
        if each.kind in ("decode", "prefill") and not 1 / _MAX_RATIO < fit.measured / fit.after < _MAX_RATIO:
            raise UserError(
                f"the cost model comes no nearer than {fit.after:,.0f} tok/s to the run's {fit.measured:,.0f} "
                f"({fit.figure}); was it made on this rig and model?"
            )
    if max(constants.bandwidth_share, constants.gemm_share, constants.attention_share, constants.indexer_share) > 1:
        notes.append("The fit needs more than the cards' nominal speed, so it may not carry over to other layouts.")
    if steps and pipeline.engine.mtp:
        constants = replace(constants, acceptance=first_draft_share(pipeline.engine.mtp, fmean(steps)))
        notes.append(f"Draft acceptance comes from the run's chat section: {fmean(steps):.2f} tokens per step.")
    if any(not 1 / _MAX_RATIO < fit.measured / fit.before < _MAX_RATIO for fit in fits):
        notes.append("The run is over twice or under half the prediction. Look for a fault before trusting this fit.")
    return Calibration(constants, fits, notes)
