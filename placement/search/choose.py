"""Runs the search over TP sizes, and settles the context."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from rigserve.placement.hardware.rig import Rig
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.options import DEFAULT_PROMPT_TOKENS, Goal, PlanOptions
from rigserve.placement.search.option_checks import too_few_groups
from rigserve.placement.search.pipelines import EFFORT, Brief, Found, Search

TP_SIZES = (1, 2, 4, 8, 16)
DCP_SIZES = (1, 2, 4, 8)
CONTEXT_FLOORS = (131_072, 32_768, 8192, 1024)
"""Without --context, speed is not bought with the context below the first of these that the rig can hold."""
CONTEXT_SHARE = 0.97
"""Without --context, the share of the predicted pool that is promised. vLLM will not start if the pool is short."""
SPEED_FOR_CONTEXT, CONTEXT_STEP = 0.02, 1.25
"""Without --context, this share of the best speed is given up for a pool at least this many times as large."""


class Chooser:
    """Raises UserError if the rig has no route at all for these options."""

    def __init__(self, rig: Rig, shape: ModelShape, options: PlanOptions) -> None:
        self._rig, self._shape, self._options = rig, shape, options
        self.search = cache(self._search)
        sizes = [options.tp] if options.tp else [tp for tp in TP_SIZES if not shape.tp_problem(tp)]
        searches = {tp: self.search(tp, options.dcp or 1) for tp in sizes}
        self._sizes = [tp for tp, search in searches.items() if search.courses]
        if not self._sizes:
            refusals = [refusal for search in searches.values() for refusal in search.refusals]
            raise refusals[-1] if refusals else too_few_groups(options)

    def _search(self, tp: int, dcp: int) -> Search:
        return Search(self._rig, self._shape, self._options.model_copy(update={"dcp": dcp}), tp)

    def _searches(self, tp: int) -> Iterator[Search]:
        """From the least context parallelism up."""
        options = self._options
        free = options.context and options.dcp is None and self._shape.sparse and options.kernels != "stock"
        sizes = [dcp for dcp in DCP_SIZES if tp % dcp == 0] if free else [options.dcp or 1]
        return (self.search(tp, dcp) for dcp in sizes)

    def brief(self, goal: Goal, need: float) -> Brief:
        options, limit = self._options, self._shape.max_context
        enough = math.inf if goal == "context" else options.context or math.ceil(limit / CONTEXT_SHARE)
        prompt = options.prompt_tokens or min(DEFAULT_PROMPT_TOKENS, options.context or limit)
        return Brief(goal, need, enough, prompt)

    def needs(self) -> list[int]:
        if self._options.context:
            return [self._options.context]
        limit, least = self._shape.max_context, self._options.prompt_tokens or 0
        return list(dict.fromkeys(min(limit, max(least, floor)) for floor in CONTEXT_FLOORS))

    def best_at(self, tp: int, brief: Brief, effort: int = EFFORT) -> Found | None:
        """Context parallelism costs time, so it is used only for a context that would not fit, or would cost drafts."""
        best = None
        for search in self._searches(tp):
            found = self._best_of(search, brief, effort)
            best = min(filter(None, (best, found)), key=lambda one: one.rank, default=None)
            if best and best.tokens >= (self._options.context or 0) and not self._lacks_drafts(best, brief.goal):
                break
        return best

    def _lacks_drafts(self, found: Found, goal: Goal) -> bool:
        """Whether the search may have given some up for room."""
        searched = self._options.mtp is None and self._shape.mtp is not None
        return searched and goal in ("latency", "throughput") and found.pipeline.engine.mtp < 2

    @staticmethod
    def _best_of(search: Search, brief: Brief, effort: int) -> Found | None:
        found = search.best(brief, effort=effort)
        if found is None or brief.goal != "context" or found.tokens < 1:
            return found
        # Many splits share the largest pool. Take the fastest of them.
        fixed = replace(brief, goal="latency", need=found.tokens, enough=found.tokens)
        fastest = search.best(fixed, effort=effort) or found
        return fastest._replace(rank=(found.rank[0], *fastest.rank), settled=found.settled)

    def ranking(self, brief: Brief, effort: int = EFFORT) -> list[Found]:
        """The best pipeline of each TP size that fits, best first."""
        found = [self.best_at(tp, brief, effort) for tp in self._sizes]
        return sorted(filter(None, found), key=lambda one: one.rank)

    def roomier(self, brief: Brief, fastest: Found) -> Brief:
        """The brief with as large a pool as comes almost free."""
        found, search = fastest, self.search(fastest.pipeline.stage_configs[0].tp, fastest.pipeline.engine.dcp)
        while (need := math.ceil(found.tokens * CONTEXT_STEP)) <= brief.enough < math.inf:
            larger = search.best(replace(brief, need=need))
            if larger is None or larger.rank[0] > fastest.rank[0] * (1 + SPEED_FOR_CONTEXT):
                break
            found, brief = larger, replace(brief, need=need)
        return brief

    def context(self, found: Found) -> int:
        if self._options.context:
            return self._options.context
        longest = min(found.tokens, self._shape.max_context)
        safe = int(found.tokens * CONTEXT_SHARE)
        if safe >= longest:
            return longest
        return min(longest, max(safe // 1024 * 1024 or safe, self._options.prompt_tokens or 0))
