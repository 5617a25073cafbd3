"""Run chunks of context drafts on an engine's worker, to time what a chunk of each width costs a stage."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm import SamplingParams

from rigserve.patches.pipespec.messages import Chunk
from rigserve.patches.worker.warmup import StepBuilder


@contextmanager
def chunk_steps(worker: Any, width: int, context: int) -> Iterator[Callable[[], None]]:
    """Yield a function that runs one chunk of `width` random tokens after `context` cached ones. No request may run.

    Every chunk misses, so the drafter makes its draft tokens after each, as it does after an ordinary step.
    """
    steps, vocabulary = StepBuilder(worker), worker.model_config.get_vocab_size()
    req_id, start = steps.begin_copy(SamplingParams(temperature=1), context)
    yield lambda: steps.run_chunk(Chunk(req_id, start, torch.randint(vocabulary, (width,)).tolist(), "context"))
    steps.finish()
