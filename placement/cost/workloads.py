"""Predicts one stream's speed for each kind of text. No rig has measured these; docs/cost-model.md gives the basis."""

from dataclasses import replace
from typing import NamedTuple

from rigserve.placement.cost.pipeline import Pipeline
from rigserve.placement.cost.speed import PipelineLoad, first_draft_share

CODE_ACCEPTANCE = first_draft_share(3, 2.77)
"""Owners report 2.77 tokens a step with three draft tokens, where prose is taken to give 2.63."""
COPIED_SHARE, COPY_TOKENS, CHUNK_TOKENS = 0.8, 16, 8
"""Context drafts yield this share of an edit, in runs of this many tokens, through chunks of this width."""


class WorkloadSpeeds(NamedTuple):
    """One stream's tokens per second."""

    prose: float
    code: float
    edits_with_context_drafts: float

    def by_name(self, context_drafts: bool) -> dict[str, float]:
        """Return the speed of each workload. Without context drafts, an edit is code like any other."""
        edits = self.edits_with_context_drafts if context_drafts else self.code
        return {"prose": self.prose, "code": self.code, "edits": edits}


def workload_speeds(pipeline: Pipeline) -> WorkloadSpeeds:
    acceptance = max(CODE_ACCEPTANCE, pipeline.constants.acceptance)
    code = replace(pipeline, constants=replace(pipeline.constants, acceptance=acceptance)).decode_tok_s()
    # A run takes its full chunks, and one more that holds the miss.
    width = CHUNK_TOKENS if pipeline.shape.family.PAGED_ONLY else 1 + pipeline.engine.mtp
    chunk = pipeline.speed.in_batches(1, 1).work._replace(queries=width)
    copying = COPY_TOKENS / pipeline.seconds(PipelineLoad(chunk, COPY_TOKENS / width + 1, COPY_TOKENS))
    edits = 1 / (COPIED_SHARE / max(copying, code) + (1 - COPIED_SHARE) / code)
    return WorkloadSpeeds(pipeline.decode_tok_s(), code, edits)
