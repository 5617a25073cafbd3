"""Formats a Proposal for the terminal. Every cell is a Text, so that no name is read as Rich markup."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import accumulate, chain, groupby

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rigserve.placement.constants import ERROR
from rigserve.placement.cost.memory import GIB, StageMemory
from rigserve.placement.cost.proposal import Proposal
from rigserve.placement.plan import Plan
from rigserve.report.rows import tabulate

BAR_CELLS = 24
BAR_PARTS = (("█", "blue", "weights"), ("▒", "yellow", "buffers"), ("▓", "green", "KV pool"), ("·", "dim", "unused"))
LEGEND = {
    "TP": "tensor parallelism: the number of cards that share each stage's layers",
    "PP": "pipeline parallelism: the number of stages, each of which runs some of the layers",
    "DCP": "decode context parallelism: the number of a stage's cards that split each KV cache",
    "MTP": "the model's multi-token prediction layer, which proposes draft tokens",
    "PipeSpec": "sends a lone request's next draft tokens into idle stages before earlier ones are verified",
    "KV pool": "the tokens that the KV cache holds, over all requests",
}


_table = partial(tabulate, collapse_padding=True)


def _pairs(rows: Iterable[tuple[str, str]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(max_width=37, overflow="fold")
    grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*map(Text, row))
    return grid


def layer_ranges(plan: Plan) -> list[str]:
    """Return each stage's first and last layer, as in `22-41`."""
    split = plan.layout.split
    return [f"{end - count}-{end - 1}" for count, end in zip(split, accumulate(split), strict=True)]


def _short_split(plan: Plan) -> str:
    """Return the layers per stage, with long runs of equal stages folded, as in `30,12x8`."""
    runs = [(count, len(list(run))) for count, run in groupby(plan.layout.split)]
    return ",".join(f"{count}x{times}" if times > 4 else ",".join([str(count)] * times) for count, times in runs)


def placement_table(plan: Plan) -> Table:
    layout = plan.layout
    stages, rows = zip(layout.stages, plan.assignment.placements, layer_ranges(plan), strict=True), []
    for index, (stage, placement, layers) in enumerate(stages):
        mark = (" +DFlash" if layout.drafter else " +MTP") if layout.mtp and index == len(layout.stages) - 1 else ""
        gpus, link = ",".join(map(str, placement.gpus)), "-" if placement.link == "X" else placement.link
        rows.append((index, placement.host, gpus, stage.gpu, link, layers + mark, stage.kv_cache, stage.kernels))
    return _table((">Stage", "Host", "GPUs", "Card", "Link", "Layers", "Cache", "Kernels"), rows)


def _bar(stage: StageMemory, pool_tokens: int) -> Text:
    sizes = accumulate((stage.weights, stage.buffers, pool_tokens * stage.token_bytes))
    edges = [0, *(round(BAR_CELLS * size / stage.card) for size in sizes), BAR_CELLS]
    return Text.assemble(*((mark * (edges[i + 1] - edges[i]), style) for i, (mark, style, _) in enumerate(BAR_PARTS)))


def _memory(proposal: Proposal) -> RenderableType:
    pool, rows = proposal.kv_pool_tokens or 0, []
    for index, stage in enumerate(proposal.memory):
        sizes = (f"{size / GIB:.1f}" for size in (stage.weights, stage.buffers, stage.room, stage.card))
        rows.append((index, _bar(stage, pool), *sizes, f"{stage.tokens:,}"))
    table = _table((">Stage", "Memory of one card", ">Weights", ">Buffers", ">KV room", ">Card", ">KV tokens"), rows)
    key = Text("  ").join(Text.assemble((mark, style), f" {name}") for mark, style, name in BAR_PARTS)
    return Group(table, Text.assemble(key, "  (sizes in GiB)"))


def _by_streams(rates: Mapping[int, float]) -> str:
    """Word the speeds of several streams, as in `128 tok/s for 2 streams, 201 for 4`."""
    first, *others = (count for count in rates if count > 1)
    return ", ".join([f"{rates[first]:,.0f} tok/s for {first} streams", *(f"{rates[n]:,.0f} for {n}" for n in others)])


def _predictions(proposal: Proposal) -> Iterable[tuple[str, str]]:
    error = {name: f"±{share:.0%}" if proposal.checked else "not checked" for name, share in ERROR.items()}
    yield "KV pool", f"{proposal.kv_pool_tokens:,} tokens ({error['kv_pool_tokens']})"
    if predicted := proposal.predicted:
        layout, rates, spread = proposal.plan.layout, predicted.decode_tok_s, predicted.spread_tok_s
        step = f"{predicted.step_ms:.1f} ms per step ({error['step_ms']})"
        yield "One stream", f"{predicted.plain_tok_s:,.1f} tok/s, at {step}"
        if layout.pipespec:
            yield "  With PipeSpec", f"{rates[1]:,.1f} tok/s (unmeasured)"
        if layout.context_drafts:
            speeds = predicted.workloads
            edits = f"{speeds.edits_with_context_drafts:,.0f} for edits"
            yield "  With context drafts", f"{speeds.code:,.0f} tok/s for new code, {edits} (unmeasured)"
        if spread:
            yield "Several streams, in total", f"{_by_streams(rates)} ({error['streams_tok_s']})"
        if spread and len(layout.stages) > 1:
            yield "  With decodes spread over the stages", f"up to {_by_streams(spread)} (unmeasured)"
        prefill = f"{predicted.prefill_tok_s:,.0f} tok/s for a prompt of {predicted.prompt_tokens:,} tokens"
        yield "Prefill", f"{prefill} ({error['prefill_tok_s']})"
        if each := predicted.sessions:
            first = f"{each.first_token_s:,.1f} s to the first token if nothing is cached"
            yield (
                f"{each.sessions.conversations} session(s) of {each.sessions.tokens:,} tokens",
                f"{each.decode_tok_s:,.1f} tok/s for each, and {first} (not checked)",
            )


def _runners_up(proposal: Proposal) -> Table:
    most, rows = f">{proposal.plan.layout.max_seqs} at once", []
    for other in proposal.runners_up:
        speeds = ["-"] * 3
        if predicted := other.predicted:
            rates = predicted.decode_tok_s
            speeds = [f"{rates[1]:,.1f}", f"{rates[max(rates)]:,.0f}", f"{predicted.prefill_tok_s:,.0f}"]
        rows.append((other.label, _short_split(other.plan), f"{other.kv_pool_tokens:,}", *speeds))
    return _table(("Alternative", "Layers per stage", ">KV pool", ">One stream", most, ">Prefill"), rows)


def _legend(proposal: Proposal) -> Table:
    """Define the terms that this proposal's report uses, and no others."""
    words = [headline(proposal.plan), "MTP" * proposal.plan.layout.mtp, "KV pool" * bool(proposal.memory)]
    words += [*chain(*proposal.reasons), *(other.label for other in proposal.runners_up)]
    words += chain(*_predictions(proposal)) if proposal.memory else ()
    return _pairs((term, meaning) for term, meaning in LEGEND.items() if any(term in text for text in words))


def calibration_report(fits: Iterable[tuple[str, float, float, float]], notes: Iterable[str]) -> RenderableType:
    """Tabulate `fits`. Each gives a name, the measured value, and the predictions before and after calibration."""
    rows = ((name, *(f"{value:,.1f}".removesuffix(".0") for value in values)) for name, *values in fits)
    table = _table(("The run's own layout", ">Measured", ">Predicted before", ">After"), rows)
    return Group(Text(), Text("Calibration (KV pool in tokens, speeds in tok/s)", "bold"), table, *map(Text, notes))


def headline(plan: Plan) -> str:
    layout = plan.layout
    dcp = f" (DCP{layout.dcp})" if layout.dcp > 1 else ""
    return f"TP{layout.tp}{dcp} x PP{len(layout.stages)} on {layout.ranks} GPU(s), context {layout.context:,}"


def proposal_report(proposal: Proposal) -> RenderableType:
    parts: list[RenderableType] = [Text(headline(proposal.plan), "bold")]
    if proposal.cannot_run:
        parts.append(Text("It cannot run on this rig; see the notes.", "bold red"))
    parts += [Text(), placement_table(proposal.plan)]

    def section(title: str, body: RenderableType) -> None:
        parts.extend((Text(), Text(title, "bold"), body))

    if proposal.memory:
        parts += [Text(), _memory(proposal)]
        title = "Predicted (± is the typical error on published layouts)" if proposal.checked else "Predicted"
        section(title, _pairs(_predictions(proposal)))
        section("Bottlenecks", _pairs((what.capitalize(), text) for what, text in proposal.bottlenecks))
        section("Why this plan", _pairs(proposal.reasons))
    if proposal.runners_up:
        section("Runners-up (KV pool in tokens, speeds in tok/s)", _runners_up(proposal))
    if proposal.notes:
        section("Notes", Text("\n".join(proposal.notes)))
    section("Terms", _legend(proposal))
    return Group(*parts)
