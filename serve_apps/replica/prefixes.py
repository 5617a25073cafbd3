"""Tells the router which KV cache a prompt can share with others, and from when."""

import asyncio
from contextlib import suppress
from typing import Any

from rigserve.serve_apps.protocol.link import Usage
from rigserve.serve_apps.protocol.spans import Spans
from rigserve.serve_apps.replica.meter import Meter

_PREFILL_POLL_S, _DECODE_POLL_S = 0.1, 1


def has_mixed_caches(model_config: Any) -> bool:
    """Return whether the model keeps recurrent states or sliding windows, which take blocks but hold no prefix."""
    return bool(model_config.is_hybrid or model_config.get_sliding_window())


def spans_of(config: Any, prompt: Any, params: Any, adapter: Any) -> Spans:
    """Return the prompt's spans, or none unless vLLM finds one sequence's blocks by its tokens and salt alone."""
    cache = config.cache_config
    plain = isinstance(prompt, dict) and prompt.get("type") == "token" and not adapter
    plain &= not has_mixed_caches(config.model_config)
    if plain and cache.enable_prefix_caching and params.n == 1 and not params.skip_reading_prefix_cache:
        block_tokens = cache.block_size * config.parallel_config.decode_context_parallel_size
        sizes = block_tokens, cache.num_gpu_blocks, config.num_hash_lookahead_tokens
        with suppress(OverflowError):  # vLLM will reject such a token id.
            return Spans.of(prompt["prompt_token_ids"], prompt.get("cache_salt") or "", *sizes)
    return Spans()


async def report_progress(outputs: Any, request_id: str, meter: Meter) -> None:
    """Until a request has its first output, watch vLLM's output processor and send the router the tokens so far.

    An unstreamed answer has no output until its end. Of several answers, this counts only the longest.
    """
    while not meter.started:
        await asyncio.sleep(_DECODE_POLL_S if meter.so_far else _PREFILL_POLL_S)
        for name in outputs.external_req_ids.get(request_id, ()):
            if (state := outputs.request_states.get(name)) and not (state.is_prefilling or meter.started):
                generated = max(state.detokenizer.num_output_tokens(), 1)
                if generated > meter.usage.generated:
                    meter.so_far = Usage(meter.prompt, state.num_cached_tokens, generated)
                    meter.on_prompt()
