"""This module runs the real scheduler against simulated ranks, on a simulated clock.

Each slot of the simulated KV cache holds a digest of all tokens up to it, and the next token follows from the slot. So
a wrong token, a missing page or a stale hit shows in the output. vLLM's platform must be set before this is imported.
"""

import random
from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from rigserve.patches.pipespec.chunks import split_step
from rigserve.patches.pipespec.messages import ChunkStep
from rigserve.patches.scheduler import pipeline
from rigserve.placement.plan import BLOCK_TOKENS

VOCABULARY = 251


def digests(tokens, digest=0):
    return [digest := hash((digest, token)) for token in tokens]


def random_text(digest, position):
    return digest % VOCABULARY


def repeating_text(digest, position):
    """Repeat a line with a few changes, and now and then write a stretch with nothing to copy."""
    return (digest if digest % 29 == 0 or position % 256 > 176 else (position % 23) ** 3) % VOCABULARY


def continuation(tokens, count, text=random_text):
    digest, written = digests(tokens)[-1], []
    for position in range(len(tokens), len(tokens) + count):
        written.append(text(digest, position))
        digest = hash((digest, written[-1]))
    return written


@dataclass
class Sequence:
    tokens: list
    computed: int
    pages: list
    drafts: list = field(default_factory=list)
    ready_at: int = 0
    """At this step, the earlier stages learn the sequence's latest result."""


class Ranks:
    """Simulates all stages at once. `outcomes` records whether each speculative chunk was accepted."""

    def __init__(self, config, right, text=random_text):
        self.text = text
        self.drafts, self.context, self.right = config.num_speculative_tokens, config.model_config.max_model_len, right
        self.stages = config.parallel_config.pipeline_parallel_size
        self.sequences, self.cache, self.steps = {}, {}, 0
        self.ahead, self.outcomes = None, []

    def _update_sequences(self, step):
        self.steps += 1
        for name in step.finished_req_ids | step.preempted_req_ids:
            self.sequences.pop(name, None)
        for new in step.scheduled_new_reqs:
            sequence = Sequence(list(new.prefill_token_ids), new.num_computed_tokens, list(new.block_ids[0]))
            self.sequences[new.req_id] = sequence
        cached = step.scheduled_cached_reqs
        for name, pages in zip(cached.req_ids, cached.new_block_ids, strict=True):
            self.sequences[name].pages += pages[0] if pages else []

    def run(self, step, grammar=None):
        self._update_sequences(step)
        return self._broadcast_step(step)

    def _broadcast_step(self, step):
        chunks, names = split_step(step, self.drafts), list(step.num_scheduled_tokens)
        if chunks.second or chunks.drafts_ahead:
            assert len(names) == 1, "the ranks have one buffer for chunk B"
            assert not step.skip_drafts, "the other stages would wait for drafts"
        sampled = [self._request(name, chunks) for name in names]
        counts = [self.drafts] * len(names)
        return ModelRunnerOutput(names, sampled, num_drafted_tokens_per_req=counts, num_verified_tokens_per_req=counts)

    @staticmethod
    def _slot(sequence, position):
        return sequence.pages[position // BLOCK_TOKENS], position % BLOCK_TOKENS

    def _request(self, name, chunks):
        sequence, step = self.sequences[name], chunks.first
        assert self.steps >= sequence.ready_at, "the first stage does not have the last token yet"
        if any(new.req_id == name for new in step.scheduled_new_reqs):
            found = [self.cache.get(self._slot(sequence, at)) for at in range(sequence.computed)]
            assert found == digests(sequence.tokens[: sequence.computed]), "a cached page holds other tokens"
        places = len(step.scheduled_spec_decode_tokens.get(name, ()))
        drafts = [*sequence.drafts, *[-1] * places][:places]
        sampled = self._chunk(sequence, step.num_scheduled_tokens[name] - places, drafts)
        if chunks.second:
            assert self.ahead[:1] == [sequence], "the stages would wait for a chunk B that was never sent"
            self.outcomes.append(sampled == [*drafts, self.ahead[1]])
            if self.outcomes[-1]:
                sampled += self._chunk(sequence, 1, self.ahead[2:])
        if sampled:
            sequence.ready_at = self.steps + self.stages
            count = 0 if step.skip_drafts else 2 * self.drafts + 1 if chunks.drafts_ahead else self.drafts
            # The drafter writes its own cache, up to the draft before its last.
            self._slot(sequence, min(sequence.computed + max(count - 2, -1), self.context - 1))
            made = [token if self.right() else VOCABULARY for token in continuation(sequence.tokens, count, self.text)]
            sequence.drafts = made[: self.drafts]
            self.ahead = [sequence, *made[self.drafts :]] if chunks.drafts_ahead else self.ahead
        return sampled

    def _chunk(self, sequence, known, drafts):
        start = sequence.computed
        before = self.cache[self._slot(sequence, start - 1)] if start else 0
        written = digests(sequence.tokens[start : start + known] + drafts, before)
        self.cache |= {self._slot(sequence, start + offset): digest for offset, digest in enumerate(written)}
        sequence.computed += known
        if sequence.computed < len(sequence.tokens):
            return []
        sampled = []
        for digest, draft in zip(written[known - 1 :], [*drafts, None], strict=True):
            sampled.append(self.text(digest, len(sequence.tokens) + len(sampled)))
            if sampled[-1] != draft:
                break
        sequence.computed += len(sampled) - 1
        sequence.tokens += sampled
        return sampled


class Rig:
    """Drives the scheduler. `stage_seconds(step)` gives each stage's time; `right()` says if a draft is right."""

    def __init__(self, config, pages, right=lambda: random.random() < 0.8, stage_seconds=None, ranks=Ranks):
        config.cache_config.num_gpu_blocks = pages
        spec = kv.MLAAttentionSpec(block_size=BLOCK_TOKENS, num_kv_heads=1, head_size=576, dtype=torch.float32)
        manager = kv.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        group = kv.KVCacheGroup.from_layers({"layer": kv.KVCacheLayerConfig(manager, spec)})
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            config,
            kv.KVCacheConfig(pages, [], [group]),
            StructuredOutputManager(config),
            BLOCK_TOKENS,
            collect_stats=True,
        )
        init_none_hash(hashing := get_hash_fn_by_name("sha256"))
        self.hasher = get_request_block_hasher(BLOCK_TOKENS, hashing, config.num_hash_lookahead_tokens)
        self.ranks, self.depth = ranks(config, right), config.max_concurrent_batches
        self.stage_seconds = stage_seconds or (lambda step: [0.01] * self.ranks.stages)
        self.now, self.free_at = 0.0, [0.0] * self.ranks.stages
        self.in_flight, self.steps, self.outputs, self.times = deque(), [], {}, {}
        pipeline.time = SimpleNamespace(monotonic=lambda: self.now)

    def add(self, name, prompt, max_tokens, grammar=None, **options):
        sampling = SamplingParams(max_tokens=max_tokens, **options)
        if grammar:
            sampling.structured_outputs = StructuredOutputsParams(regex=".*")
            sampling.structured_outputs._backend = "xgrammar"
        request = Request(name, prompt, sampling, None, block_hasher=self.hasher)
        if grammar:
            request.structured_output_request.grammar = grammar
        self.scheduler.add_request(request)
        self.outputs[name], self.times[name] = [], []

    def abort(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    @property
    def busy(self):
        return bool(self.in_flight or self.scheduler.has_requests())

    @property
    def can_schedule(self):
        return len(self.in_flight) < self.depth and self.scheduler.should_schedule()

    def tick(self):
        """Do one turn of vLLM's engine loop: schedule a step if there is room, or take the oldest step's result."""
        if self.can_schedule:
            step, done = self.scheduler.schedule(), self.now
            self.steps.append(step)
            for stage, seconds in enumerate(self.stage_seconds(step)):
                done = self.free_at[stage] = max(done, self.free_at[stage]) + seconds * bool(step.num_scheduled_tokens)
            grammar = self.scheduler.get_grammar_bitmask(step) if isinstance(step, ChunkStep) else None
            self.in_flight.append((done, step, self.ranks.run(step, grammar)))
        elif self.in_flight:
            done, step, result = self.in_flight.popleft()
            self.now = max(self.now, done)
            for batch in self.scheduler.update_from_output(step, result).values():
                for output in batch.outputs:
                    self.outputs[output.request_id] += output.new_token_ids
                    self.times[output.request_id].append(self.now)
        else:
            assert not self.scheduler.has_requests(), "the scheduler has requests and will not step"

    def run_until(self, condition):
        for _ in range(50_000):
            if condition():
                return
            self.tick()
        raise AssertionError("the scheduler makes no progress")
