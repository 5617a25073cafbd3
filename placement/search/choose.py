"""The outer loop of the search: it compares TP and DCP sizes, and chooses the context if the user gave none."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from rigserve.placement.hardware.rig import Rig
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.options import DEFAULT_PROMPT_TOKENS, Goal, PlanOptions
from rigserve.placement.search.option_checks import too_few_groups
from rigserve.placement.search.pipelines import EFFORT, Candidate, Criteria, Search

TP_SIZES = (1, 2, 4, 8, 16)
DCP_SIZES = (1, 2, 4, 8)
MIN_CONTEXTS = (131_072, 32_768, 8192, 1024)
"""Without --context, a plan must hold the first of these that the rig can, even if a shorter context were faster."""
CONTEXT_SHARE = 0.97
"""Without --context, the context is this share of the predicted pool, since vLLM will not start on too small a pool."""
SPEED_FOR_CONTEXT, CONTEXT_STEP = 0.02, 1.25
"""Without --context, this share of the best speed is given up for a pool at least this many times as large."""


class Chooser:
    """Runs a Search for each TP and DCP size. The constructor raises UserError if no size has any route."""

    def __init__(self, rig: Rig, shape: ModelShape, options: PlanOptions) -> None:
        self._rig, self._shape, self._options = rig, shape, options
        self.search = cache(self._search)
        sizes = [options.tp] if options.tp else [tp for tp in TP_SIZES if not shape.tp_problem(tp)]
        searches = {tp: self.search(tp, options.dcp or 1) for tp in sizes}
        self._tp_sizes = [tp for tp, search in searches.items() if search.routes]
        if not self._tp_sizes:
            refusals = [refusal for search in searches.values() for refusal in search.refusals]
            raise refusals[-1] if refusals else too_few_groups(options)

    def _search(self, tp: int, dcp: int) -> Search:
        return Search(self._rig, self._shape, self._options.model_copy(update={"dcp": dcp}), tp)

    def _searches(self, tp: int) -> Iterator[Search]:
        """Return a Search for each DCP size that the options allow, smallest first."""
        options = self._options
        demanding = options.context or options.sessions
        any_dcp = demanding and options.dcp is None and self._shape.sparse and options.kernels != "stock"
        sizes = [dcp for dcp in DCP_SIZES if tp % dcp == 0] if any_dcp else [options.dcp or 1]
        return (self.search(tp, dcp) for dcp in sizes)

    def criteria(self, goal: Goal, min_pool: float) -> Criteria:
        options, limit = self._options, self._shape.max_context
        pool_cap = math.inf if goal == "context" else options.context or math.ceil(limit / CONTEXT_SHARE)
        prompt = options.prompt_tokens or options.least_context or min(DEFAULT_PROMPT_TOKENS, options.context or limit)
        return Criteria(goal, min_pool, pool_cap, prompt)

    def min_pools(self) -> list[int]:
        """Return the pool sizes to demand, largest first. The caller takes the first that some pipeline holds."""
        if self._options.context:
            return [self._options.context]
        limit, least = self._shape.max_context, self._options.least_context
        return list(dict.fromkeys(min(limit, max(least, context)) for context in MIN_CONTEXTS))

    def best_at(self, tp: int, criteria: Criteria, effort: int = EFFORT) -> Candidate | None:
        """Return the best pipeline of this TP size, or None if none fits.

        DCP costs time, so a larger DCP size is tried only while the context does not fit, or fits only at the price
        of draft tokens.
        """
        best, context = None, self._options.context or 0
        for search in self._searches(tp):
            candidate = self._best_of(search, criteria, effort)
            best = min(filter(None, (best, candidate)), key=lambda each: each.sort_key, default=None)
            if best and best.pool >= context and not self._lacks_drafts(best, criteria.goal):
                break
        return best

    def _lacks_drafts(self, candidate: Candidate, goal: Goal) -> bool:
        """Return whether the search may have given up draft tokens to make room for the KV cache."""
        searched = self._options.mtp is None and self._shape.mtp is not None
        return searched and goal in ("latency", "throughput") and candidate.pipeline.engine.mtp < 2

    @staticmethod
    def _best_of(search: Search, criteria: Criteria, effort: int) -> Candidate | None:
        best = search.best(criteria, effort=effort)
        if best is None or criteria.goal != "context" or best.pool < 1:
            return best
        # Many splits share the largest pool. Take the fastest of them.
        same_pool = replace(criteria, goal="latency", min_pool=best.pool, pool_cap=best.pool)
        fastest = search.best(same_pool, effort=effort) or best
        return fastest._replace(sort_key=(best.value, *fastest.sort_key), complete=best.complete)

    def ranking(self, criteria: Criteria, effort: int = EFFORT) -> list[Candidate]:
        """Return the best pipeline of each TP size that fits, best first."""
        candidates = [self.best_at(tp, criteria, effort) for tp in self._tp_sizes]
        return sorted(filter(None, candidates), key=lambda each: each.sort_key)

    def with_larger_pool(self, criteria: Criteria, fastest: Candidate) -> Criteria:
        """Raise the criteria's `min_pool` in steps, while the best pipeline stays nearly as fast as `fastest`."""
        best, search = fastest, self.search(fastest.pipeline.tp, fastest.pipeline.engine.dcp)
        while (min_pool := math.ceil(best.pool * CONTEXT_STEP)) <= criteria.pool_cap < math.inf:
            larger = search.best(replace(criteria, min_pool=min_pool))
            if larger is None or larger.value > fastest.value * (1 + SPEED_FOR_CONTEXT):
                break
            best, criteria = larger, replace(criteria, min_pool=min_pool)
        return criteria

    def context(self, candidate: Candidate) -> int:
        """Return the context to serve: the user's, or else the longest that the candidate's pool safely holds."""
        if self._options.context:
            return self._options.context
        longest = min(candidate.pool, self._shape.max_context)
        safe = int(candidate.pool * CONTEXT_SHARE)
        if safe >= longest:
            return longest
        return min(longest, max(safe // 1024 * 1024 or safe, self._options.least_context))
