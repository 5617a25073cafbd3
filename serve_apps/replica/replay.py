"""Continues an answer that another replica began, from its `Journal`.

The engine gets the earlier tokens as the request's output, as after a preemption, so penalties, limits and the grammar
count them. vLLM's app gets them again in their first grouping, so its parsers write the same events as before.
"""

import asyncio
import copy
from collections.abc import AsyncIterator
from typing import Any

from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from rigserve.placement.launch.settings import DEEP_SCHEDULER_CLASS, EARLIER_TOKENS_ARGUMENT, SCHEDULER_CLASS
from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.replica.journal import Journal, Origin, checksum_of


def can_continue(config: Any, prompt: Any, params: SamplingParams) -> bool:
    """Return whether the answer's events follow from its tokens alone, and the scheduler can take those."""
    ours = config.scheduler_config.scheduler_cls in (SCHEDULER_CLASS, DEEP_SCHEDULER_CLASS)
    streamed = params.n == 1 and params.output_kind == RequestOutputKind.DELTA
    has_logprobs = params.num_logprobs is not None or params.prompt_logprobs is not None
    return bool(ours and streamed and not has_logprobs and isinstance(prompt, dict) and prompt.get("prompt_token_ids"))


def record(journal: Journal, output: RequestOutput) -> None:
    if not journal.origin:
        counts = output.num_cached_tokens or 0, output.num_cache_creation_tokens or 0
        journal.begin(Origin(checksum_of(output.prompt_token_ids), *counts))
    journal.add(output.outputs[0].token_ids)


def cannot_continue(reason: str) -> APIError:
    return APIError(409, f"This replica cannot continue the answer, since {reason}.")


class Replay:
    """Every loop here pauses after each output, because a long answer would otherwise hold up the other streams."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._outputs: list[tuple[list[int], str]] = []

    async def prepare(self, request: EngineCoreRequest, tokenizer: Any, model_config: Any) -> None:
        """Add the earlier tokens to the request, or raise `APIError` if they do not belong to it."""
        params, origin = request.sampling_params, self._journal.origin
        if not origin or origin.prompt_checksum != checksum_of(request.prompt_token_ids):
            raise cannot_continue("it makes other tokens of the prompt")
        self._detokenizer = IncrementalDetokenizer.from_new_request(tokenizer if params.detokenize else None, request)
        vocabulary = model_config.get_vocab_size()
        for tokens in self._journal.earlier_outputs():
            if max(tokens, default=0) >= vocabulary:
                raise cannot_continue("its vocabulary is smaller")
            self._detokenizer.update(tokens, stop_terminated=False)
            self._outputs.append((tokens, self._detokenizer.get_next_output_text(finished=False, delta=True)))
            await asyncio.sleep(0)
        earlier = list(self._detokenizer.output_token_ids)
        if len(earlier) >= min(params.max_tokens, model_config.max_model_len - len(request.prompt_token_ids)):
            raise cannot_continue("its context is too short")
        params.extra_args = (params.extra_args or {}) | {EARLIER_TOKENS_ARGUMENT: earlier}

    def restore(self, state: Any) -> None:
        """Set the request's state in vLLM's output processor to what it was after the earlier tokens."""
        assert self._journal.origin
        _, state.num_cached_tokens, state.num_cache_creation_tokens = self._journal.origin
        state.detokenizer, state.sent_tokens_offset = self._detokenizer, self._detokenizer.num_output_tokens()

    async def outputs_before(self, first: RequestOutput) -> AsyncIterator[RequestOutput]:
        """Yield the earlier outputs, which share all but their tokens with the first new one."""
        for tokens, text in self._outputs:
            output = copy.copy(first)
            output.outputs, output.finished = [CompletionOutput(0, text, tokens, None, None)], False
            yield output
            await asyncio.sleep(0)
        self._outputs.clear()
