"""Compare two runs figure by figure, and say which differences are within noise."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from rigserve.placement.plan import Layout
from rigserve.validate.folder import RunFolder
from rigserve.validate.reporting.markdown import number, table
from rigserve.validate.reporting.report import QUALITY_NAMES
from rigserve.validate.results import Chat, Correctness, Decode, Prefill, Provenance, Quality, Thermals

SPEED_NOISE = 0.05
"""darkmaniac7 found that one rig's single-stream runs differ by this much."""
_QUALITY_NOISE, _CELSIUS_NOISE = 0.002, 2


class _Figure(NamedTuple):
    name: str
    value: float
    standard_error: float
    min_noise: float
    """A difference up to this size counts as noise, however small the standard errors are."""
    basis: str = ""
    """This identifies the tasks, reference or load behind the figure. Figures compare only if it is equal."""
    flags: str = ""


def _speed(name: str, rate: float, error: float, flags: list[str]) -> _Figure:
    return _Figure(f"{name}, tok/s", rate, error, SPEED_NOISE * rate, flags=", ".join(flags))


def _figures(run: RunFolder) -> Iterator[_Figure]:
    for cell in run.get(Decode).cells:
        yield _speed(f"Decode at {cell.concurrency}", cell.aggregate_tok_s, cell.standard_error_tok_s, cell.flags)
    for prefill in run.get(Prefill).cells:
        size = prefill.asked_tokens or prefill.prompt_tokens
        yield _speed(f"Prefill of {size:,}", prefill.client_tok_s, prefill.standard_error_tok_s, prefill.flags)
    for each in run.get(Chat).workloads:
        # The stored standard error is the variation between prompts. Both runs use the same prompts, so it is left out.
        yield _speed(f"Chat, {each.name}", each.tok_s, 0, [])
        if each.acceptance is not None:
            yield _Figure(f"Drafts accepted, {each.name}", each.acceptance, 0.5 / math.sqrt(max(1, each.tokens)), 0)
    for score in run.get(Correctness).scores:
        # Recall prompts are sized with the server's tokenizer, so their hash may differ between comparable runs.
        basis = "" if score.name.startswith("Recall") else score.tasks_sha256
        yield _Figure(score.name, score.accuracy, score.standard_error, 0, basis)
    quality = run.get(Quality)
    for name, stats in quality.figures.items():
        basis = f"{quality.reference_sha256} {quality.kl_top_k if name == 'kl' else ''}"
        yield _Figure(QUALITY_NAMES[name], stats.mean, stats.sd / math.sqrt(quality.runs or 1), _QUALITY_NOISE, basis)
    thermals = run.get(Thermals)
    during = " ".join(thermals.during)
    if thermals.hottest_celsius is not None:
        yield _Figure("Hottest card, °C", thermals.hottest_celsius, 0, _CELSIUS_NOISE, during)
    if thermals.mean_w is not None:
        yield _Figure("Mean power, W", thermals.mean_w, 0, SPEED_NOISE * thermals.mean_w, during)


def _verdict(a: _Figure | None, b: _Figure | None) -> str:
    if a is None or b is None:
        return f"not measured in {'A' if a is None else 'B'}"
    if a.basis != b.basis:
        return "not comparable"
    noise = max(2 * math.hypot(a.standard_error, b.standard_error), a.min_noise, b.min_noise)
    return "within noise" if abs(b.value - a.value) <= noise else "higher" if b.value > a.value else "lower"


def _setup(run: RunFolder) -> dict[str, Any]:
    """Return the facts that describe a run's model, engine, layout and hosts."""
    provenance = run.get(Provenance)
    model = next(iter(run.sections.values())).model
    facts: dict[str, Any] = {"Model": model, "Engine": provenance.engine, "Replicas": provenance.replicas}
    layout = dict((provenance.deployed or {}).get("plan", {}).get("layout", {}))
    if layout:  # A run from an earlier release lacks the later keys.
        layout |= {key: Layout.model_fields[key].default for key in ("dcp", "draft_weights") if key not in layout}
    for key in ("gpu", "layers", "kv_cache", "kernels", "all_reduce"):
        layout[key] = ",".join(str(stage.get(key)) for stage in layout.get("stages", ())) or None
    facts |= {key: value for key, value in layout.items() if key not in ("stages", "version")}
    for host in provenance.hosts:
        more = {"driver": host.driver, "checkpoint": (host.checkpoint_sha256 or "")[:16], "caps": host.power_caps_w}
        facts |= {f"{host.host} {name}": value or None for name, value in (host.versions | more).items()}
    return facts


def compare(first: RunFolder, second: RunFolder) -> dict[str, list[dict[str, Any]]]:
    """Return every figure of both runs with a verdict, and the facts in which their setups differ."""
    one, two = ({figure.name: figure for figure in _figures(run)} for run in (first, second))
    figures = []
    for name in one | two:
        a, b = one.get(name), two.get(name)
        verdict = _verdict(a, b)
        figures.append(
            {
                "name": name,
                "a": a and a.value,
                "b": b and b.value,
                "change": b.value / a.value - 1 if a and b and a.value and a.basis == b.basis else None,
                "verdict": verdict,
                "flags": "; ".join(f"{side}: {f.flags}" for side, f in (("A", a), ("B", b)) if f and f.flags),
            }
        )
    was, now = _setup(first), _setup(second)
    setup = [{"name": key, "a": was.get(key), "b": now.get(key)} for key in was | now if was.get(key) != now.get(key)]
    return {"figures": figures, "setup": setup}


def as_markdown(result: dict[str, list[dict[str, Any]]]) -> str:
    def shown(value: float | None) -> str:
        return number(value, ".4f" if abs(value or 0) < 10 else ",.1f")

    figures = (
        (row["name"], shown(row["a"]), shown(row["b"]), number(row["change"], "+.1%"), row["verdict"], row["flags"])
        for row in result["figures"]
    )
    setup = (["-" if value is None else value for value in row.values()] for row in result["setup"])
    tables = table(("Figure", ">A", ">B", ">Change", "B is", "Flags"), figures), table(("Differs", "A", "B"), setup)
    return "\n\n".join(filter(None, tables)) or "Neither run has a measured figure."
