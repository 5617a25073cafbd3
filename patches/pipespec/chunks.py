"""What the scheduler and the ranks must agree on."""

from dataclasses import replace
from typing import Any, NamedTuple

from vllm.logger import init_logger
from vllm.v1.core.sched.output import SchedulerOutput

from rigserve.placement.launch.settings import Launch

logger = init_logger("vllm.rigserve")


def pipespec_runs(config: Any) -> bool:
    """The plan asks for it, and no further vLLM argument has changed how drafts are made or verified."""
    if not Launch.of(config).plan.layout.pipespec:
        return False
    drafting = config.speculative_config
    plain = bool(
        drafting
        and drafting.method == "mtp"
        and not drafting.use_multi_module_mtp()
        and not drafting.uses_dynamic_speculative_decoding()
        and not drafting.enable_adaptive_verification
        and drafting.rejection_sample_method == "standard"
        and not config.parallel_config.enable_batch_sharded_sampling
        and not config.model_config.return_sampling_mask
        and not config.scheduler_config.long_prefill_token_threshold
        and config.watermark_config is None
        and config.lora_config is None
    )
    if not plain:
        logger.warning_once("PipeSpec is off, because further vLLM arguments have changed drafting or sampling.")
    return plain


class Chunks(NamedTuple):
    first: SchedulerOutput
    second: SchedulerOutput | None
    drafts_ahead: bool
    """Whether the next step's chunk B is drafted and sent after this one."""


def is_double(step: SchedulerOutput, drafts: int) -> bool:
    return any(len(places) > drafts for places in step.scheduled_spec_decode_tokens.values())


def cut(step: SchedulerOutput, drafts: int) -> Chunks:
    """Each chunk is an ordinary step, so it replays the CUDA graph that any lone request does."""
    ahead = step.num_spec_tokens_to_schedule > drafts
    if not is_double(step, drafts):
        return Chunks(replace(step, num_spec_tokens_to_schedule=drafts) if ahead else step, None, ahead)
    (name,), size, cached = step.num_scheduled_tokens, drafts + 1, step.scheduled_cached_reqs
    assert step.total_num_scheduled_tokens == 2 * size, "a double step is one request's two whole chunks"
    first = replace(
        step,
        num_scheduled_tokens={name: size},
        total_num_scheduled_tokens=size,
        scheduled_spec_decode_tokens={name: [-1] * drafts},
        num_spec_tokens_to_schedule=drafts,
        skip_drafts=False,
    )
    moved_on = replace(cached, new_block_ids=[None], num_computed_tokens=[cached.num_computed_tokens[0] + size])
    second = replace(first, scheduled_cached_reqs=moved_on, new_block_ids_to_zero=None, kv_cache_block_copies=None)
    return Chunks(first, second, ahead)
