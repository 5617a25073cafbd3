"""Describes a replica's start: the kernels that each stage runs, and how long each phase took."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def with_tuning(kernels: Mapping[str, Any], why_not: str | None) -> dict[str, Any]:
    """Add the host's tuning result to a rank's description of its kernels. `why_not` is None if the host has tuned.

    A host that has not tuned for this release may still hold an earlier tuning, which its ranks then use.
    """
    if why_not is None:
        return {**kernels, "tuned": True, "tuning": "tuned"}
    return {**kernels, "tuning": f"{'on an earlier tuning' if kernels['tuned'] else 'untuned'}, because {why_not}"}


def kernels_line(stage: int, kernels: Mapping[str, Any]) -> str:
    layers = "; ".join(f"{kind}: {kernels[kind]}" for kind in ("attention", "experts", "projections"))
    return f"Stage {stage} runs {layers}. It is {kernels['tuning']}."


def start_summary(
    kernels: Sequence[Mapping[str, Any]], phases_s: Mapping[str, float], kept_stages: Sequence[int]
) -> Iterator[str]:
    yield from (kernels_line(stage, own) for stage, own in enumerate(kernels))
    if kept_stages:
        yield f"The weights of stage {', '.join(map(str, kept_stages))} had stayed on the cards."
    phases = ", ".join(f"{phase} {seconds:.0f}" for phase, seconds in phases_s.items() if seconds >= 0.5)
    yield f"The start took {sum(phases_s.values()):.0f} s: {phases}."
