"""This module lists the speeds that owners have published for their rigs and engines. Every figure is quoted."""

from collections import Counter
from typing import TYPE_CHECKING, Literal, NamedTuple

from rigserve.placement.explain.limits import is_measured_model
from rigserve.validate.results import Quoted

if TYPE_CHECKING:
    from rigserve.validate.sections.job import Job

_CEBEUQ = "cebeuq/glm53-cmp170hx-recipe"
_DARKMANIAC = "darkmaniac7/glm53-cmp170hx-blackwell-recipe"


class _Run(NamedTuple):
    """This holds one published run's tokens per second: decode by number of streams, and prefill by prompt length."""

    source: str
    setting: str
    decode: dict[int, float]
    prefill: dict[int, float]


RIGS: dict[str, tuple[dict[str, int], list[_Run]]] = {
    "cmp8": (
        {"cmp-170hx": 8},
        [
            _Run(_CEBEUQ, "22,20,20,16 at 160 W, prose", {1: 52.1, 8: 135.5}, {13_000: 1585}),
            _Run(_DARKMANIAC, "22,20,20,16, code", {1: 93.1, 8: 216}, {}),
            _Run(_DARKMANIAC, "22,20,20,16, prose", {1: 60.7, 8: 151}, {17_000: 2270, 83_000: 2370}),
        ],
    ),
    "cmp8-blackwell2": (
        {"cmp-170hx": 8, "rtx-pro-6000": 2},
        [
            _Run(_DARKMANIAC, "30,12,12,12,12, code", {1: 104, 8: 244}, {}),
            _Run(_DARKMANIAC, "30,12,12,12,12, prose", {1: 66, 8: 194}, {17_000: 3400, 27_000: 3800, 64_000: 4141}),
        ],
    ),
    "blackwell4": (
        {"rtx-pro-6000": 4},
        [
            _Run(
                "the release validation of verdictai/glm52-exl3-sparkinfer",
                "TP4, DCP4, EXL3",
                {1: 48.9, 2: 112.9, 4: 188.2, 8: 266.8},
                {8201: 1502, 64_512: 1249, 128_881: 1182},
            )
        ],
    ),
}
"""This maps each rig's name to its count of each card, and to its published runs."""


def quoted(job: "Job", section: Literal["decode", "prefill"]) -> list[Quoted]:
    """Return the figures of the rig that `--published` names, or else of the one with the server's cards and model."""
    name = job.settings.published
    if not name and (pipeline := job.pipeline):
        shape, cards = pipeline.shape, Counter(group.card.name for group in pipeline.groups for _ in group.gpus)
        if is_measured_model(shape):
            name = next((name for name, (rig_cards, _) in RIGS.items() if rig_cards == cards), None)
    return [
        Quoted(source=run.source, setting=run.setting, size=size, tok_s=rate)
        for run in (RIGS[name][1] if name else ())
        for size, rate in getattr(run, section).items()
    ]
