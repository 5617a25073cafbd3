"""This module tells the sampler which rows of a structured request's logits are still inside its reasoning block."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm.v1.core.sched.output import GrammarOutput


class ReasoningRows(NamedTuple):
    request_id: str
    rows: int
    """This counts the request's first rows of logits, up to the draft token that closes the block."""
    stop_tokens: list[int]


@dataclass
class GrammarWithReasoning(GrammarOutput):
    reasoning: list[ReasoningRows]


def with_reasoning(
    scheduler: Any, draft_tokens: Mapping[str, list[int]], grammar: GrammarOutput, skipped_rows: int = 0
) -> GrammarWithReasoning:
    """Return `grammar` with the reasoning rows of each structured request that has stop tokens.

    The first `skipped_rows` draft tokens belong to earlier steps that are still in flight.
    """
    reasoning = []
    for req_id in grammar.structured_output_request_ids:
        request = scheduler.requests[req_id]
        drafts = [token for token in draft_tokens.get(req_id, ()) if token >= 0]
        rows = scheduler.structured_output_manager._get_constraint_bounds(request, drafts).constraint_start
        if rows > skipped_rows and (stops := request.sampling_params.all_stop_token_ids):
            reasoning.append(ReasoningRows(req_id, rows - skipped_rows, sorted(stops)))
    return GrammarWithReasoning(grammar.structured_output_request_ids, grammar.grammar_bitmask, reasoning)
