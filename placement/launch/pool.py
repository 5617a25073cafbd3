"""Compares the KV cache that the cards really have room for with the plan's context."""

from collections.abc import Sequence

from rigserve.common.errors import UserError
from rigserve.placement.plan import Plan

_SAFE_SHARE = 0.99
"""The room that vLLM finds differs a little from one start to the next."""


def require_pool(plan: Plan, pages: Sequence[int]) -> None:
    """Raise UserError, naming a context that would fit, unless each rank's pages hold the planned one."""
    rank, layout = min(range(len(pages)), key=pages.__getitem__), plan.layout
    tokens = max(pages[rank] - 1, 0) * layout.page_tokens  # vLLM keeps one page back.
    if tokens >= layout.context:
        return
    safe = int(tokens * _SAFE_SHARE)
    fits = safe // 1024 * 1024 or safe
    advice = f"A context of {fits:,} would fit: plan again with `--context {fits}`. Or else give" if fits else "Give"
    raise UserError(
        f"stage {rank // layout.tp} (host {plan.placement_of(rank).host}, GPU {plan.gpu_of(rank)}) has room for "
        f"{tokens:,} tokens of KV cache, and the context is {layout.context:,}. {advice} that stage fewer layers, "
        "or raise its host's `memory_utilization`."
    )
