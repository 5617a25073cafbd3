"""Checks the arguments that a user passes on to vLLM against the plan, and turns some of them into plan options."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import ValidationError

from rigserve.common.errors import UserError
from rigserve.common.invalid import InvalidValue
from rigserve.placement.launch.vllm_flags import Argument, find_arguments
from rigserve.placement.options import PlanOptions
from rigserve.placement.plan import Layout

_LEAVE_OUT = "leave it out"
_UTILIZATION = "use `memory_utilization` in a rig file"
_REPLICAS = "use --min-replicas of `rigserve configs`"

_ALWAYS_REFUSED = {
    "--tensor-parallel-size": "use --tp",
    "--pipeline-parallel-size": "use --layers",
    "--decode-context-parallel-size": "use --dcp",
    "--kv-cache-dtype": "use --kv-cache",
    "--max-model-len": "use --context",
    "--max-num-seqs": "use --max-seqs",
    "--kv-offloading-size": "use --host-cache",
    "--served-model-name": "use --served-name",
    "--port": "use --port before the `--`",
    "--host": "use --host before the `--`",
    "--gpu-memory-utilization": _UTILIZATION,
    "--data-parallel-size": _REPLICAS,
    **dict.fromkeys(("--model", "--worker-cls", "--distributed-executor-backend", "--additional-config"), _LEAVE_OUT),
    **dict.fromkeys(("--block-size", "--prefill-context-parallel-size"), _LEAVE_OUT),
}
"""No release has deployed a Serve config that spells out one of these. Each maps to its remedy."""
_REFUSED = {
    **_ALWAYS_REFUSED,
    "--config": "give the file's flags after the `--`, where they are checked",
    "--device-memory-utilization": _UTILIZATION,
    "--kv-cache-dtype-skip-layers": "use --kv-cache",
    "--api-key": "use --key-file",
    "--device-ids": "use CUDA_VISIBLE_DEVICES, or `uuids` in a rig file",
    **dict.fromkeys(("--nnodes", "--node-rank"), "use --hosts"),
    **dict.fromkeys(("--spec-method", "--spec-model", "--spec-tokens"), "use --mtp"),
    **dict.fromkeys(("--no-enable-chunked-prefill", "--disable-chunked-prefill"), "use --max-batched-tokens"),
    **{f"--data-parallel-{name}": _REPLICAS for name in ("rank", "start-rank", "size-local", "backend")},
    **{f"--data-parallel-{name}-lb": _REPLICAS for name in ("hybrid", "external", "multi-port-external")},
    **dict.fromkeys(("--enable-elastic-ep", "--headless", "--grpc", "--help", "--hf-config-path"), _LEAVE_OUT),
}
_SIZES = {
    "--max-num-batched-tokens": "max_batched_tokens",
    "--kv-cache-memory-bytes": "kv_bytes",
    "--num-gpu-blocks-override": "kv_pages",
}
"""These flags change only memory. Each gives its value to a plan option."""
_UNMODELLED = (
    *("--enable-lora", "--enable-eplb", "--enable-dbo", "--quantization", "--cpu-offload-gb", "--offload-group-size"),
    *("--cudagraph-capture-sizes", "--max-cudagraph-capture-size"),
    *("--mamba-cache-dtype", "--mamba-ssm-cache-dtype", "--no-language-model-only", "--engram-config"),
)
"""These flags change memory by an amount that the cost model does not know."""
_NO_OFFLOADING = ("--kv-transfer-config", "--no-enable-prefix-caching", "--disable-prefix-caching")
_NO_DCP = ("--dcp-comm-backend", "--dcp-kv-cache-interleave-size", "--cp-kv-cache-interleave-size")
_FLAGS = (
    *(*_REFUSED, *_SIZES, *_UNMODELLED, *_NO_OFFLOADING, *_NO_DCP),
    *("--load-format", "--moe-backend", "--kernel-config", "--speculative-config", "--hf-overrides", "--dtype"),
    *("--disable-custom-all-reduce", "--enable-expert-parallel"),
    *("--no-async-scheduling", "--scheduler-cls"),
)
_SHAPE_KEYS = (
    r"num_\w*(layers|heads|experts\w*)|n_\w+_experts|\w+_(size|rank)|\w*head_dim|quantization_config"
    r"|linear_\w+|layer_types|sliding_window|compress_ratios|mamba_ssm_dtype"
)
_RANK_SETTINGS = (
    *("tensor_parallel_size", "pipeline_parallel_size", "decode_context_parallel_size", "data_parallel_size"),
    *("prefill_context_parallel_size", "worker_cls"),
)


class _Demand(NamedTuple):
    """An argument works only when a plan option has this value."""

    argument: Argument
    option: str
    value: object

    @property
    def message(self) -> str:
        return f"vLLM's {self.argument.name} goes only with --{self.option.replace('_', '-')} {self.value}"


def _drafts(arguments: Sequence[Argument]) -> int | None:
    """Return the `--mtp` that goes with `--speculative-config`, or None if the planner knows no such drafter."""
    given = [each for each in arguments if each.flag == "--speculative-config"]
    # Dotted keys add up, and then replace any whole JSON.
    fields = {key: value for each in [e for e in given if e.keys] or given[-1:] for key, value in each.fields.items()}
    method, count = str(fields.get("method")), fields.get("num_speculative_tokens")
    if method.endswith("mtp") and isinstance(count, int) and not fields.get("model"):
        return count
    return 0 if method.startswith(("ngram", "suffix")) else None


def _refusals(arguments: Sequence[Argument]) -> Iterator[tuple[Argument, str]]:
    """Yield each argument that would break any plan, with a message."""
    own_scheduler = all(each.flag != "--scheduler-cls" for each in arguments)
    for each in arguments:
        if each.flag in _ALWAYS_REFUSED:
            yield each, f"rigserve sets vLLM's {each.name} itself; {_REFUSED[each.flag]}"
            continue
        remedy = _REFUSED.get(each.flag)
        if each.flag == "--speculative-config" and _drafts(arguments) is None:
            remedy = "use --mtp or --drafter"
        elif each.flag == "--no-async-scheduling" and own_scheduler:
            remedy = "our scheduler is asynchronous, so leave it out or also give --scheduler-cls"
        elif each.flag == "--hf-overrides" and any(re.fullmatch(_SHAPE_KEYS, key) for key in each.fields):
            remedy = "change the model's sizes in its config.json, which the planner reads"
        if remedy:
            yield each, f"vLLM's {each.name} would undo the plan; {remedy}"


def _needs_plain_drafter(argument: Argument) -> bool:
    """Our loader quantises vLLM's own MTP layer, for Marlin, and its head gives BF16."""
    flag, _, _, value = argument
    backend = value if flag == "--moe-backend" else argument.fields.get("moe_backend", "auto")
    return (
        flag == "--speculative-config"
        or (flag == "--load-format" and value != "auto")
        or (flag in ("--moe-backend", "--kernel-config") and backend not in ("auto", "marlin"))
        or (flag == "--hf-overrides" and "head_dtype" in argument.fields)
    )


def _demands(arguments: Sequence[Argument]) -> Iterator[_Demand]:
    for each in {(each.flag, each.keys): each for each in arguments}.values():  # A flag's last use counts.
        if _needs_plain_drafter(each):
            yield _Demand(each, "draft_weights", "bf16")
        if each.flag == "--speculative-config" and (drafts := _drafts(arguments)) is not None:
            yield _Demand(each, "mtp", drafts)
        elif each.flag in _NO_DCP:
            yield _Demand(each, "dcp", 1)
        elif each.flag in _NO_OFFLOADING:
            yield from (_Demand(each, cache, 0) for cache in ("host_cache", "disk_cache"))
        elif each.flag == "--enable-lora":  # A block's hash has its adapter's name, and not its weights.
            yield _Demand(each, "disk_cache", 0)
        elif each.flag == "--disable-custom-all-reduce":
            yield _Demand(each, "all_reduce", "nccl")


def _sizes(arguments: Sequence[Argument]) -> dict[str, int]:
    """Return the plan options that stand for the arguments which change only memory."""
    return {_SIZES[each.flag]: each.number for each in arguments if each.flag in _SIZES}


def options_for_vllm_args(args: Sequence[str], options: PlanOptions) -> PlanOptions:
    """Return `options` with the values that vLLM's arguments require, or raise UserError if they break the plan."""
    arguments = find_arguments(args, _FLAGS)
    for _, message in _refusals(arguments):
        raise UserError(message)
    required: dict[str, Any] = _sizes(arguments)
    if options.max_batched_tokens not in (None, required.get("max_batched_tokens", options.max_batched_tokens)):
        raise UserError("vLLM's --max-num-batched-tokens differs from --max-batched-tokens; leave it out")
    for demand in _demands(arguments):
        if getattr(options, demand.option) not in (None, "auto", demand.value):
            raise UserError(demand.message)
        required[demand.option] = demand.value
    try:
        return PlanOptions.model_validate(dict(options) | required)
    except ValidationError as invalid:
        value = InvalidValue(invalid)
        raise UserError(f"vLLM's arguments amount to {value.flag}, which {value.problem}") from None


def memory_warnings(args: Sequence[str]) -> list[str]:
    """Return a warning for each argument that changes memory in a way that the planner cannot predict."""
    return [
        f"The plan leaves out what vLLM's {each.name} does to memory. If the start finds too little, lower --context."
        for each in find_arguments(args, _FLAGS)
        if each.flag in _UNMODELLED or (each.flag == "--dtype" and each.value in ("float", "float32"))
    ]


def check_stored_args(args: Sequence[str], layout: Layout) -> list[str]:
    """Check a Serve config's `vllm_args`, and return a warning for each that the commands would refuse.

    A config that once deployed must still deploy, so only what no release has accepted raises UserError.
    """
    arguments, warnings = find_arguments(args, _FLAGS), []
    for each, message in _refusals(arguments):
        if each.flag in _ALWAYS_REFUSED and not each.abbreviated:
            raise UserError(message)
        warnings.append(message)
    custom = any(stage.all_reduce == "custom" for stage in layout.stages)
    caches = {"host_cache": layout.host_cache_tokens, "disk_cache": layout.disk_cache_bytes}
    planned = dict(layout, **caches, all_reduce="custom" if custom else "nccl")
    for demand in _demands(arguments):
        if planned[demand.option] != demand.value:
            each = demand.argument
            spelled_out = each.typed == each.flag != "--kernel-config"
            if demand.option == "disk_cache" or (demand.option in ("dcp", "draft_weights") and spelled_out):
                raise UserError(demand.message)
            warnings.append(demand.message)
    return [f"`vllm_args`: {warning}." for warning in dict.fromkeys(warnings)]


def fixed_by_stored_args(args: Sequence[str]) -> PlanOptions:
    """Return the sizes and the draft tokens that a Serve config's `vllm_args` impose on any layout."""
    arguments = find_arguments(args, _FLAGS)
    return PlanOptions().model_copy(update={**_sizes(arguments), "mtp": _drafts(arguments)})


def require_planned_ranks(planned: Mapping[str, object], parsed: Mapping[str, object]) -> None:
    """Raise UserError if a config's arguments, once vLLM has parsed them, start other ranks than the plan's."""
    for name in _RANK_SETTINGS:
        if parsed[name] != planned[name]:
            flag = f"--{name.replace('_', '-')}"
            raise UserError(
                f"`vllm_args` set {flag} to {parsed[name]}, and the layout needs {planned[name]}; {_REFUSED[flag]}"
            )


def check_args_for_exl3(args: Sequence[str]) -> None:
    """Raise UserError if one of vLLM's arguments cannot be used with EXL3 experts."""
    for each in find_arguments(args, _FLAGS):
        if each.flag == "--enable-expert-parallel" or (each.flag == "--load-format" and each.value != "auto"):
            raise UserError(f"EXL3 experts cannot run with vLLM's {each.name}; leave it out")
