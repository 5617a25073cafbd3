"""Sets several plans side by side: the presets on one rig, or one model on several rigs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rich.console import Group, RenderableType
from rich.text import Text

from rigserve.placement.cost.proposal import Proposal
from rigserve.report.data import proposal_data
from rigserve.report.rows import tabulate


class Outcome(NamedTuple):
    """What the planner says of one model on one rig."""

    rig: str
    model: str
    result: Proposal | str
    """This is the plan, or the message that says why there is none."""


def overview_data(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    def entry(result: Proposal | str) -> dict[str, Any]:
        return (
            {"plan": None, "refusal": result}
            if isinstance(result, str)
            else {"plan": proposal_data(result), "refusal": None}
        )

    return {"plans": [{"rig": each.rig, "model": each.model, **entry(each.result)} for each in outcomes]}


def _cells(proposal: Proposal) -> dict[str, str]:
    layout, predicted, pool = proposal.plan.layout, proposal.predicted, proposal.kv_pool_tokens
    cells = {
        "Layout": f"TP{layout.tp} x PP{len(layout.stages)}",
        ">Context": f"{layout.context:,}",
        ">KV pool": f"{pool:,}" if pool else "-",
    }
    if predicted:
        cells[">One stream"] = f"{predicted.decode_tok_s[1]:,.0f}"
        if sessions := predicted.sessions:
            cells |= {
                ">Each session": f"{sessions.decode_tok_s:,.0f}",
                ">First token, s": f"{sessions.first_token_s:,.0f}",
            }
        else:
            cells[f">{layout.max_seqs} at once"] = f"{predicted.decode_tok_s[layout.max_seqs]:,.0f}"
            cells[">Prefill"] = f"{predicted.prefill_tok_s:,.0f}"
    return cells


def overview_report(outcomes: Sequence[Outcome]) -> RenderableType:
    """Return a table of the plans, and notes on those that are missing, cannot run or are not checked."""
    several_rigs, several_models = len({each.rig for each in outcomes}) > 1, len({each.model for each in outcomes}) > 1
    rows, notes, too_large, unchecked = [], [], [], []
    for rig, model, result in outcomes:
        labels = ({"Rig": rig} if several_rigs or not several_models else {}) | (
            {"Model": model} if several_models else {}
        )
        name = " on ".join(reversed(labels.values()))
        if isinstance(result, Proposal):
            rows.append(labels | _cells(result) | {"Runs": "no" if result.cannot_run else "yes"})
            if result.cannot_run:
                notes.append(f"{name} cannot run, so its figures are an estimate: {'; '.join(result.cannot_run)}.")
            if not result.checked:
                unchecked.append(name)
        elif several_models:
            too_large.append(name)
        else:
            notes.append(f"{name} has no plan: {result}")
    if too_large:
        notes.append(f"These have no plan; give one as --model to see why: {', '.join(too_large)}.")
    if unchecked:
        notes.append(f"These figures are not checked against published runs: {', '.join(unchecked)}.")
    columns = max(map(list, rows), key=len) if rows else []
    table = tabulate(columns, ([row.get(title, "-") for title in columns] for row in rows), collapse_padding=True)
    title = Text("Predicted (context and KV pool in tokens, speeds in tok/s)", "bold")
    parts: list[RenderableType] = [title, table, Text()] if rows else []
    return Group(*parts, *map(Text, notes))
