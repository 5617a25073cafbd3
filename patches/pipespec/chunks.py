"""This module holds what the scheduler and the ranks must agree on: whether PipeSpec is on, and how a step splits."""

from dataclasses import replace
from typing import Any, NamedTuple

from vllm.logger import init_logger
from vllm.v1.core.sched.output import SchedulerOutput

from rigserve.patches.pipespec.messages import ChunkStep
from rigserve.placement.launch.settings import Launch

logger = init_logger("vllm.rigserve")


def pipespec_enabled(config: Any) -> bool:
    """Return whether the plan asks for PipeSpec, and no extra vLLM argument has changed drafting or verification."""
    if not Launch.of(config).plan.layout.pipespec:
        return False
    drafting = config.speculative_config
    standard = bool(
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
    if not standard:
        logger.warning_once("PipeSpec is off, because extra vLLM arguments have changed drafting or sampling.")
    return standard


class Chunks(NamedTuple):
    """Holds a step as the ranks run it: chunk A is `first`, and chunk B, in a double step, is `second`."""

    first: SchedulerOutput
    second: SchedulerOutput | None
    drafts_ahead: bool
    """If true, the last stage ends this step by drafting and broadcasting a chunk B for the next step."""


def is_double(step: SchedulerOutput, drafts: int) -> bool:
    """Return whether the step holds both chunks. `drafts` is the number of draft tokens in an ordinary step."""
    wide = any(len(tokens) > drafts for tokens in step.scheduled_spec_decode_tokens.values())
    return wide and not isinstance(step, ChunkStep)


def split_step(step: SchedulerOutput, drafts: int) -> Chunks:
    """Split a double step into two ordinary steps, which replay the same CUDA graph as any lone request's step."""
    ahead = step.num_spec_tokens_to_schedule > drafts
    if not is_double(step, drafts):
        return Chunks(replace(step, num_spec_tokens_to_schedule=drafts) if ahead else step, None, ahead)
    (req_id,), size, cached = step.num_scheduled_tokens, drafts + 1, step.scheduled_cached_reqs
    assert step.total_num_scheduled_tokens == 2 * size, "a double step is one request's two whole chunks"
    first = replace(
        step,
        num_scheduled_tokens={req_id: size},
        total_num_scheduled_tokens=size,
        scheduled_spec_decode_tokens={req_id: [-1] * drafts},
        num_spec_tokens_to_schedule=drafts,
        skip_drafts=False,
    )
    advanced = replace(cached, new_block_ids=[None], num_computed_tokens=[cached.num_computed_tokens[0] + size])
    second = replace(first, scheduled_cached_reqs=advanced, new_block_ids_to_zero=None, kv_cache_block_copies=None)
    return Chunks(first, second, ahead)
