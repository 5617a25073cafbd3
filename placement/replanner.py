"""Plans a layout again on fewer cards, and keeps each of its settings that still fits."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, Literal, get_args

from pydantic import ByteSize

from rigserve.common.errors import UserError
from rigserve.placement import planner
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.options import PlanOptions
from rigserve.placement.plan import Layout, Plan
from rigserve.placement.search.choose import MIN_CONTEXTS

Choice = Literal["context", "kernels", "kv_cache", "mtp", "pipespec", "tp", "dcp", "all_reduce", "layers", "hosts"]
"""These options may have to give way. Of two that no longer fit together, the earlier one is kept."""


def chosen_in(options: PlanOptions) -> tuple[Choice, ...]:
    """Return the options that the owner gave, among those that may have to give way."""
    return tuple(name for name in get_args(Choice) if getattr(options, name) not in (None, "auto"))


def _values(old: Layout, chosen: Collection[Choice]) -> Mapping[str, list[Any]]:
    """Return the values to try for each option, best first."""
    caches, kernels, reduces = (
        {getattr(s, name) for s in old.stages} for name in ("kv_cache", "kernels", "all_reduce")
    )
    hosts = tuple(stage.host for stage in old.stages)
    return {
        "context": [old.context, *(context for context in MIN_CONTEXTS if context < old.context)],
        "kernels": list(kernels) if len(kernels) == 1 else [],
        "kv_cache": list(caches) if len(caches) == 1 else ["int8"],  # Only the 8-bit caches can mix.
        "mtp": list(range(old.mtp, -1, -1)),
        "pipespec": [old.pipespec],
        "tp": [old.tp],
        "dcp": [old.dcp],
        # Stages of one card say nothing of the all-reduce, and the search takes the custom one wherever it helps.
        "all_reduce": list(reduces) if "all_reduce" in chosen or (old.tp > 1 and reduces == {"nccl"}) else [],
        "layers": [old.split] if "layers" in chosen else [],
        "hosts": [hosts] if all(hosts) else [],
    }


def plan_again(old: Layout, rig: Rig, shape: ModelShape, fixed: PlanOptions, chosen: Collection[Choice]) -> Plan | None:
    """Return the best plan that keeps what it can of `old`, or None if nothing fits.

    The options in `fixed` never change. The `chosen` ones are kept in preference to the rest of the layout.
    """
    # A config's `vllm_args` may rule out a quantised drafter or context parallelism, so neither is brought in.
    always: dict[str, object] = {
        "max_seqs": old.max_seqs,
        "max_batched_tokens": fixed.max_batched_tokens or old.max_batched_tokens,
        "drafter": old.drafter,
        "draft_weights": old.draft_weights,
        "host_cache": old.host_cache_tokens,
        "disk_cache": ByteSize(old.disk_cache_bytes),
        "dcp": 1 if old.dcp == 1 else None,
        "mtp": fixed.mtp if old.mtp else 0,
        "kv_cache": "nvfp4" if old.stages[0].kv_cache == "nvfp4" else None,  # The search does not try this by itself.
    }
    options = fixed.model_copy(update=always | {"context": min(old.context, MIN_CONTEXTS[-1])})
    named = tuple(host for host in rig.hosts if host.name in {stage.host for stage in old.stages})
    if named and planner.fits(smaller := rig.model_copy(update={"hosts": named}), shape, options):
        rig = smaller
    elif not planner.fits(rig, shape, options):
        return None
    values = {name: each if getattr(fixed, name) is None else [] for name, each in _values(old, chosen).items()}
    for name in sorted(get_args(Choice), key=lambda name: name not in chosen):
        tries = (options.model_copy(update={name: value}) for value in values[name])
        options = next((each for each in tries if planner.fits(rig, shape, each)), options)
    if (context := options.context or 0) < old.context:
        with suppress(UserError):
            largest = planner.plan(rig, shape, options.model_copy(update={"context": None, "optimize": "context"}))
            context = max(context, min(largest.plan.layout.context, old.context))
    kept = {"context": context, "context_drafts": old.context_drafts and bool(options.pipespec)}
    with suppress(UserError):
        new = planner.plan(rig, shape, options.model_copy(update=kept)).plan
        # A layout that names no family must not gain the family's flags.
        return new.model_copy(update={"layout": new.layout.model_copy(update={"family": old.family})})
    return None


def _settings(layout: Layout) -> dict[str, str]:
    def of_stages(name: str) -> str:
        return "+".join(sorted({getattr(stage, name) for stage in layout.stages}))

    return {
        "context": f"{layout.context:,}",
        **{name: str(getattr(layout, name)).lower() for name in ("tp", "dcp", "mtp", "pipespec", "context_drafts")},
        **{name: of_stages(name) for name in ("kv_cache", "kernels", "all_reduce")},
        "layers": ",".join(map(str, layout.split)),
        "hosts": ",".join(stage.host or "" for stage in layout.stages).strip(","),
    }


def changes(old: Layout, new: Layout) -> str:
    """Return a sentence that names each setting in which the new layout differs from the old one."""
    before, after = _settings(old), _settings(new)
    changed = [f"{name} from {was} to {after[name]}" for name, was in before.items() if was and was != after[name]]
    return f"It changed {'; '.join(changed) or 'only the cards'}."
