"""Refuses options that no placement could satisfy, before any search."""

from collections import Counter
from itertools import accumulate, pairwise

from rigserve.common.errors import PlacementError, UserError
from rigserve.common.yaml_file import suggest
from rigserve.placement.hardware.cards import CPU
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.options import PlanOptions
from rigserve.placement.plan import PORTABLE_CACHES


def _check_model(shape: ModelShape, options: PlanOptions) -> None:
    if options.tp and (problem := shape.tp_problem(options.tp)):
        usable = ", ".join(str(tp) for tp in range(1, 17) if not shape.tp_problem(tp))
        raise UserError(f"--tp {options.tp} is impossible: {problem}; use {'one of ' * (',' in usable)}{usable}")
    if options.layers and sum(options.layers) != shape.layers:
        raise UserError(
            f"--layers {','.join(map(str, options.layers))} adds up to {sum(options.layers)}, "
            f"but the model has {shape.layers} layers" + (", not counting its MTP layer" if shape.mtp else "")
        )
    if options.mtp and not shape.mtp:
        raise UserError(f"--mtp {options.mtp} needs an MTP layer, and this model has none; use --mtp 0")
    if options.drafter and options.mtp == 0:
        raise UserError("--drafter needs draft tokens; leave out --mtp 0")
    if (options.pipespec or options.context_drafts) and (options.mtp == 0 or not shape.mtp):
        flag = "--pipespec" if options.pipespec else "--context-drafts"
        raise UserError(f"{flag} needs drafts: a model with an MTP layer, and --mtp 1 or more")
    if options.context_drafts and options.pipespec is False:
        raise UserError("--context-drafts needs PipeSpec; leave out --no-pipespec")
    if options.kernels == "portable" and not shape.on_our_kernels:
        raise UserError(
            "--kernels portable is only for GLM-5 and DeepSeek-V3.2, and for GLM-5.3-Flash with its published "
            "head sizes; this model runs on the stock kernels"
        )
    if shape.sparse and options.kv_cache in PORTABLE_CACHES and options.kernels == "stock":
        raise UserError(
            f"only the portable kernels read the {options.kv_cache} cache; use --kernels auto or --kv-cache fp8"
        )
    if (options.dcp or 1) > 1 and not shape.sparse:
        raise UserError(f"--dcp {options.dcp} is only for GLM-5 and DeepSeek-V3.2")
    if options.dcp and not options.tp and all(map(shape.tp_problem, range(options.dcp, 65, options.dcp))):
        raise UserError(f"--dcp {options.dcp} must divide the TP size, and {shape.tp_problem(options.dcp)}")
    if (options.dcp or 1) > 1 and options.kernels == "stock":
        raise UserError(f"--dcp {options.dcp} needs the portable kernels; use --kernels auto")
    if options.context and options.context > shape.max_context:
        raise UserError(f"--context {options.context} is beyond the model's limit of {shape.max_context}")
    least = max(options.sequences, (options.mtp or 0) + 1)
    if options.max_batched_tokens and options.max_batched_tokens < least:
        raise UserError(
            f"a step of {options.max_batched_tokens} tokens cannot hold --max-seqs requests, or one with its draft "
            f"tokens; raise --max-batched-tokens to {least} or more"
        )
    longest = options.context or shape.max_context
    if options.prompt_tokens and options.prompt_tokens > longest:
        raise UserError(f"--prompt-tokens {options.prompt_tokens} is longer than the context of {longest}")


def _check_stages(shape: ModelShape, options: PlanOptions) -> None:
    family, stages = shape.family, options.stages or 1
    if stages > shape.layers:
        raise UserError(f"{stages} stages are more than the model's {shape.layers} layers")
    if stages > 1 and not options.estimate and (problem := family.pipeline_problem()):
        raise UserError(f"{problem}; leave out --layers and --hosts")
    for start, end in pairwise(accumulate(options.layers or (), initial=0)):
        if problem := family.stage_problem(start, end):
            raise UserError(f"--layers gives a stage the layers {start} to {end - 1}, but {problem}")
    if stages > shape.most_stages:
        raise UserError(f"vLLM can split this model into at most {shape.most_stages} stages, not {stages}")


def _check_paged_features(shape: ModelShape, options: PlanOptions) -> None:
    asked = {
        "--pipespec": options.pipespec,
        "--context-drafts": options.context_drafts,
        "--host-cache": options.host_cache,
        "--disk-cache": options.disk_cache,
    }
    if not shape.family.restores_caches and (flag := next(filter(asked.get, asked), None)):
        if options.drafter:
            raise UserError(f"{flag} does not work with --drafter")
        raise UserError(f"{flag} does not work with {shape.family.TITLE}, whose layers keep states or sliding windows")


def _check_sessions(shape: ModelShape, options: PlanOptions) -> None:
    if not (sessions := options.sessions):
        return
    if sessions.tokens > (longest := options.context or shape.max_context):
        limit = "--context" if options.context else "the model's limit"
        raise UserError(f"--sessions asks for {sessions.tokens:,} tokens each, and {limit} is {longest:,}")
    if sessions.conversations > options.sequences:
        raise UserError(f"--sessions asks for {sessions.conversations} at once, and --max-seqs is {options.max_seqs}")


def _check_rig(rig: Rig, options: PlanOptions) -> None:
    if len({name == CPU for host in rig.hosts for name in host.gpu_types}) > 1:
        raise UserError("a rig cannot mix 'cpu' cards with real ones")
    if options.layers and options.hosts and len(options.layers) != len(options.hosts):
        raise UserError(
            f"--layers gives {len(options.layers)} stages but --hosts gives {len(options.hosts)}; name one host a stage"
        )
    tp, counts = options.tp or options.dcp or 1, {host.name: host.gpu_count for host in rig.hosts}
    for name, stages in Counter(options.hosts or ()).items():
        if name not in counts:
            raise UserError(f"--hosts names {name[:80]!r}, which is not in the rig; {suggest(name, counts)}")
        if stages * tp > counts[name]:
            raise UserError(f"{stages} stage(s) at TP{tp} need {stages * tp} GPUs on {name}, which has {counts[name]}")
    stages = options.stages or 1
    if stages * tp > sum(counts.values()):
        size = f"TP{tp}" + f", the least for --dcp {tp}," * (tp > 1 and not options.tp)
        raise UserError(f"{stages} stage(s) at {size} need {stages * tp} GPUs, and the rig has {sum(counts.values())}")


def check_options(rig: Rig, shape: ModelShape, options: PlanOptions) -> None:
    for check in (_check_model, _check_stages, _check_paged_features, _check_sessions):
        check(shape, options)
    _check_rig(rig, options)


def too_few_groups(options: PlanOptions) -> PlacementError:
    """Return the error for a rig that has enough cards, but cannot group them as the options ask."""
    where = f" on {', '.join(dict.fromkeys(options.hosts))}" if options.hosts else ""
    where += f" for each of {options.replicas} replicas" * (options.replicas > 1)
    return PlacementError(
        f"the rig cannot form {options.stages or 1} group(s) of {options.tp or options.dcp or 1} cards{where}: "
        "a stage's cards must be of one type and on one host; lower --tp or use fewer stages"
    )
