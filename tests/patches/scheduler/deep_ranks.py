"""This module adds the chunks of deep PipeSpec to the simulated ranks, and a grammar that shows what it has read."""

import random
from collections import Counter

from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from rigserve.patches.pipespec.messages import ChunkOutput, ChunkStep
from tests.patches.scheduler.rig import Ranks, continuation, digests, repeating_text

NEVER = float("inf")


def mask_after(tokens):
    return hash(tuple(tokens)) % 2**31


class HistoryGrammar(StructuredOutputGrammar):
    """Allows everything. Its mask is a digest of the text so far, so a mask that is made in a wrong state shows."""

    def __init__(self, prompt):
        self.tokens = list(prompt)

    def accept_tokens(self, request_id, tokens):
        self.tokens += tokens
        return True

    def validate_tokens(self, tokens):
        return tokens

    def fill_bitmask(self, bitmask, batch_index):
        bitmask[batch_index, 0] = mask_after(self.tokens)

    def rollback(self, num_tokens):
        del self.tokens[-num_tokens:]

    def is_terminated(self):
        return False

    def reset(self):
        raise AssertionError("the scheduler never resets a grammar")


class DeepRanks(Ranks):
    """Writes every chunk to the KV cache, as the earlier stages do, and verifies only the valid ones."""

    def __init__(self, config, right):
        super().__init__(config, right, repeating_text)
        self.missed, self.skipped, self.seen = {}, Counter(), Counter()
        self.states, self.snapshots = {}, [None] * (self.stages - 1)
        """As recurrent states would, these hold only the digest after each token of one chunk."""

    def run(self, step, grammar=None):
        if not isinstance(step, ChunkStep):
            return super().run(step)
        self._update_sequences(step)
        chunk, sequence = step.chunk, self.sequences[step.chunk.req_id]
        assert step.num_scheduled_tokens == {chunk.req_id: len(chunk.tokens)}, "a hop would have another size"
        assert not step.pending_structured_output_tokens, "the engine would stop scheduling"
        state = self._advance_states(chunk, sequence)
        if chunk.speculative and self.missed[chunk.req_id]:
            return self._skip(chunk, sequence)
        assert state == digests(sequence.tokens[:-1])[-1], "the earlier stages start from a wrong recurrent state"
        assert (chunk.start, chunk.tokens[0]) == (sequence.computed, sequence.tokens[-1])
        drafts, self.skipped[chunk.req_id] = chunk.tokens[1:], 0
        self.seen[chunk.source] += 1
        if chunk.source == "mtp":
            assert drafts == sequence.drafts[: len(drafts)], "the drafter's logits describe other tokens"
        if grammar:
            masks = [mask_after(sequence.tokens + drafts[:count]) for count in range(len(chunk.tokens))]
            assert list(grammar.grammar_bitmask[: len(masks), 0]) == masks
            self.seen["masks ahead"] += chunk.speculative
        if not chunk.resumes_broadcast:
            return self._verify(chunk, sequence)
        assert len(drafts) <= self.drafts, "the broadcast has no room for more"
        self.seen["broadcasts resumed"] += 1
        sequence.drafts, sequence.ready_at = drafts, 0
        return self._broadcast_step(step)

    def _advance_states(self, chunk, sequence):
        """Follow the chunk's instructions as an earlier stage does, and return the state from which it starts."""
        slots = self.states.pop(chunk.req_id, None)
        if chunk.speculative:
            self.snapshots[chunk.snapshot] = slots
        elif chunk.snapshot is not None:
            slots = self.snapshots[chunk.snapshot]
            self.seen["snapshots restored"] += 1
        assert bool(chunk.kept) == (sequence.ready_at == NEVER), "only an ordinary step leaves a result to take in"
        state = slots[chunk.kept - 1] if chunk.kept else self.cache[self._slot(sequence, chunk.start - 1)]
        self.states[chunk.req_id] = digests(chunk.tokens, state)
        return state

    def _skip(self, chunk, sequence):
        written = digests(chunk.tokens, self.cache[self._slot(sequence, chunk.start - 1)])
        self.cache |= {self._slot(sequence, chunk.start + offset): digest for offset, digest in enumerate(written)}
        self.skipped[chunk.req_id] += 1
        self.seen["skipped"] += 1
        self.seen["full depth"] += self.skipped[chunk.req_id] == self.stages - 1
        return ModelRunnerOutput([chunk.req_id], [[]])

    def _verify(self, chunk, sequence):
        sampled = self._chunk(sequence, 1, chunk.tokens[1:])
        missed = self.missed[chunk.req_id] = sampled != chunk.expected
        right = continuation(sequence.tokens, self.drafts * missed, self.text)
        # Without a broadcast, the earlier stages have nothing to run an ordinary step from.
        sequence.drafts, sequence.ready_at = [token if self.right() else 0 for token in right], NEVER
        timings = [(len(chunk.tokens), random.uniform(0.9, 1.1) * (6 + len(chunk.tokens)))]
        return ChunkOutput([chunk.req_id], [sampled], mtp_drafts=list(sequence.drafts), timings=timings)
