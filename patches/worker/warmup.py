"""This module runs every kind of step before the replica is ready, so that no request waits for a kernel to compile.

Triton compiles a kernel anew for each tiling, for each integer that is 1 or a multiple of 16, and for each alignment
of a pointer. vLLM's own warm-up has no long context, few batch sizes and no PipeSpec. These steps are built by hand
and not sent as requests, so they reach neither the metrics nor the prefix cache. Every rank runs the same ones.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, cycle, islice
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.core.sched.output import CachedRequestData, GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.worker.gpu.warmup import _warmup_block_counter

from rigserve.patches.context.widths import WIDEST, chunk_widths
from rigserve.patches.pipespec.deep_runner import DeepRunner
from rigserve.patches.pipespec.messages import Chunk, ChunkStep
from rigserve.patches.pipespec.runner import PipeSpecRunner

_GREEDY, _SAMPLED = SamplingParams(temperature=0), SamplingParams(temperature=1)
_OTHER_SAMPLINGS = (
    SamplingParams(temperature=0.7),
    SamplingParams(top_p=0.9),
    SamplingParams(top_k=20),
    SamplingParams.for_sampler_warmup(),
)
_LOGPROB_COUNTS = (0, 1, 3, 7, 15, 20)
"""vLLM compiles a kernel for each power of two above the number of log-probabilities."""
_PROMPT_TOKENS = 5
_ALIGNED = 16
_DECODE_ROOM_STEPS = 8
"""A request's blocks have room for this many decode steps."""


def token_counts(decode_tokens: int, most: int) -> list[int]:
    """Return the step sizes to try: every size that tuning may tile differently, and enough for each default tiling."""
    edges = (size << shift for shift in range(4) for size in (48, 64))
    counts = {*range(1, max(decode_tokens, 32) + 2), *(edge + more for edge in edges for more in (0, 1))}
    counts |= {1 << shift for shift in range(most.bit_length())} | {most - 1, most}
    return sorted(count for count in counts if 0 < count <= most)


def warm_up(worker: Any) -> None:
    """Run prefills of many sizes, then decodes with each batch size and kind of sampling."""
    runner, config = worker.model_runner, worker.vllm_config
    steps, most_streams = (
        StepBuilder(worker),
        min(runner.max_num_reqs, runner.max_num_tokens // max(runner.decode_query_len, _PROMPT_TOKENS)),
    )
    runner.kv_connector.set_disabled(True)
    most = min(runner.max_num_tokens, steps.longest_prompt)
    for count in token_counts(min(most_streams, 8) * runner.decode_query_len, most):
        steps.prefill_only(count)
    steps.prefill_only(min(_ALIGNED, most - 1), left=1)
    for streams in (count for count in (*range(1, 9), _ALIGNED) if count <= max(most_streams, 1)):
        for sampling in (_GREEDY, _SAMPLED, *(_OTHER_SAMPLINGS if streams in (1, 2, _ALIGNED) else ())):
            steps.generate(streams, sampling)
    # Beside decodes, each new prompt adds one row of logits, which can make their number a multiple of 16.
    mixes = [(streams, -streams * runner.decode_query_len % _ALIGNED) for streams in range(1, most_streams)]
    for streams, joining in (
        [(1, 1), *[mix for mix in mixes if sum(mix) <= most_streams][:1]] if most_streams > 1 else ()
    ):
        for sampling in (_GREEDY, _SAMPLED, *_OTHER_SAMPLINGS):
            steps.generate(streams, sampling, joining=joining)
    for sampling in (_GREEDY, _OTHER_SAMPLINGS[1]):
        steps.generate(1, sampling, grammar=True)
    if isinstance(runner, DeepRunner):
        for sampling in (_GREEDY, _SAMPLED, *_OTHER_SAMPLINGS):
            steps.copy(sampling)
        for sampling in (_GREEDY, _OTHER_SAMPLINGS[1]):
            steps.copy(sampling, grammar=True)
    for count in (count for count in _LOGPROB_COUNTS if not 0 <= config.model_config.max_logprobs < count):
        steps.generate(1, SamplingParams(temperature=0, logprobs=count, prompt_logprobs=count))
    if runner.speculator is not None:
        runner.speculator.reset_state()
    runner.kv_connector.set_disabled(False)


class StepBuilder:
    """Builds and runs steps as the scheduler would. Each group of requests ends before the next one begins."""

    def __init__(self, worker: Any) -> None:
        self._worker, self._runner, config = worker, worker.model_runner, worker.vllm_config
        self._drafts, self._stages = config.num_scheduled_spec_tokens, config.parallel_config.pipeline_parallel_size
        self._blocks_for = _warmup_block_counter(self._runner)
        self._block_ids = cycle(range(1, self._runner.kv_cache_config.num_blocks))  # Block 0 is vLLM's null block.
        self._room = _DECODE_ROOM_STEPS * (self._drafts + 1)
        if isinstance(self._runner, DeepRunner):
            self._room += 6 * WIDEST  # The last stage records the tokens of every chunk in `copy`.
        self.longest_prompt = self._runner.max_model_len - 1
        # The indexer scores keys only beyond its top-k, so every prompt follows that many cached tokens.
        self._cached = getattr(config.model_config.hf_text_config, "index_topk", 0)
        self._computed: dict[str, int] = {}

    def prefill_only(self, count: int, left: int = 0) -> None:
        """Prefill `count` tokens of one prompt. If `left` more remain, the step is a chunk in the middle of it."""
        self._prefill(1, count, _GREEDY, self._cached, left)
        self.finish()

    def generate(self, streams: int, sampling: SamplingParams, grammar: bool = False, joining: int = 0) -> None:
        """Prefill and decode `streams` requests. `joining` more are prefilled beside their last step."""
        if self.longest_prompt < _PROMPT_TOKENS + self._room:
            return
        # vLLM computes a prompt's log-probabilities only where none of it is cached.
        cached = self._cached if sampling.prompt_logprobs is None else 0
        self._prefill(streams, _PROMPT_TOKENS, sampling, min(cached, self.longest_prompt - _PROMPT_TOKENS - self._room))
        drafts, ahead = self._drafts, 2 * self._drafts + 1
        alone = streams == 1 and not joining
        if isinstance(self._runner, PipeSpecRunner) and alone and sampling.logprobs is None and not grammar:
            self._run(self._decode(drafts, next_drafts=ahead))
            self._run(self._decode(ahead, next_drafts=drafts))
        step = self._decode(drafts, next_drafts=drafts)
        self._add_prompts(step, joining, _PROMPT_TOKENS, sampling, cached=0)
        self._run(step, self._allow_all(list(self._computed), self._runner.decode_query_len) if grammar else None)
        self._run(self._decode(drafts, next_drafts=0))
        self.finish()

    def copy(self, sampling: SamplingParams, grammar: bool = False) -> None:
        """Prefill one request, and run a chunk of each width and source. Each starts at the end of the prompt."""
        if self.longest_prompt < _PROMPT_TOKENS + self._room:
            return
        req_id, start = self.begin_copy(sampling, min(self._cached, self.longest_prompt - _PROMPT_TOKENS - self._room))
        widths = chunk_widths(self._drafts, self._runner.max_num_tokens, self._runner.model_config.is_hybrid)
        chunks = [Chunk(req_id, start, [1] * width, "context") for width in widths]
        for chunk in (*chunks, chunks[0]._replace(source="mtp"), chunks[0]._replace(resumes_broadcast=True)):
            self.run_chunk(chunk, grammar)
        self.finish()
        self._runner.activity.totals.update(context_drafted=0, context_accepted=0)
        self._runner.take_timings()

    def begin_copy(self, sampling: SamplingParams, cached: int) -> tuple[str, int]:
        """Prefill one short request that follows `cached` tokens, and return its id and its length."""
        self._prefill(1, _PROMPT_TOKENS, sampling, cached)
        return next(iter(self._computed.items()))

    def run_chunk(self, chunk: Chunk, grammar: bool = False) -> None:
        self._computed[chunk.req_id] = chunk.start
        step = ChunkStep(**vars(self._decode(len(chunk.tokens) - 1, next_drafts=self._drafts)), chunk=chunk)
        self._run(step, self._allow_all([chunk.req_id], WIDEST) if grammar else None)

    def _prefill(self, streams: int, count: int, sampling: SamplingParams, cached: int, left: int = 0) -> None:
        self._computed = {}
        step = self._step(0, 0 if left else self._drafts)
        self._add_prompts(step, streams, count, sampling, min(cached, self.longest_prompt - count - left), left)
        self._run(step)

    def _add_prompts(
        self, step: SchedulerOutput, streams: int, count: int, sampling: SamplingParams, cached: int, left: int = 0
    ) -> None:
        vocabulary, length = self._runner.model_config.get_vocab_size(), cached + count + left
        prompt = [position % vocabulary for position in range(length)]
        for _ in range(streams):
            req_id, blocks = f"_warm_up_{len(self._computed)}", tuple(self._blocks(length))
            step.scheduled_new_reqs.append(
                NewRequestData(req_id, prompt, [], sampling, None, blocks, cached, None, prompt)
            )
            if self._runner.kv_block_zeroer:
                # The cached tokens were never computed. In a hybrid model their blocks may hold another layer's state,
                # which reads as NaN.
                step.new_block_ids_to_zero = [*(step.new_block_ids_to_zero or ()), *chain(*blocks)]
            step.num_scheduled_tokens[req_id] = count
            step.total_num_scheduled_tokens += count
            self._computed[req_id] = cached + count

    def _blocks(self, prompt_tokens: int) -> Iterator[list[int]]:
        for group in self._runner.kv_cache_config.kv_cache_groups:
            yield list(islice(self._block_ids, self._blocks_for(prompt_tokens + self._room, group)))

    def _decode(self, drafts: int, next_drafts: int) -> SchedulerOutput:
        """Return a step that verifies `drafts` draft tokens for each request, and asks for `next_drafts` new ones."""
        self._wait_for_tokens()
        names, step = list(self._computed), self._step(1 + drafts, next_drafts)
        step.scheduled_spec_decode_tokens = {req_id: [-1] * drafts for req_id in names if drafts}
        step.scheduled_cached_reqs = cached = CachedRequestData.make_empty()
        cached.req_ids, cached.num_computed_tokens = names, list(self._computed.values())
        cached.num_output_tokens, cached.new_block_ids = [1] * len(names), [None] * len(names)
        self._computed = {req_id: computed + 1 + drafts for req_id, computed in self._computed.items()}
        return step

    def _allow_all(self, names: Sequence[str], rows_each: int) -> GrammarOutput:
        words = -(-self._runner.model_config.get_vocab_size() // 32)
        return GrammarOutput(list(names), np.full((len(names) * rows_each, words), -1, np.int32))

    def _step(self, tokens_each: int, next_drafts: int) -> SchedulerOutput:
        step = SchedulerOutput.make_empty()
        step.num_scheduled_tokens = dict.fromkeys(self._computed, tokens_each)
        step.total_num_scheduled_tokens = tokens_each * len(self._computed)
        step.num_spec_tokens_to_schedule = next_drafts or self._drafts
        step.skip_drafts = bool(self._drafts and not next_drafts)
        return step

    def _run(self, step: SchedulerOutput, grammar: GrammarOutput | None = None) -> None:
        self._worker.execute_model(step)
        self._worker.sample_tokens(grammar)
        torch.accelerator.synchronize()  # The next steps reuse the buffers that this one's inputs are copied from.

    def _wait_for_tokens(self) -> None:
        """Run empty steps, because an earlier stage takes in a step's tokens only after one step for each stage."""
        for _ in range(self._stages - 1):
            self._worker.execute_model(SchedulerOutput.make_empty())

    def finish(self) -> None:
        self._wait_for_tokens()
        step = SchedulerOutput.make_empty()
        step.finished_req_ids = set(self._computed)
        self._worker.execute_model(step)
        torch.accelerator.synchronize()
