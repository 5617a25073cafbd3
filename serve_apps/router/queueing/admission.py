"""Decides which of a model's requests runs next, and on which replica. It does no I/O, and is given its clock.

API keys of the same priority take turns by the tokens that they have been served, as in the virtual token counter of
Sheng et al., "Fairness in Serving Large Language Models".
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from rigserve.serve_apps.protocol.errors import APIError, unavailable
from rigserve.serve_apps.protocol.link import Usage
from rigserve.serve_apps.router.queueing.capacity import QueuedRequest, ReplicaCapacity, WaitReason
from rigserve.serve_apps.router.requests.keys import Key

OVERDUE_S = 120
"""Once in each such period, one request that has waited this long goes first, whatever its priority and size."""
HOME_WAIT_S = (2, 30)
"""These bound how long a conversation waits for its home replica while another replica has room."""

_PREFILL_BYTES_S = 6000
"""This is about 1,600 tokens per second, as published for eight CMP 170HX."""
_RETRY_AFTER_S = 5


@dataclass
class _Account:
    """Tracks what one API key has used."""

    served: int = 0
    running: int = 0
    last_turn_s: float = float("-inf")
    promoted_s: float = float("-inf")
    debt: float = 0
    """These tokens count against `tokens_per_minute`, as of `debt_at_s`."""
    debt_at_s: float = 0


def _too_many(message: str, retry_after_s: float = _RETRY_AFTER_S) -> APIError:
    return APIError(429, message, retry_after_s=retry_after_s)


class Admission:
    """Queues one model's requests. The model's `Pool` keeps `replicas` up to date."""

    def __init__(self, max_queued: int, timeout_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.max_queued, self.timeout_s, self._clock = max_queued, timeout_s, clock
        self.restart_wait_s = 0.0
        """Requests are kept for this long after the last replica has gone."""
        self._had_replica_s = float("-inf")
        self.replicas: list[ReplicaCapacity] = []
        self.waiting: list[QueuedRequest] = []
        self.headroom = 1.0
        """The power limit allows this fraction of the sequences to run."""
        self._accounts: dict[str, _Account] = defaultdict(_Account)
        self._events = count(1)
        self._overdue: QueuedRequest | None = None
        self._promoted_s = float("-inf")

    @property
    def demand(self) -> int:
        """Return how many of the waiting requests another replica would help."""
        return sum(map(self._may_run, self.waiting)) if self.headroom == 1 else 0

    @property
    def expects_replica(self) -> bool:
        """Return whether the last replica has gone so lately that requests still wait for the next."""
        return self._clock() - self._had_replica_s < self.restart_wait_s

    def join(self, request: QueuedRequest) -> None:
        """Queue a request, which is woken once it is admitted or refused. Always call `leave` afterwards.

        A request whose replica has died joins again. It goes first, and the limits on the queue's length leave it out.
        """
        if request.replica:
            self._vacate(request)
            request.interrupted_s = self._clock()
        else:
            request.arrived_s, request.joined = self._clock(), next(self._events)
            self._catch_up(request.key)
            if error := self._rate_limit_error(request.key):
                self._refuse(request, error)
                return
        self._find_home(request)
        self.waiting.append(request)
        self._dispatch()
        if request in self.waiting and request.interrupted_s is None:
            self._trim(request)

    def update(self, request: QueuedRequest, usage: Usage) -> None:
        """Record a request's latest token counts. A counted prompt or a finished prefill may let another in."""
        recounted = (usage.prompt, usage.spans) != (request.usage.prompt, request.usage.spans)
        request.usage = usage
        if request.replica:
            recounted |= request.replica.update(request)
        if request.replica and usage.generated:
            self._charge(request)
        if recounted:
            self._dispatch()

    def count_decoded(self, request: QueuedRequest, usage: Usage) -> None:
        """Do the work of `update` for a request that was already decoding on its replica, and has only more tokens."""
        request.usage = usage
        self._charge(request)

    def leave(self, request: QueuedRequest) -> None:
        """Remove a waiting or running request, charge its key, and admit whatever now fits."""
        if request.replica:
            self._charge(request)
            if request.usage.generated:
                request.replica.prefixes.record(request.hashes, request.charged)
            self._vacate(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        else:
            return
        self._dispatch()

    def tick(self) -> None:
        """Expire late requests and admit what fits. Call this about once a second, and when `replicas` changes."""
        for request in list(filter(self._is_late, self.waiting)):
            too_late = _too_many(f"The request waited for the limit of {self.timeout_s:g} s.")
            self._refuse(request, too_late if self.replicas else unavailable())
        self._dispatch()

    def _is_late(self, request: QueuedRequest) -> bool:
        if request.interrupted_s is None:
            return self._clock() - request.arrived_s > self.timeout_s
        return self._clock() - request.interrupted_s > self.restart_wait_s + self.timeout_s

    def why_waiting(self, request: QueuedRequest) -> WaitReason:
        if not self.replicas:
            return "restart"
        if not self._may_run(request):
            return "key_rate" if self._rate_limit_error(request.key) else "key_running"
        obstacles = {replica: replica.obstacle(request) for replica in self.replicas if not replica.suspect}
        if not obstacles:
            return "no_answer"
        if all(obstacles.values()):
            return obstacles.get(request.home or next(iter(obstacles))) or "sequences"
        if not self._has_free_sequence():
            return "power"
        waits_for_home = request.home and obstacles.get(request.home) and self._clock() < request.home_until_s
        return "home_replica" if waits_for_home else "turn"

    def _refuse(self, request: QueuedRequest, error: APIError) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
        request.error = error
        request.wake()

    def _trim(self, newest: QueuedRequest) -> None:
        """Refuse one request if the key's queue limit or the model's is exceeded.

        A full queue drops the newest request of the lowest-priority key with the most waiting, so that one key's flood
        shuts out no other. But a key that fills over half the queue while its own limits hold it back loses first.
        """
        waiting = [request for request in self.waiting if request.interrupted_s is None]
        lengths = Counter(request.key.name for request in waiting)
        if (limit := newest.key.max_queued) and lengths[newest.key.name] > limit:
            self._refuse(newest, _too_many(f"This key already has its limit of {limit} requests waiting."))
        elif len(waiting) > self.max_queued:

            def drop_order(request: QueuedRequest) -> tuple[int, ...]:
                length = lengths[request.key.name]
                hogs = 2 * length > self.max_queued and not self._may_run(request)
                return hogs, -request.key.priority, length, request.joined

            last = max(waiting, key=drop_order)
            self._refuse(last, _too_many(f"The queue is at its limit of {self.max_queued} requests."))

    def _catch_up(self, key: Key) -> None:
        """Raise the key's served count to that of its active peers, so that it earns no credit while it is idle."""
        running = [request for replica in self.replicas for request in replica.running]
        for requests in (self.waiting, running):
            if peers := {request.key.name for request in requests if request.key.priority == key.priority}:
                level = min(self._accounts[name].served for name in peers)
                break
        else:
            level = max((account.served for account in self._accounts.values()), default=0)
        account = self._accounts[key.name]
        account.served = max(account.served, level)

    def _rate_limit_error(self, key: Key) -> APIError | None:
        """Pay off the key's debt for the time that has passed, and return a 429 if it is still over its rate."""
        if not (limit := key.tokens_per_minute):
            return None
        account, now = self._accounts[key.name], self._clock()
        account.debt, account.debt_at_s = max(account.debt - (now - account.debt_at_s) * limit / 60, 0), now
        if account.debt <= limit:
            return None
        return _too_many(f"This key is over its {limit:,} tokens per minute.", (account.debt - limit) / limit * 60)

    def _charge(self, request: QueuedRequest) -> None:
        """Charge the key for the request's new tokens.

        Cached tokens cost the engine nothing, so they are free. Their number is known only with the first token.
        """
        account, cost = self._accounts[request.key.name], request.usage.prompt - request.usage.cached
        cost += request.usage.generated
        account.served += cost - request.charged
        account.debt += cost - request.charged if request.key.tokens_per_minute else 0
        request.charged = cost

    def _find_home(self, request: QueuedRequest) -> None:
        """Record how much of the prompt each replica has cached, and which one holds the conversation's last turn."""
        matches = {each: each.prefixes.match(request.hashes) for each in self.replicas if len(self.replicas) > 1}
        request.matches, request.home = {replica: match.size for replica, match in matches.items()}, None
        if matches:
            best, second, *_ = sorted(matches, key=matches.__getitem__, reverse=True)
            if matches[best].continues and (lead_bytes := matches[best].size - matches[second].size):
                # The request waits about as long as the next best replica would take to prefill the difference.
                wait_s = min(max(lead_bytes / _PREFILL_BYTES_S, HOME_WAIT_S[0]), HOME_WAIT_S[1])
                request.home, request.home_until_s = best, request.arrived_s + wait_s

    def _may_run(self, request: QueuedRequest) -> bool:
        """Return whether the key's own limits allow the request to run. Its rate never holds up one that has run."""
        key = request.key
        at_limit = key.max_running and self._accounts[key.name].running >= key.max_running
        return not (at_limit or (request.interrupted_s is None and self._rate_limit_error(key)))

    def _dispatch(self) -> None:
        """Start as many requests as fit, or refuse them all if there is no replica and none is expected."""
        if self.replicas:
            self._had_replica_s = self._clock()
        elif not self.expects_replica:
            for request in list(self.waiting):
                self._refuse(request, unavailable())
        while self._has_free_sequence() and (chosen := self._choose()):
            self._start(*chosen)

    def _has_free_sequence(self) -> bool:
        running = sum(min(replica.sequences, replica.max_seqs) for replica in self.replicas)
        return running < self.headroom * sum(replica.max_seqs for replica in self.replicas)

    def _in_turn_order(self, now: float) -> list[QueuedRequest]:
        """Sort those that may run: interrupted ones, the overdue one, and then by priority, tokens and arrival."""
        ready = list(filter(self._may_run, self.waiting))
        late = [request for request in ready if now - request.arrived_s > OVERDUE_S]
        if late and self._overdue not in ready and now - self._promoted_s > OVERDUE_S:
            self._overdue = min(late, key=lambda request: (self._accounts[request.key.name].promoted_s, request.joined))
            self._promoted_s = self._accounts[self._overdue.key.name].promoted_s = now
        # A prompt that is not charged yet still counts for the order, or one key would take every free sequence.
        uncharged = Counter[str]()
        for running in (request for replica in self.replicas for request in replica.running if not request.charged):
            uncharged[running.key.name] += running.usage.prompt

        def turn_order(request: QueuedRequest) -> tuple[float, ...]:
            account = self._accounts[request.key.name]
            served = account.served + uncharged[request.key.name]
            first = request.interrupted_s is None, request is not self._overdue
            return *first, -request.key.priority, served, account.last_turn_s, request.joined

        return sorted(ready, key=turn_order)

    def _choose(self) -> tuple[QueuedRequest, ReplicaCapacity] | None:
        """Return the next request to start and its replica, or None if none can start.

        A request that does not fit is promised a replica. Requests behind it may use only the room there that it does
        not need.
        """
        now, promises = self._clock(), dict[ReplicaCapacity, QueuedRequest]()
        usable = [replica for replica in self.replicas if not replica.suspect]
        for request in self._in_turn_order(now):
            replicas = [request.home] if request.home in usable and now < request.home_until_s else usable
            fitting = [replica for replica in replicas if replica.fits(request)]
            if free := [each for each in fitting if each not in promises or each.can_backfill(request, promises[each])]:
                return request, _best_replica(request, free)
            if unpromised := [replica for replica in replicas if replica not in promises]:
                if request.promised not in unpromised:
                    request.promised = min(unpromised, key=lambda replica: replica.tokens)
                promises[request.promised] = request
        return None

    def _start(self, request: QueuedRequest, replica: ReplicaCapacity) -> None:
        account = self._accounts[request.key.name]
        self.waiting.remove(request)
        replica.add(request)
        replica.prefixes.record(request.hashes)
        request.replica, account.last_turn_s = replica, self._clock()
        request.started = replica.last_started = next(self._events)
        account.running += 1
        request.wake()

    def _vacate(self, request: QueuedRequest) -> None:
        assert request.replica
        request.replica.remove(request)
        request.replica = None
        self._accounts[request.key.name].running -= 1


def _best_replica(request: QueuedRequest, replicas: list[ReplicaCapacity]) -> ReplicaCapacity:
    """Choose the request's home, or else a lightly loaded replica, preferring one that has its prefix cached."""
    if request.home in replicas:
        return request.home
    least = min(replica.sequences for replica in replicas)
    lightly_loaded = [replica for replica in replicas if replica.sequences <= least + replica.max_seqs // 4]
    # A few shared bytes are not worth crowding one replica's cache for.
    worthwhile = request.hashes[-1].size / 2 if request.hashes else 0

    def preference(replica: ReplicaCapacity) -> tuple[int, ...]:
        match = request.matches.get(replica, 0)
        return match * (match >= worthwhile), -replica.sequences, -replica.last_started

    return max(lightly_loaded, key=preference)
