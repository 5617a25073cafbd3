"""Write `report.md` and its plots from whichever sections a run's folder holds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from rigserve.placement.cost.deployed import Deployed
from rigserve.report.table import headline, layer_ranges
from rigserve.validate import results
from rigserve.validate.folder import MARK, REPORT, RunFolder, write_atomically
from rigserve.validate.reporting.markdown import number, table, text
from rigserve.validate.reporting.plot import Series, plot

QUALITY_NAMES = {"top1_agreement": "Top-1 agreement", "nll": "NLL", "nll_ratio": "NLL over the reference's", "kl": "KL"}


def _plan(deployed: Deployed, predicted_pool: int | None) -> Iterator[str]:
    plan, layout = deployed.plan, deployed.plan.layout
    predicted = f" ({predicted_pool:,} predicted)" if predicted_pool else ""
    yield (
        f"{headline(plan)}, {layout.max_seqs} sequences, {layout.mtp} draft token(s), PipeSpec "
        f"{'on' if layout.pipespec else 'off'}. The KV cache holds {deployed.kv_pool_tokens:,} tokens{predicted}. "
        "TP counts a stage's GPUs, and PP the stages. PipeSpec fills idle stages with a lone request's draft tokens."
    )
    rows = zip(layout.stages, plan.assignment.placements, layer_ranges(plan), strict=True)
    yield table(
        ("Host", "GPUs", "Card", "Link", "Layers", "KV cache", "Kernels", "All-reduce"),
        (
            (p.host, ",".join(map(str, p.gpus)), s.gpu, p.link, layers, s.kv_cache, s.kernels, s.all_reduce)
            for s, p, layers in rows
        ),
    )


def _provenance(section: results.Provenance, folder: RunFolder) -> Iterator[str]:
    facts = {"Engine": section.engine, "Context": section.context, "Replicas": section.replicas}
    yield " ".join(f"{name}: {text(value)}." for name, value in facts.items() if value)
    with suppress(ValidationError):
        yield from _plan(Deployed.model_validate(section.deployed), section.predicted_pool_tokens)
    yield table(
        ("Host", "Installed", "Driver", "Power caps, W", "Checkpoint"),
        (
            (
                host.host,
                ", ".join(f"{name} {version}" for name, version in host.versions.items()),
                host.driver or "-",
                ", ".join(f"{cap:g}" for cap in host.power_caps_w) or "-",
                (host.checkpoint_sha256 or "-")[:16],
            )
            for host in section.hosts
        ),
    )


def _quotes_and_plot(
    folder: RunFolder,
    name: str,
    x_label: str,
    rates: Sequence[tuple[int, float, float | None]],
    quotes: Sequence[results.Quoted],
) -> Iterator[str]:
    """Yield the table of quoted figures, then write the plot and yield its link.

    `rates` holds each size with its measured and its predicted rate.
    """
    yield table(
        (f">{x_label}", ">Quoted, tok/s", "Setting", "Source"),
        ((f"{each.size:,}", number(each.tok_s), each.setting, each.source) for each in quotes),
    )
    if rates:
        series = [
            Series("Measured", [(size, rate) for size, rate, _ in rates], measured=True),
            Series("Predicted", [(size, rate) for size, _, rate in rates if rate]),
        ]
        for setting in dict.fromkeys(each.setting for each in quotes):
            series.append(Series(f"Quoted: {setting}", [(q.size, q.tok_s) for q in quotes if q.setting == setting]))
        write_atomically(folder.path / f"{name}.svg", plot(series, x_label))
        yield f"![Tokens per second by {x_label.lower()}]({name}.svg)"


def _decode(section: results.Decode, folder: RunFolder) -> Iterator[str]:
    yield table(
        (">Streams", ">Measured, tok/s", ">±", ">Predicted", ">Decoding", ">Tokens per step", ">Seconds", "Flags"),
        (
            (
                cell.concurrency,
                *map(
                    number, (cell.aggregate_tok_s, cell.standard_error_tok_s, cell.predicted_tok_s, cell.mean_streams)
                ),
                number(cell.tokens_per_step, ".2f"),
                f"{cell.seconds:g}",
                ", ".join(cell.flags),
            )
            for cell in section.cells
        ),
    )
    rates = [(cell.concurrency, cell.aggregate_tok_s, cell.predicted_tok_s) for cell in section.cells]
    yield from _quotes_and_plot(folder, "decode", "Streams", rates, section.published)


def _prefill(section: results.Prefill, folder: RunFolder) -> Iterator[str]:
    yield table(
        (">Prompt tokens", ">First token, s", ">Measured, tok/s", ">±", ">By the server", ">Predicted", "Flags"),
        (
            (
                f"{cell.prompt_tokens:,}",
                number(cell.ttft_s, ".2f"),
                *map(number, (cell.client_tok_s, cell.standard_error_tok_s, cell.server_tok_s, cell.predicted_tok_s)),
                ", ".join(cell.flags),
            )
            for cell in section.cells
        ),
    )
    rates = [(cell.prompt_tokens, cell.client_tok_s, cell.predicted_tok_s) for cell in section.cells]
    yield from _quotes_and_plot(folder, "prefill", "Prompt tokens", rates, section.published)


def _chat(section: results.Chat, folder: RunFolder) -> Iterator[str]:
    yield table(
        ("Prompts", ">Tokens", ">Measured, tok/s", ">±", ">Predicted", ">First token, s", ">Draft acceptance"),
        (
            (
                f"{each.prompts} {each.name}",
                f"{each.tokens:,}",
                *map(number, (each.tok_s, each.standard_error_tok_s, each.predicted_tok_s)),
                number(each.ttft_s, ".2f"),
                number(each.acceptance, ".0%"),
            )
            for each in section.workloads
        ),
    )


def _correctness(section: results.Correctness, folder: RunFolder) -> Iterator[str]:
    if section.scores:
        yield f"Up to {section.concurrency} tasks at once, at temperature 0, capped at {section.max_tokens:,} tokens."
    yield table(
        ("Tasks", ">Right", ">At the output cap", ">Failed requests"),
        ((each.name, f"{each.right} of {each.asked}", each.capped, each.errors) for each in section.scores),
    )


def _quality(section: results.Quality, folder: RunFolder) -> Iterator[str]:
    if section.figures:
        yield (
            f"{section.runs} run(s) over {section.positions:,} positions, against reference "
            f"{text(section.reference_sha256[:16])} from {text(section.reference_model)}. "
            "The negative log-likelihood (NLL) and the KL divergence are in nats."
        )
    yield table(
        ("Figure", ">Mean", ">SD", ">Minimum", ">Maximum"),
        ((QUALITY_NAMES[name], *(f"{value:.4f}" for _, value in stats)) for name, stats in section.figures.items()),
    )


def _thermals(section: results.Thermals, folder: RunFolder) -> Iterator[str]:
    if section.cards:
        yield (
            f"{section.samples} samples, during {text(', '.join(section.during) or 'no section')}. The hottest card "
            f"reached {number(section.hottest_celsius, '.0f')} °C. All the cards drew {number(section.mean_w, ',.0f')} "
            f"W on average, and {number(section.peak_w, ',.0f')} W at most."
        )
    yield table(
        ("Host", ">GPU", ">Hottest, °C", ">Mean, W", ">Peak, W", ">Cap, W", "Slowdowns"),
        (
            (
                card.host,
                card.gpu,
                *(number(each, ".0f") for each in (card.hottest_celsius, card.mean_w, card.peak_w, card.cap_w)),
                "not measured" if card.slowdowns is None else ", ".join(card.slowdowns) or "none",
            )
            for card in section.cards
        ),
    )


_BODIES: dict[str, Callable[[Any, RunFolder], Iterator[str]]] = dict(
    zip(results.SECTIONS, (_provenance, _decode, _prefill, _chat, _correctness, _quality, _thermals), strict=True)
)


def gate_text(gate: results.Gate) -> str:
    limit = f"at most {gate.at_most:.4g}" if gate.at_least is None else f"at least {gate.at_least:.4g}"
    return f"{gate.name}: {gate.value:.4g} ({limit})"


def gaps(section: results.Section) -> list[str]:
    """Return a warning if a section passed but a part of it was not measured, which `passed` alone would hide."""
    partly = section.status == "passed" and any("not measured" in note for note in section.notes)
    return ["a part was not measured"] if partly else []


def _verdict(section: results.Section) -> str:
    gates = [gate_text(gate) for gate in section.gates if section.status == "passed" or not gate.passed]
    return "; ".join(gates + gaps(section))


def write_report(folder: RunFolder) -> None:
    sections = {name: folder.sections[name] for name in results.SECTIONS if name in folder.sections}
    last = max(sections.values(), key=lambda section: section.date)
    rows = [
        (name, each.status, _verdict(each)) if (each := sections.get(name)) else (name, "not run", "")
        for name in results.SECTIONS
    ]
    parts = [
        f"# Validation of {text(last.model)}",
        MARK,
        f"Measured by rigserve {text(last.rigserve)} on {text(last.date[:10])}. ± is one standard error. Predictions "
        "are the planner's, at the measured draft acceptance. Quoted figures are other owners', on their own engines.",
        table(("Section", "Result", "Gates"), rows),
    ]
    for name, section in sections.items():
        notes = "\n".join(f"- {text(note)}" for note in section.notes)
        parts += [f"## {name.capitalize()}", *_BODIES[name](section, folder), notes]
    write_atomically(folder.path / REPORT, "\n\n".join(filter(None, parts)) + "\n")
