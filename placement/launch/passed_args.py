"""Checks the arguments that a user passes on to vLLM against those that the plan sets."""

import re
from collections.abc import Sequence

from rigserve.common.errors import UserError
from rigserve.placement.options import PlanOptions

# What to use in place of each vLLM flag that would break the plan.
_PLANNED_FLAGS = {
    "--tensor-parallel-size": "--tp",
    "-tp": "--tp",
    "--pipeline-parallel-size": "--layers",
    "-pp": "--layers",
    "--decode-context-parallel-size": "--dcp",
    "-dcp": "--dcp",
    "--kv-cache-dtype": "--kv-cache",
    "--max-model-len": "--context",
    "--max-num-seqs": "--max-seqs",
    "--kv-offloading-size": "--host-cache",
    "--served-model-name": "--served-name",
    "--port": "--port before the `--`",
    "--gpu-memory-utilization": "`memory_utilization` in a rig file",
    **dict.fromkeys(
        (
            *("--model", "--host", "--worker-cls", "--distributed-executor-backend", "--additional-config"),
            *("--block-size", "--data-parallel-size", "-dp"),
            *("--prefill-context-parallel-size", "-pcp"),
        )
    ),
}

# Each row gives a plan option, a value, and the vLLM arguments that work only when the option has that value.
_REQUIRED_OPTIONS = (
    ("dcp", 1, r"--(dcp-comm-backend|d?cp-kv-cache-interleave-size)"),
    # Our loader quantises vLLM's own MTP layer, for Marlin, and its head gives BF16.
    ("draft_weights", "bf16", r"--load-format (?!auto)|--moe-backend (?!auto|marlin)|--speculative-config|head-dtype"),
)


def _refuse_planned(args: Sequence[str]) -> None:
    for arg in args:
        flag = arg.partition("=")[0].partition(".")[0].replace("_", "-")
        if flag in _PLANNED_FLAGS:
            fix = f"use {_PLANNED_FLAGS[flag]}" if _PLANNED_FLAGS[flag] else "leave it out"
            raise UserError(f"rigserve sets vLLM's {flag} itself; {fix}")


def _as_text(args: Sequence[str]) -> str:
    return " ".join(args).replace("_", "-").replace("=", " ")


def check_args_for_exl3(args: Sequence[str]) -> None:
    """Raise UserError if one of vLLM's arguments cannot be used with EXL3 experts."""
    if found := re.search(r"--load-format (?!auto)|--enable-expert-parallel|(?<!\S)-ep\b", _as_text(args)):
        raise UserError(f"EXL3 experts cannot run with vLLM's {found[0].strip()}; leave it out")


def options_for_vllm_args(args: Sequence[str], options: PlanOptions) -> PlanOptions:
    """Return `options` with the values that vLLM's arguments require, or raise UserError if they conflict."""
    _refuse_planned(args)
    for name, value, pattern in _REQUIRED_OPTIONS:
        if found := re.search(pattern, _as_text(args)):
            if getattr(options, name) not in (None, value):
                raise UserError(f"vLLM's {found[0].strip()} goes only with --{name.replace('_', '-')} {value}")
            options = options.model_copy(update={name: value})
    return options
