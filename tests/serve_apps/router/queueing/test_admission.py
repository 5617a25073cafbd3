"""Tests the queue's limits, fairness and choice of replica, on a fake clock."""

import random
from collections import Counter

import pytest

from rigserve.serve_apps.protocol.link import Usage
from rigserve.serve_apps.router.queueing.admission import HOME_WAIT_S, OVERDUE_S, Admission
from rigserve.serve_apps.router.queueing.capacity import QueuedRequest, ReplicaCapacity
from rigserve.serve_apps.router.requests.affinity import prefix_hashes
from rigserve.serve_apps.router.requests.keys import Key


def key(name, **limits):
    return Key(name=name, key=name, **limits)


A, B, LOW = key("a"), key("b"), key("low", priority=-1)


class Queue(Admission):
    def __init__(self, replicas=1, max_seqs=2, max_queued=1000, timeout_s=10**6):
        super().__init__(max_queued, timeout_s, lambda: self.now)
        self.now, self.replicas = 0, [ReplicaCapacity(str(number), max_seqs, 1000) for number in range(replicas)]

    def submit(self, key, tokens=10, chat=(), **more):
        self.join(
            request := QueuedRequest(key, Usage(tokens), max_tokens=0, hashes=prefix_hashes("", [list(chat)]), **more)
        )
        return request

    def wait(self, seconds):
        self.now += seconds
        self.tick()

    @property
    def running(self):
        return [request for replica in self.replicas for request in replica.running]

    def finish_oldest(self):
        self.leave(request := min(self.running, key=lambda each: each.started))
        return request


@pytest.mark.parametrize("seed", range(25))
def test_limits_always_hold_and_every_request_is_decided_once(seed):
    rng = random.Random(seed)
    queue = Queue(rng.randint(1, 3), rng.randint(1, 5), max_queued=8)
    keys, requests, wakes = [A, B, LOW, key("capped", max_running=1, max_queued=2)], [], Counter()
    for number in range(150):
        if rng.random() < 0.6:
            size, chat = rng.choice([5, 50, 300, 900]), ["hi"] * rng.randint(0, 4)
            wake = lambda number=number: wakes.update([number])  # noqa: E731
            requests.append(queue.submit(rng.choice(keys), size, chat, sequences=rng.choice([1, 1, 2]), wake=wake))
        elif queue.running:
            queue.leave(rng.choice(queue.running))
        queue.wait(rng.choice([0, 1, 50]))
        assert len(queue.waiting) <= 8
        assert sum(request.key.name == "capped" for request in queue.running) <= 1
        for replica in queue.replicas:
            assert len(replica.running) == 1 or (replica.sequences <= replica.max_seqs and replica.tokens <= 1000)
    while queue.running:
        queue.finish_oldest()
        queue.wait(HOME_WAIT_S[1])
    assert (len(wakes), set(wakes.values())) == (len(requests), {1})


def test_keys_share_tokens_and_not_requests():
    queue, served = Queue(max_seqs=1), Counter()
    for _ in range(120):
        queue.submit(A, 400), queue.submit(B, 40)
    for _ in range(110):
        done = queue.finish_oldest()
        served[done.key.name] += done.usage.prompt
        assert abs(served["a"] - served["b"]) <= 2 * 400
    assert served["a"] >= 4000


def test_generated_tokens_count_and_cached_ones_do_not():
    queue = Queue()
    writer, reader = queue.submit(A, 10), queue.submit(B, 500)
    next_a, next_b = queue.submit(A), queue.submit(B)
    queue.update(writer, Usage(10, 0, 200))
    queue.update(reader, Usage(500, 448, 1))
    queue.leave(writer)
    assert (bool(next_a.replica), bool(next_b.replica)) == (False, True)


def test_a_key_saves_up_nothing_while_it_is_idle():
    queue = Queue(max_seqs=1)
    for _ in range(40):
        queue.submit(A)
    for _ in range(30):
        queue.finish_oldest()
    for _ in range(10):
        queue.submit(B)
    assert Counter(queue.finish_oldest().key.name for _ in range(9)) == {"a": 5, "b": 4}


def test_priority_takes_the_next_slot_and_the_lowest_still_gets_a_turn():
    queue = Queue(max_seqs=1)
    for key in [LOW] * 5 + [A] * 10:
        queue.submit(key)
    assert [queue.finish_oldest().key for _ in range(3)] == [LOW, A, A]
    queue.wait(OVERDUE_S - 1)
    queue.finish_oldest()
    queue.wait(2)
    assert [queue.finish_oldest().key for _ in range(4)] == [A, LOW, A, A]


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("owner", [A, B, LOW], ids=["same key", "another key", "a lower priority"])
def test_a_prompt_that_needs_most_of_the_pool_gets_through_a_stream_of_small_ones(owner, replicas):
    queue = Queue(replicas, max_seqs=4)
    for _ in range(20):
        queue.submit(A, 200)
    large = queue.submit(owner, 950)
    while not large.replica:
        assert queue.now < OVERDUE_S + 100
        queue.finish_oldest()
        queue.submit(A, 200)
        queue.wait(5)


def test_small_requests_pass_a_large_one_only_in_the_room_that_it_can_spare():
    queue = Queue(max_seqs=8)
    first, large = queue.submit(A, 500), queue.submit(A, 800)
    assert [bool(queue.submit(A, 80).replica) for _ in range(3)] == [True, True, False]
    queue.leave(first)
    assert large.replica


def test_a_true_count_lets_a_request_in_and_a_replicas_own_report_keeps_one_out():
    queue = Queue(max_seqs=8)
    queue.submit(A, 500)
    guessed = queue.submit(A, 1600)
    assert not guessed.replica
    queue.update(guessed, Usage(400))
    assert guessed.replica
    queue.replicas[0].kv_use = 0.99
    assert not queue.submit(A, 50).replica


def test_a_flood_that_fills_the_queue_loses_its_own_places():
    queue = Queue(max_seqs=1, max_queued=4)
    flood = [queue.submit(A) for _ in range(6)]
    other, low = queue.submit(B), queue.submit(LOW)
    statuses = [request.error and request.error.status for request in [*flood, other, low]]
    assert statuses == [None, None, None, None, 429, 429, None, 429]


def test_a_key_over_its_rate_is_told_when_to_come_back():
    queue, slow = Queue(), key("slow", tokens_per_minute=600)
    queue.leave(queue.submit(slow, 900))
    assert queue.submit(slow).error.retry_after_s == 30
    queue.wait(30)
    assert queue.submit(slow).replica


def test_a_wait_ends_at_its_deadline_or_with_the_last_replica():
    queue = Queue(max_seqs=1, timeout_s=60)
    _, early = queue.submit(A), queue.submit(A)
    queue.wait(40)
    late = queue.submit(A)
    queue.wait(40)
    queue.replicas = []
    queue.tick()
    assert (early.error.status, late.error.status) == (429, 503)


def test_a_request_whose_replica_died_keeps_its_place():
    queue = Queue(replicas=2, max_seqs=1)
    orphan, other, later = (queue.submit(A) for _ in range(3))
    queue.replicas.remove(orphan.replica)
    queue.join(orphan)
    queue.leave(other)
    assert (orphan.replica, later.replica) == (queue.replicas[0], None)


def test_conversations_spread_over_replicas_and_each_stays_on_its_own():
    queue, homes, rng = Queue(replicas=2, max_seqs=8), {}, random.Random(0)
    chats = [["rules", f"question {number} " * 9] for number in range(10)]
    for _ in range(100):
        chat = rng.choice(chats)
        request = queue.submit(A, chat=chat)
        assert homes.setdefault(chat[1], request.replica) is request.replica
        chat += ["answer", "more"]
        queue.leave(request)
    assert sorted(Counter(homes.values()).values()) == [5, 5]


def test_a_shared_system_prompt_does_not_crowd_one_replica():
    queue = Queue(replicas=2, max_seqs=8)
    for number in range(8):
        queue.submit(A, chat=["rules " * 500, f"question {number}"])
    assert min(replica.sequences for replica in queue.replicas) >= 3


def test_a_conversation_waits_a_little_for_its_full_replica_and_then_moves():
    queue = Queue(replicas=2, max_seqs=1)
    home = queue.submit(A, chat=["one"]).replica
    turn = queue.submit(A, chat=["one", "two", "three"])
    assert not turn.replica
    queue.wait(HOME_WAIT_S[0])
    assert turn.replica not in (None, home)


def test_a_keys_own_small_requests_do_not_keep_its_large_one_waiting():
    queue = Queue(replicas=2, max_seqs=4)
    for _ in range(12):
        queue.submit(A, 200)
    large = queue.submit(LOW, 950)
    while not large.replica:
        assert queue.now < 3 * OVERDUE_S
        if queue.finish_oldest().key is A:
            queue.submit(A, 200)
        if not queue.now % 20:
            queue.submit(LOW, 5)
        queue.wait(5)


def test_many_low_keys_do_not_add_up_to_a_high_one():
    queue, turns = Queue(max_seqs=1), Counter()
    for each in [A, *(key(f"low-{number}", priority=-1) for number in range(5))] * 60:
        queue.submit(each)
    for _ in range(40):
        turns[queue.finish_oldest().key.name] += 1
        queue.wait(30)
    assert (turns["a"] >= 30, len(turns)) == (True, 6)


def test_a_prompt_that_turns_out_to_be_cached_costs_neither_its_key_nor_a_newcomer():
    queue, metered = Queue(max_seqs=1), key("a", tokens_per_minute=500)
    assert not any(queue.submit(each, 900).error for each in [metered] * 6 + [B] * 6)
    order = []
    for _ in range(8):
        queue.update(queue.running[0], Usage(900, 896, 1))
        order.append(queue.finish_oldest().key.name)
    assert order == ["a", "b"] * 4


def test_a_key_held_back_by_its_own_limit_does_not_fill_the_queue_for_lower_ones():
    queue, capped = Queue(max_seqs=2, max_queued=4), key("capped", priority=1, max_running=1)
    for _ in range(5):
        queue.submit(capped)
    assert [queue.submit(LOW).error for _ in range(2)] == [None, None]


def test_an_interrupted_request_goes_first_and_no_limit_on_the_queue_or_the_rate_drops_it():
    metered = key("metered", priority=-1, tokens_per_minute=10, max_queued=1)
    queue = Queue(max_seqs=2, max_queued=1, timeout_s=10)
    queue.restart_wait_s = 100
    interrupted = [queue.submit(metered), queue.submit(metered)]
    for request in interrupted:
        queue.update(request, Usage(10, 0, 100))
    replicas, queue.replicas = queue.replicas, []
    early = queue.submit(A)
    for request in interrupted:
        queue.join(request)
    queue.wait(50)
    late, refused = queue.submit(A), queue.submit(A)
    assert (early.error.status, refused.error.status, queue.waiting) == (503, 429, [*interrupted, late])
    queue.replicas = replicas
    queue.tick()
    assert queue.running == interrupted


def test_the_wait_for_a_replica_counts_from_the_loss_of_the_last_one():
    queue = Queue()
    queue.restart_wait_s = 100
    queue.wait(1000)
    queue.replicas = []
    queue.wait(60)
    request = queue.submit(A)
    queue.wait(39)
    assert queue.waiting == [request]
    queue.wait(2)
    assert (request.error.status, queue.submit(A).error.status) == (503, 503)
