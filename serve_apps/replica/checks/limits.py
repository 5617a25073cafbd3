"""Extends vLLM's input processor with every check that a request could otherwise fail inside the engine.

An exception in a rank or in the scheduler ends the engine. docs/router.md lists these limits.
"""

import copy
from collections.abc import Sized
from typing import Any

import msgspec
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from rigserve.placement.launch.settings import EARLIER_TOKENS_ARGUMENT

# vLLM's sampler has buffers of these sizes. Its module needs a GPU platform to import, so a test compares them.
MAX_BIASED_TOKENS = MAX_ALLOWED_TOKENS = 1024
MAX_STOP_TOKENS = 128
MAX_STOP_CHARACTERS = 16_384
MAX_REQUEST_ID_CHARACTERS = 1024
MAX_SETTINGS_BYTES = 4 << 20
MAX_PROMPT_LOGPROBS = 1 << 18
REPETITION_PENALTIES = (0.001, 1000)
"""The sampler divides and multiplies float32 logits by the penalty, and they must stay finite."""

_ENGINE_ARGUMENTS = ("kv_transfer_params", "ec_transfer_params", "kv_cache_report_mode", EARLIER_TOKENS_ARGUMENT)
"""The scheduler reads these extra arguments, and trusts their types."""


def _at_most(limit: int, count: int, what: str, parameter: str | None) -> None:
    if count > limit:
        subject = f"`{parameter}`" if parameter else "The request"
        raise VLLMValidationError(f"{subject} has {count:,} {what}, and the limit is {limit:,}.", parameter=parameter)


def _size(items: Sized | None) -> int:
    return len(items or ())


def check_given(params: SamplingParams) -> None:
    """Check the parameters as the client gave them, before vLLM spends time on them."""
    _at_most(MAX_BIASED_TOKENS, _size(params.logit_bias), "tokens", "logit_bias")
    _at_most(MAX_ALLOWED_TOKENS, _size(params.allowed_token_ids), "tokens", "allowed_token_ids")
    for name in ("stop", "bad_words"):
        _at_most(MAX_STOP_CHARACTERS, sum(map(len, getattr(params, name) or ())), "characters", name)
    low, high = REPETITION_PENALTIES
    if not low <= params.repetition_penalty <= high:
        raise VLLMValidationError(f"`repetition_penalty` must be from {low} to {high}.", parameter="repetition_penalty")
    for name in _ENGINE_ARGUMENTS:
        if name in (params.extra_args or ()):
            raise VLLMValidationError(f"`{name}` is not offered.", parameter=name)


def check_completed(request: EngineCoreRequest) -> None:
    """Check the request once vLLM has added the model's own stop tokens and tokenised the bad words."""
    params = request.sampling_params
    _at_most(MAX_REQUEST_ID_CHARACTERS, len(request.request_id), "characters, with its prefix", "request_id")
    banned = {word[-1] for word in params.bad_words_token_ids or ()}
    if params.min_tokens:
        what = "tokens, with the model's own, in a request with `min_tokens`"
        _at_most(MAX_STOP_TOKENS, len(params.all_stop_token_ids), what, "stop_token_ids")
        banned |= params.all_stop_token_ids
    if params.allowed_token_ids and banned.issuperset(params.allowed_token_ids):
        message = "`bad_words` and `min_tokens` can rule out every one of `allowed_token_ids`."
        raise VLLMValidationError(message, parameter="allowed_token_ids")
    if params.prompt_logprobs is not None:
        # The process that streams everyone's tokens builds an object for each.
        count = _size(request.prompt_token_ids) * (max(params.prompt_logprobs, 0) + 1)
        _at_most(MAX_PROMPT_LOGPROBS, count, "log-probabilities over the whole prompt", "prompt_logprobs")


def check_transport(request: EngineCoreRequest) -> None:
    """Encode and decode all but the prompt, as the engine's socket will.

    vLLM counts a request before it encodes it, and its engine stops reading requests if one does not decode.
    """
    settings = msgspec.structs.replace(request, prompt_token_ids=None, prompt_embeds=None, mm_features=None)
    try:
        frames = MsgpackEncoder().encode(settings)
        MsgpackDecoder(EngineCoreRequest).decode(frames)
    except OverflowError:
        raise VLLMValidationError("The request has a whole number beyond the limit of 64 bits.") from None
    except (ValueError, TypeError, msgspec.MsgspecError) as error:
        raise VLLMValidationError(f"The request has a value that the engine cannot take: {error!s:.200}") from None
    _at_most(MAX_SETTINGS_BYTES, sum(map(len, frames)), "bytes of settings besides its prompt", None)


class CheckedInputProcessor(InputProcessor):
    def _validate_params(self, params: Any, supported_tasks: Any) -> Any:
        """Validate all but the grammar, which the sandbox has validated."""
        check_given(params)
        others = copy.copy(params)
        others.structured_outputs = None
        return super()._validate_params(others, supported_tasks)

    def assign_request_id(self, request: EngineCoreRequest) -> None:
        """vLLM calls this when the request is complete, just before it counts it and sends it to the engine."""
        check_completed(request)
        check_transport(request)
        super().assign_request_id(request)
