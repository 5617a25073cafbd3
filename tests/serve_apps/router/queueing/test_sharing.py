"""Tests that a shared prefix is counted once, and never for less than it takes in vLLM's own KV cache manager."""

import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor

import pytest

from rigserve.serve_apps.protocol.link import Usage
from rigserve.serve_apps.protocol.spans import Spans
from rigserve.serve_apps.router.queueing.admission import Admission
from rigserve.serve_apps.router.queueing.capacity import QueuedRequest, ReplicaCapacity
from rigserve.serve_apps.router.requests.affinity import prefix_hashes
from rigserve.serve_apps.router.requests.keys import ANYONE
from tests.serve_apps.router.queueing.caches import BLOCK, BLOCKS, ModelCache, VllmCache

ANSWER = 4
PREFIX = list(range(400))


class Queue(Admission):
    def __init__(self, lookahead=0, span_blocks=1):
        super().__init__(1000, 10**6)
        self.replica = ReplicaCapacity("a", 8, BLOCK * BLOCKS, block_tokens=BLOCK)
        self.replicas, self.sizes = [self.replica], (BLOCK, 512 * span_blocks, lookahead)

    def submit(self, tokens, salt="", text=None):
        """Queue a request whose tokens are not counted yet."""
        hashes = prefix_hashes(salt, [text or tokens])
        self.join(request := QueuedRequest(ANYONE, Usage(len(tokens) + 5), max_tokens=ANSWER, hashes=hashes))
        request.counted = Usage(len(tokens), spans=Spans.of(tokens, salt, *self.sizes))
        return request

    def count(self, request):
        self.update(request, request.counted)
        return request

    def first_token(self, request, cached=0):
        self.update(request, request.counted._replace(cached=cached, generated=1))


def test_eight_subtasks_wait_for_one_prefill_and_then_all_run_even_after_the_first_has_left():
    queue = Queue()
    first, *others = (queue.count(queue.submit([*PREFIX, 1000 + number])) for number in range(8))
    assert queue.replica.running == [first]
    queue.first_token(first)
    assert queue.replica.running == [first, *others]
    assert queue.replica.tokens == 408 + 7 * 2 * BLOCK
    queue.leave(first)
    assert queue.replica.tokens == 408 + 6 * 2 * BLOCK
    for request in others:
        queue.leave(request)
    assert queue.replica.tokens == 0


@pytest.mark.parametrize("differs", ["salt", "template"])
def test_the_same_text_shares_nothing_under_another_salt_or_template(differs):
    queue = Queue()
    for number in range(3):
        tokens, salt = ([number, *PREFIX], "") if differs == "template" else (PREFIX, str(number))
        if (request := queue.count(queue.submit(tokens, salt, text=PREFIX))).replica:
            queue.first_token(request)
    assert (len(queue.replica.running), queue.replica.tokens) == (2, 2 * 408)


def test_a_request_pays_for_what_the_engine_did_not_find_in_its_cache():
    queue = Queue()
    queue.first_token(queue.submit(PREFIX))
    queue.first_token(queue.count(queue.submit(PREFIX)), cached=80)
    assert queue.replica.tokens == 2 * 408 - 80


def test_a_replicas_own_report_is_compared_with_what_a_request_adds():
    queue = Queue()
    queue.first_token(queue.submit(PREFIX))
    queue.replica.kv_use = 0.9
    assert queue.count(queue.submit(PREFIX)).replica
    assert not queue.count(queue.submit(PREFIX[::-1])).replica


def test_spans_survive_the_link_and_hold_only_whole_blocks_before_the_last_token():
    spans = Spans.of(PREFIX, "\ud800", BLOCK, pool_blocks=513)
    assert (spans.tokens, len(spans.digests), Spans.unpack(spans.packed())) == (16, 24, spans)
    assert Spans.unpack(Spans().packed()) == Spans()


def overlap_at_random(cache_class, seed):
    """Let counts, chunks of prefill, first tokens and aborts come in any order, and check the reservation."""
    rng, queue, cache = random.Random(seed), Queue(seed % 2, 1 + seed % 3), cache_class(lookahead=seed % 2)
    prompts, live, hits, computed, most_saved = [PREFIX], {}, {}, {}, 0
    for number in range(900):
        if len(live) < 12 and rng.random() < 0.2:
            tokens = rng.choice([*prompts[-6:], PREFIX])[: rng.choice([64, 200, 400, 400, 450])]
            prompts.append(tokens := tokens + rng.choices([7, 8], k=rng.choice([0, 1, 30])))
            # The text often says nothing of the tokens, so that copies of a prefix are computed side by side.
            salt, text = rng.choice(["", "", "", "other"]), rng.choice([None, [number]])
            live[queue.submit(tokens, salt, text)] = tokens, salt
        elif live:
            request, (tokens, salt) = rng.choice(list(live.items()))
            if rng.random() < (0.3 if request.usage.generated else 0.03):
                del live[request]
                cache.end(request)
                queue.leave(request)
            elif not request.replica or (request.usage.spans != request.counted.spans and rng.random() < 0.5):
                queue.count(request)
            elif computed.get(request) == len(tokens):
                queue.first_token(request, hits[request])
            else:
                if request not in hits:
                    hits[request] = computed[request] = cache.start(request, tokens, salt)
                computed[request] = min(computed[request] + rng.choice([60, 500]), len(tokens))
                cache.compute(request, computed[request])
        assert cache.used_tokens <= queue.replica.tokens <= BLOCKS * BLOCK, f"seed {seed}, step {number}"
        most_saved = max(most_saved, sum(map(queue.replica.tokens_for, queue.replica.running)) - queue.replica.tokens)
    for request in live:
        queue.leave(request)
    assert (queue.replica.tokens, queue.replica._shared._spans) == (0, {})
    return most_saved


def test_the_cache_never_holds_more_than_is_reserved_however_requests_overlap():
    assert max(overlap_at_random(ModelCache, seed) for seed in range(6)) > 2 * len(PREFIX)


@pytest.mark.engine
def test_vllms_own_cache_never_holds_more_than_is_reserved():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert max(pool.map(overlap_at_random, [VllmCache] * 30, range(30), timeout=300)) > 2 * len(PREFIX)
