"""Holds the work that runs in the sandbox. Each trial raises an exception to refuse its request."""

import json
import random
import time
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from vllm.entrypoints.anthropic.protocol import AnthropicCountTokensRequest, AnthropicMessagesRequest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.exception_handling.handlers.validation import clean_loc_for_param
from vllm.entrypoints.serve.tokenize.protocol import DetokenizeRequest, TokenizeRequest
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.request import get_structured_output_key

from rigserve.serve_apps.replica.checks.app_grammars import leave_grammars_unparsed

MAX_VALIDATION_S = 2
"""The replica validates a body again, on the loop that streams tokens. This bounds the CPU time of that."""
REQUEST_TYPES: dict[str, TypeAdapter[Any]] = {
    "/v1/chat/completions": TypeAdapter(ChatCompletionRequest),
    "/v1/completions": TypeAdapter(CompletionRequest),
    "/v1/responses": TypeAdapter(ResponsesRequest),
    "/v1/messages": TypeAdapter(AnthropicMessagesRequest),
    "/v1/messages/count_tokens": TypeAdapter(AnthropicCountTokensRequest),
    "/tokenize": TypeAdapter(TokenizeRequest),
    "/detokenize": TypeAdapter(DetokenizeRequest),
}
_TRIAL_TOKENS = 16


class Trials:
    def __init__(self, config: Any) -> None:
        """Load the tokenizer and index its vocabulary, once for all trials. `config` is the engine's VllmConfig."""
        self._config, self._manager = config, StructuredOutputManager(config)
        if config.structured_outputs_config.backend in ("auto", "xgrammar"):
            self._manager._get_backend("xgrammar")

    def body(self, path: str, body: bytes) -> None:
        """Validate a body as vLLM's route will."""
        leave_grammars_unparsed()
        began = time.process_time()
        try:
            REQUEST_TYPES[path].validate_python(json.loads(body))
        except ValidationError as invalid:
            first = invalid.errors(include_url=False, include_context=False, include_input=False)[0]
            raise ValueError(f"{clean_loc_for_param(first['loc'])}: {first['msg']}") from None
        if time.process_time() - began > MAX_VALIDATION_S:
            raise ValueError(f"it takes more than the limit of {MAX_VALIDATION_S} s to validate")

    def grammar(self, given: StructuredOutputsParams) -> StructuredOutputsParams:
        """Validate, compile and briefly follow a grammar. Return it as vLLM's validation leaves it, with a backend."""
        params, model = SamplingParams(structured_outputs=given), self._config.model_config
        params.verify(model, None, self._config.structured_outputs_config, self._manager.tokenizer)
        grammar = self._manager._get_backend(given._backend).compile_grammar(*get_structured_output_key(given))
        vocabulary, chooser = model.get_vocab_size(), random.Random(0)
        mask = torch.zeros((1, -(-vocabulary // 32)), dtype=torch.int32)
        for position in range(_TRIAL_TOKENS):
            grammar.fill_bitmask(mask, 0)
            allowed = np.flatnonzero(np.unpackbits(mask.numpy().view(np.uint8), count=vocabulary, bitorder="little"))
            # At a dead end xgrammar allows no token. llguidance allows the end token, and then does not accept it.
            token = [int(allowed[chooser.randrange(allowed.size)])] if allowed.size else None
            dead_end = not token or not grammar.accept_tokens("trial", token)
            if dead_end and not position:
                raise ValueError("no text can match it")
            # A later dead end may lie on a branch that the model never takes, so it is no reason to refuse.
            if dead_end or grammar.is_terminated():
                break
        return given
