"""Declares the planner's flags once, for every command that plans."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from pydantic import ValidationError

from rigserve.common.errors import UserError
from rigserve.common.invalid import InvalidValue
from rigserve.placement.models.drafter import read_drafter
from rigserve.placement.options import (
    DEFAULT_BATCHED_TOKENS,
    DEFAULT_MAX_SEQS,
    DEFAULT_PROMPT_TOKENS,
    Goal,
    PlanOptions,
    Sessions,
)
from rigserve.placement.plan import DraftWeights, KvCache

Command = Callable[..., None]
ReplicaCount = Annotated[int, typer.Option(min=1, max=256, help="Plan so that the rig holds this many replicas.")]

_DCP_HELP = "Decode context parallelism (DCP): the cards that split each KV cache. Default: as many as --context needs."
_SESSIONS_HELP = "Plan for this many conversations of this length at once, like 5x200K."
_PIPESPEC_HELP = (
    "PipeSpec sends a lone request's next draft tokens into idle stages before earlier ones are verified. "
    "Default: on where it helps."
)
_CONTEXT_DRAFTS_HELP = (
    "Also draft the text that a request copies from its own context, as in edits to files. It turns PipeSpec on. "
    "Default: on with PipeSpec."
)


def _option(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, show_default=False)


def tokens(flag: str, text: str | None) -> int | None:
    """Parse a number of tokens such as `131,072` or `128K`. `flag` names the option in the error."""
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,12}|\d{1,3}(?:[,_]\d{3}){1,3})([km]?)", text.strip().lower(), re.ASCII)
    if not match:
        raise UserError(f"{flag} takes a number of tokens, like 131072 or 128K, not {text[:40]!r}")
    return int(match[1].replace(",", "")) * {"": 1, "k": 1024, "m": 1024**2}[match[2]]


def _sessions(text: str | None) -> Sessions | None:
    """Parse a load such as `5x200K`."""
    if text is None:
        return None
    if not (match := re.fullmatch(r"\s*([0-9]{1,9})\s*[xX*\u00d7](.+)", text)):
        raise UserError(f"--sessions takes a count and a length in tokens, like 5x200K, not {text[:40]!r}")
    try:
        return Sessions(conversations=int(match[1]), tokens=tokens("--sessions, after its x,", match[2]))
    except ValidationError as invalid:
        value = InvalidValue(invalid)
        raise UserError(f"in --sessions, the number of {value.key} {value.problem}") from None


def items(text: str | None) -> list[str] | None:
    """Split a list at commas or spaces."""
    return None if text is None else re.split(r"\s*,\s*|\s+", text.strip())


def _parse(
    tp: Annotated[int | None, _option("Tensor parallelism (TP): the cards in each stage.", "N")] = None,
    dcp: Annotated[int | None, _option(_DCP_HELP, "N")] = None,
    layers: Annotated[str | None, _option("Layers in each stage, like 22,20,20,16.", "LIST")] = None,
    hosts: Annotated[str | None, _option("The host of each stage, like bw,cmp,cmp.", "LIST")] = None,
    kv_cache: Annotated[KvCache | None, _option("KV cache format. Default: 8 bits if bf16 would cost context.")] = None,
    mtp: Annotated[
        int | None, _option("Draft tokens per step, by multi-token prediction (MTP); 0 is off.", "K")
    ] = None,
    drafter: Annotated[Path | None, _option("A DFlash drafter for GLM-5.3-Flash, in place of MTP.", "FOLDER")] = None,
    draft_weights: Annotated[DraftWeights | None, _option("The MTP layer's format. Default: int8 if possible.")] = None,
    pipespec: Annotated[bool | None, _option(_PIPESPEC_HELP)] = None,
    context_drafts: Annotated[bool | None, _option(_CONTEXT_DRAFTS_HELP)] = None,
    host_cache: Annotated[str | None, _option("Tokens of evicted prefixes to keep in host memory.", "N")] = None,
    disk_cache: Annotated[str | None, _option("Disk on each host for prefixes, such as 200GB.", "SIZE")] = None,
    all_reduce: Annotated[Literal["auto", "nccl", "custom"] | None, _option("auto chooses for each stage.")] = None,
    kernels: Annotated[
        Literal["auto", "portable", "stock"] | None,
        _option("Sparse attention kernels: ours (auto, portable) or vLLM's (stock)."),
    ] = None,
    context: Annotated[str | None, _option("Most tokens in a request. Default: the most that fit.", "N")] = None,
    max_seqs: Annotated[int | None, _option(f"Requests decoded at once. Default: {DEFAULT_MAX_SEQS}.", "N")] = None,
    max_batched_tokens: Annotated[
        str | None, _option(f"Most tokens in a step. Default: {DEFAULT_BATCHED_TOKENS}.", "N")
    ] = None,
    prompt_tokens: Annotated[
        str | None, _option(f"The prompt length to predict prefill for. Default: {DEFAULT_PROMPT_TOKENS}.", "N")
    ] = None,
    sessions: Annotated[str | None, _option(_SESSIONS_HELP, "NxTOKENS")] = None,
    optimize: Annotated[
        Goal | None, _option("What the search optimises. Default: latency, or with --sessions throughput.")
    ] = None,
) -> PlanOptions:
    values: dict[str, Any] = locals() | {
        "layers": items(layers),
        "hosts": items(hosts),
        "sessions": _sessions(sessions),
        "drafter": drafter and read_drafter(drafter),
    }
    for name in ("host_cache", "context", "max_batched_tokens", "prompt_tokens"):
        values[name] = tokens(f"--{name.replace('_', '-')}", values[name])
    try:
        return PlanOptions.model_validate(values)
    except ValidationError as invalid:
        if (value := InvalidValue(invalid)).flag == "--layers":
            raise UserError(f"--layers takes a count of 1 or more for each stage, like 17,13, not {layers!r}") from None
        raise UserError(f"{value.flag} {value.problem}") from None


def with_options(name: str, parse: Callable[..., object]) -> Callable[[Command], Command]:
    """Return a decorator that replaces a typer command's parameter `name` with the flags of `parse`, which makes it."""
    flags = inspect.signature(parse).parameters

    def decorate(command: Command) -> Command:
        every = (*inspect.signature(command, eval_str=True).parameters.values(), *flags.values())
        parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in every if each.name != name]

        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            parsed = parse(**{flag: arguments.pop(flag) for flag in flags})
            command(**arguments, **{name: parsed})

        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


with_plan_options = with_options("options", _parse)
