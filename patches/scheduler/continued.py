"""This module lets vLLM's scheduler take a request that already has output, which another engine has made.

vLLM then treats it as it does a preempted request: it prefills the prompt and that output, and samples the next token.
"""

import time
from collections import deque
from typing import Any

from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.request import Request

from rigserve.placement.launch.settings import EARLIER_TOKENS_ARGUMENT

_SLICE_S = 0.01
"""In one step, a grammar follows earlier tokens for this long, so that other requests go on meanwhile."""


class ContinuingScheduler(AsyncScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._unfollowed: dict[str, deque[int]] = {}
        """Each request's grammar has yet to follow these earlier tokens."""

    def add_request(self, request: Request) -> None:
        arguments = request.sampling_params and request.sampling_params.extra_args
        if arguments and (earlier := arguments.pop(EARLIER_TOKENS_ARGUMENT, None)) is not None:
            # To fill these in, vLLM asserts that a cache hit ends within the prompt. This request's may go further.
            request.prefill_stats = None
            if request.use_structured_output:
                self._unfollowed[request.request_id] = deque(earlier)
            else:
                request.append_output_token_ids(earlier)
        super().add_request(request)

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """Keep a request waiting until its grammar is compiled and has followed its earlier tokens."""
        if not super()._handle_blocked_waiting_request(request):
            return False
        tokens = self._unfollowed.get(request.request_id)
        return not tokens or self._follow(request, tokens)

    def _follow(self, request: Request, tokens: deque[int]) -> bool:
        """Move tokens into the request's output for one slice of time. Return whether none is left."""
        deadline_s = time.monotonic() + _SLICE_S
        while tokens and time.monotonic() < deadline_s and request.request_id not in self.grammar_compile_error_reqs:
            request.append_output_token_ids(tokens[0])
            if self.structured_output_manager.accept_tokens(request, [tokens[0]]):
                tokens.popleft()
            else:
                error = RequestError(code="validation_error", message="The grammar refuses the answer so far.")
                self.grammar_compile_error_reqs[request.request_id] = error
        return not tokens

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._unfollowed.pop(request.request_id, None)
        return super()._free_request(request, *args, **kwargs)
