"""This module ends a request whose grammar keeps the scheduler, and so every other request, waiting.

An ambiguous grammar compiles at once, but each of its tokens costs more than the last.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

PER_MASK_S = 0.05
BURST_S = 2


class BudgetedGrammar(StructuredOutputGrammar):
    """Wraps a grammar, which may use `PER_MASK_S` of CPU time for each mask and may run `BURST_S` ahead of that.

    Past its budget it accepts no token, and vLLM then ends the request with an error.
    """

    def __init__(self, grammar: StructuredOutputGrammar, clock: Callable[[], float] = time.thread_time) -> None:
        self._grammar, self._clock = grammar, clock
        self._credit_s, self._spent = float(BURST_S), False

    @contextmanager
    def _charged(self) -> Iterator[None]:
        began = self._clock()
        yield
        self._credit_s = min(self._credit_s - (self._clock() - began), BURST_S)
        self._spent |= self._credit_s < 0

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        with self._charged():
            return not self._spent and self._grammar.accept_tokens(request_id, tokens)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        with self._charged():
            return [] if self._spent else self._grammar.validate_tokens(tokens)

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        self._credit_s += PER_MASK_S
        with self._charged():
            self._grammar.fill_bitmask(bitmask, batch_index)

    def rollback(self, num_tokens: int) -> None:
        self._grammar.rollback(num_tokens)

    def is_terminated(self) -> bool:
        return bool(self._grammar.is_terminated())

    def reset(self) -> None:
        self._grammar.reset()
