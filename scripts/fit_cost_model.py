"""Fits the cost model's constants to published layouts, and scores it by leaving each layout out in turn.

python -m scripts.fit_cost_model            print the constants and the table of errors
python -m scripts.fit_cost_model --write    also update placement/fitted.json and docs/cost-model.md
python -m scripts.fit_cost_model FILE...    add runs that owners have shared with `rigserve validate --share`
"""

import argparse
import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from rigserve.placement.constants import Constants
from rigserve.placement.cost.fitting import least_squares
from scripts.published import Figure, figures, kernel_figures, shared_figures

ROOT = Path(__file__).parents[1]

PRIORS = {
    # A starting value, and the factor by which the truth could plausibly differ. They are round engineering guesses,
    # made with the published figures in view, and they decide a constant only where no remaining layout does.
    "runtime_gib": (0.5, 3),
    "last_stage_gib": (0.1, 3),
    "staging_gib": (0.1, 3),
    "bandwidth_share": (0.8, 1.2),
    "gemm_share": (0.4, 1.6),
    "attention_share": (0.2, 1.6),
    "indexer_share": (0.2, 1.6),
    "unpack_operations": (16, 2),
    "power_exponent": (0.5, 1.6),
    "launch_us": (2, 2),
    "expert_reuse": (0.3, 1.6),
    "step_ms": (1, 2),
    "verify_ms": (1, 2),
    "hop_ms": (0.5, 1.6),
    "overlap": (0.3, 2),
    "crowding_exponent": (2, 1.6),
    "staged_us": (25, 2),
    "crowded_us": (50, 3),
    "staged_share": (0.5, 1.6),
}
NOISE = {
    # How far repeats of a figure differ, as a fraction.
    "kv_pool_tokens": 0.003,
    "kv_gib": 0.003,
    "step_ms": 0.03,
    "pipespec_tok_s": 0.05,
    "decode_tok_s": 0.03,
    "prefill_tok_s": 0.03,
    "streams_tok_s": 0.15,
    "stage_ms": 0.05,
    "kernel": 0.05,
}
DOUBT = 2
"""Noise is multiplied by this for a derived step time or another checkpoint, and by its square for another engine."""
TITLES = {
    "kv_pool_tokens": "KV pool",
    "step_ms": "Step, ms",
    "pipespec_tok_s": "PipeSpec",
    "decode_tok_s": "One stream",
    "prefill_tok_s": "Prefill",
    "streams_tok_s": "Streams",
}
TARGETS = dict.fromkeys(TITLES, 0.1) | {"kv_pool_tokens": 0.03}
ERROR_BARS = ("kv_pool_tokens", "step_ms", "prefill_tok_s", "streams_tok_s")

START = np.log([value for value, _ in PRIORS.values()])
SPREAD = np.log([factor for _, factor in PRIORS.values()])


def _constants(logs: np.ndarray) -> Constants:
    return Constants(**dict(zip(PRIORS, map(float, np.exp(logs)), strict=True)))


def _noise(figure: Figure, alike: int) -> float:
    """Return a figure's relative noise. The `alike` figures of one layout are not independent, and count as one."""
    derived = figure.quantity == "step_ms" and figure.layout.get("derived")
    doubt = DOUBT**2 if not figure.comparable else DOUBT if derived or not figure.hybrid else 1
    return NOISE[figure.quantity] * doubt * math.sqrt(alike)


def fit(data: Sequence[Figure], logs: np.ndarray = START) -> np.ndarray:
    """Return the logarithms of the constants that minimise the log errors, starting from `logs`."""
    data = [figure for figure in data if figure.layout.get("score_only") != figure.quantity]
    # Another checkpoint's weights are known too roughly to say anything of the buffers beside them.
    data = [figure for figure in data if figure.hybrid or figure.quantity != "kv_pool_tokens"]
    alike = Counter((figure.layout["name"], figure.quantity) for figure in data)
    noise = np.array([_noise(figure, alike[figure.layout["name"], figure.quantity]) for figure in data])

    def residuals(at: np.ndarray) -> np.ndarray:
        constants = _constants(at)
        errors = np.log([figure.predict(constants) / figure.quoted for figure in data])
        return np.concatenate([errors / noise, (at - START) / SPREAD])

    return least_squares(residuals, logs)


def left_out(data: Sequence[Figure], logs: np.ndarray) -> list[tuple[Figure, float]]:
    """Return each figure with its prediction by constants that were fitted without its layout."""
    scored = [figure for figure in data if figure.quantity in TARGETS]
    constants = {
        family: _constants(fit([figure for figure in data if figure.family != family], logs))
        for family in dict.fromkeys(figure.family for figure in scored)
    }
    return [(figure, figure.predict(constants[figure.family])) for figure in scored]


def _table(scores: Sequence[tuple[Figure, float]], fitted: Constants) -> list[str]:
    lines = ["| Figure | Layout | Source | Quoted | Predicted | Error | In the fit |", "|---|---|---|--:|--:|--:|--:|"]
    for quantity, target in TARGETS.items():
        for figure, predicted in (score for score in scores if score[0].quantity == quantity):
            error, digits = predicted / figure.quoted - 1, 1 if figure.quoted < 200 else 0
            shown = f"**{error:+.1%} (miss)**" if abs(error) > target else f"{error:+.1%}"
            marks = "†" * ("assumed" in figure.layout)
            derived = "‡" * (quantity == "step_ms" and "derived" in figure.layout)
            lines.append(
                f"| {TITLES[quantity]}{figure.detail and ', '}{figure.detail} | {figure.layout['name']}{marks} "
                f"| {figure.layout['source'][0]} | {figure.quoted:,.{digits}f}{derived} | {predicted:,.{digits}f} "
                f"| {shown} | {figure.predict(fitted) / figure.quoted - 1:+.1%} |"
            )
    return lines


def _errors(scores: Sequence[tuple[Figure, float]], quantity: str) -> list[float]:
    return [abs(predicted / figure.quoted - 1) for figure, predicted in scores if figure.quantity == quantity]


def _rms(errors: Sequence[float]) -> float:
    return math.sqrt(sum(error**2 for error in errors) / len(errors))


def _summary(scores: Sequence[tuple[Figure, float]]) -> list[str]:
    lines = ["| Figure | Aim | Within it | Median error | RMS | Worst |", "|---|--:|--:|--:|--:|--:|"]
    for quantity, target in TARGETS.items():
        if not (errors := _errors(scores, quantity)):
            continue
        met = f"{target:.0%} | {sum(error <= target for error in errors)} of {len(errors)}"
        lines.append(
            f"| {TITLES[quantity]} | {met} | {np.median(errors):.1%} | {_rms(errors):.1%} | {max(errors):.1%} |"
        )
    return lines


def _differences(data: Sequence[Figure]) -> list[str]:
    layouts: dict[str, dict[str, None]] = {}
    for figure in (figure for figure in data if not figure.comparable):
        layouts.setdefault(figure.layout["differs"], {})[figure.layout["name"]] = None
    rows = (f"| {'; '.join(names)} | {reason} |" for reason, names in layouts.items())
    return ["| Layouts | How the engine differs from ours |", "|---|---|", *rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write", action="store_true", help="also update fitted.json and the tables in the manual")
    parser.add_argument("shared", nargs="*", type=Path, metavar="FILE", help="a file from `rigserve validate --share`")
    write, shared = (arguments := parser.parse_args()).write, arguments.shared

    data = figures() + kernel_figures() + shared_figures(shared)
    logs = fit(data)
    fitted, scores = _constants(logs), left_out(data, logs)
    hybrid = [score for score in scores if score[0].hybrid]
    comparable = [score for score in scores if score[0].comparable]
    values = {name: float(f"{value:.4g}") for name, value in asdict(fitted).items() if name in PRIORS}
    blocks = {
        "constants": ["| Constant | Fitted |", "|---|--:|", *(f"| `{name}` | {v:.3g} |" for name, v in values.items())],
        "summary": _summary(comparable),
        "comparable": _table(comparable, fitted),
        "differences": _differences(data),
        "others": _table([score for score in scores if not score[0].comparable], fitted),
    }
    print("\n\n".join("\n".join(lines) for lines in blocks.values()))
    if write:
        error = {quantity: math.ceil(100 * _rms(_errors(hybrid, quantity))) / 100 for quantity in ERROR_BARS}
        text = json.dumps({"constants": values, "error": error}, indent=2)
        (ROOT / "placement/fitted.json").write_text(text + "\n", encoding="utf-8")
        page = ROOT / "docs/cost-model.md"
        text = page.read_text(encoding="utf-8")
        for name, lines in blocks.items():
            block = "\n".join([f"<!-- {name} -->", *lines, "<!-- end -->"])
            text = re.sub(rf"<!-- {name} -->.*?<!-- end -->", block, text, flags=re.DOTALL)
        page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
