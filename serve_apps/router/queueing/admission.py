"""One model's queue: who goes next, and to which replica. It has no I/O and no clock of its own.

Keys of one priority take turns by the tokens that they have been served, as in the virtual token counter of Sheng et
al., "Fairness in Serving Large Language Models".
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from rigserve.serve_apps.protocol.errors import APIError, unavailable
from rigserve.serve_apps.protocol.link import Usage
from rigserve.serve_apps.router.queueing.capacity import QueuedRequest, ReplicaCapacity
from rigserve.serve_apps.router.requests.keys import Key

PATIENCE_S = 120
"""This often, one request that has waited this long goes first, whatever its priority and size."""
STAY_S = (2, 30)
"""The least and the most that a conversation waits for its own replica while another has room."""

_PREFILL_BYTES_S = 6000
"""About 1,600 tokens a second, as published for eight CMP 170HX."""
_RETRY_AFTER_S = 5


@dataclass
class _Account:
    served: int = 0
    running: int = 0
    last_turn_s: float = float("-inf")
    rescued_s: float = float("-inf")
    debt: float = 0
    """Tokens that count against `tokens_per_minute`, as of `debt_at_s`."""
    debt_at_s: float = 0


def _too_many(message: str, retry_after_s: float = _RETRY_AFTER_S) -> APIError:
    return APIError(429, message, retry_after_s=retry_after_s)


class Admission:
    def __init__(self, max_queued: int, timeout_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.max_queued, self.timeout_s, self._clock = max_queued, timeout_s, clock
        self.rooms: list[ReplicaCapacity] = []
        self.waiting: list[QueuedRequest] = []
        self.headroom = 1.0
        """The share of the sequences that the power limit allows."""
        self._accounts: dict[str, _Account] = defaultdict(_Account)
        self._events = count(1)
        self._overdue: QueuedRequest | None = None
        self._rescued_s = float("-inf")

    @property
    def demand(self) -> int:
        """The waiting requests that another replica would help."""
        return sum(map(self._may_run, self.waiting)) if self.headroom == 1 else 0

    def join(self, ticket: QueuedRequest) -> None:
        """Call `leave` afterwards, whatever comes of it. If its replica dies, a ticket joins again in its old place."""
        if ticket.room:
            self._vacate(ticket)
        else:
            ticket.arrived_s, ticket.joined = self._clock(), next(self._events)
            self._catch_up(ticket.key)
            if refusal := self._over_rate(ticket.key):
                self._refuse(ticket, refusal)
                return
        self._find_home(ticket)
        self.waiting.append(ticket)
        self._dispatch()
        if ticket in self.waiting:
            self._trim(ticket)

    def update(self, ticket: QueuedRequest, usage: Usage) -> None:
        counted, ticket.usage = usage.prompt != ticket.usage.prompt, usage
        if ticket.room and usage.generated:
            self._charge(ticket)
        if counted:
            self._dispatch()

    def leave(self, ticket: QueuedRequest) -> None:
        if ticket.room:
            self._charge(ticket)
            if ticket.usage.generated:
                ticket.room.prefixes.record(ticket.marks, ticket.charged)
            self._vacate(ticket)
        elif ticket in self.waiting:
            self.waiting.remove(ticket)
        else:
            return
        self._dispatch()

    def tick(self) -> None:
        """Call about once a second, and when `rooms` has changed."""
        late = self._clock() - self.timeout_s
        for ticket in [each for each in self.waiting if each.arrived_s < late]:
            self._refuse(ticket, _too_many(f"The request waited for the limit of {self.timeout_s:g} s."))
        self._dispatch()

    def _refuse(self, ticket: QueuedRequest, refusal: APIError) -> None:
        if ticket in self.waiting:
            self.waiting.remove(ticket)
        ticket.refusal = refusal
        ticket.wake()

    def _trim(self, newest: QueuedRequest) -> None:
        """A full queue drops from the longest line of the lowest priority, so one key's flood shuts out no other."""
        lines = Counter(ticket.key.name for ticket in self.waiting)
        if (limit := newest.key.max_queued) and lines[newest.key.name] > limit:
            self._refuse(newest, _too_many(f"This key already has its limit of {limit} requests waiting."))
        elif len(self.waiting) > self.max_queued:

            def dispensable(ticket: QueuedRequest) -> tuple[int, ...]:
                line = lines[ticket.key.name]
                hogs = 2 * line > self.max_queued and not self._may_run(ticket)
                return hogs, -ticket.key.priority, line, ticket.joined

            last = max(self.waiting, key=dispensable)
            self._refuse(last, _too_many(f"The queue is at its limit of {self.max_queued} requests."))

    def _catch_up(self, key: Key) -> None:
        """A key earns no credit while it asks for nothing."""
        running = [ticket for room in self.rooms for ticket in room.running]
        for tickets in (self.waiting, running):
            if peers := {ticket.key.name for ticket in tickets if ticket.key.priority == key.priority}:
                level = min(self._accounts[name].served for name in peers)
                break
        else:
            level = max((account.served for account in self._accounts.values()), default=0)
        account = self._accounts[key.name]
        account.served = max(account.served, level)

    def _over_rate(self, key: Key) -> APIError | None:
        if not (limit := key.tokens_per_minute):
            return None
        account, now = self._accounts[key.name], self._clock()
        account.debt, account.debt_at_s = max(account.debt - (now - account.debt_at_s) * limit / 60, 0), now
        if account.debt <= limit:
            return None
        return _too_many(f"This key is over its {limit:,} tokens a minute.", (account.debt - limit) / limit * 60)

    def _charge(self, ticket: QueuedRequest) -> None:
        """A cached token costs the engine nothing, so it is free. How many are cached is known with the first token."""
        account, cost = self._accounts[ticket.key.name], ticket.usage.prompt - ticket.usage.cached
        cost += ticket.usage.generated
        account.served += cost - ticket.charged
        account.debt += cost - ticket.charged if ticket.key.tokens_per_minute else 0
        ticket.charged = cost

    def _find_home(self, ticket: QueuedRequest) -> None:
        matches = {room: room.prefixes.match(ticket.marks) for room in self.rooms} if len(self.rooms) > 1 else {}
        ticket.matches, ticket.home = {room: match.size for room, match in matches.items()}, None
        if matches:
            best, second, *_ = sorted(matches, key=matches.__getitem__, reverse=True)
            if matches[best].continues and (at_stake := matches[best].size - matches[second].size):
                # It waits about as long as another replica would take to catch up.
                stay_s = min(max(at_stake / _PREFILL_BYTES_S, STAY_S[0]), STAY_S[1])
                ticket.home, ticket.stay_until_s = best, ticket.arrived_s + stay_s

    def _may_run(self, ticket: QueuedRequest) -> bool:
        key = ticket.key
        at_limit = key.max_running and self._accounts[key.name].running >= key.max_running
        return not (at_limit or self._over_rate(key))

    def _dispatch(self) -> None:
        if not self.rooms:
            for ticket in list(self.waiting):
                self._refuse(ticket, unavailable())
        while self._has_free_sequence() and (chosen := self._choose()):
            self._start(*chosen)

    def _has_free_sequence(self) -> bool:
        running = sum(min(room.sequences, room.max_seqs) for room in self.rooms)
        return running < self.headroom * sum(room.max_seqs for room in self.rooms)

    def _in_turn(self, now: float) -> list[QueuedRequest]:
        ready = list(filter(self._may_run, self.waiting))
        late = [ticket for ticket in ready if now - ticket.arrived_s > PATIENCE_S]
        if late and self._overdue not in ready and now - self._rescued_s > PATIENCE_S:
            self._overdue = min(late, key=lambda ticket: (self._accounts[ticket.key.name].rescued_s, ticket.joined))
            self._rescued_s = self._accounts[self._overdue.key.name].rescued_s = now
        # A prompt that is not charged yet still counts for the order, or one key would take every free sequence.
        unpaid = Counter[str]()
        for running in (ticket for room in self.rooms for ticket in room.running if not ticket.charged):
            unpaid[running.key.name] += running.usage.prompt

        def rank(ticket: QueuedRequest) -> tuple[float, ...]:
            account = self._accounts[ticket.key.name]
            served = account.served + unpaid[ticket.key.name]
            return ticket is not self._overdue, -ticket.key.priority, served, account.last_turn_s, ticket.joined

        return sorted(ready, key=rank)

    def _choose(self) -> tuple[QueuedRequest, ReplicaCapacity] | None:
        """A request that does not fit is promised a replica, where those behind it may take only what it can spare."""
        now, promises = self._clock(), dict[ReplicaCapacity, QueuedRequest]()
        for ticket in self._in_turn(now):
            rooms = [ticket.home] if ticket.home in self.rooms and now < ticket.stay_until_s else self.rooms
            fitting = [room for room in rooms if room.fits(ticket)]
            if free := [room for room in fitting if room not in promises or room.lets_past(ticket, promises[room])]:
                return ticket, _best(ticket, free)
            if unpromised := [room for room in rooms if room not in promises]:
                if ticket.promised not in unpromised:
                    ticket.promised = min(unpromised, key=lambda room: room.tokens)
                promises[ticket.promised] = ticket
        return None

    def _start(self, ticket: QueuedRequest, room: ReplicaCapacity) -> None:
        account = self._accounts[ticket.key.name]
        self.waiting.remove(ticket)
        room.running.append(ticket)
        room.prefixes.record(ticket.marks)
        ticket.room, account.last_turn_s = room, self._clock()
        ticket.started = room.last_started = next(self._events)
        account.running += 1
        ticket.wake()

    def _vacate(self, ticket: QueuedRequest) -> None:
        assert ticket.room
        ticket.room.running.remove(ticket)
        ticket.room = None
        self._accounts[ticket.key.name].running -= 1


def _best(ticket: QueuedRequest, rooms: list[ReplicaCapacity]) -> ReplicaCapacity:
    """A new conversation follows a shared prefix only to a replica that is not much busier than the rest."""
    if ticket.home in rooms:
        return ticket.home
    least = min(room.sequences for room in rooms)
    calm = [room for room in rooms if room.sequences <= least + room.max_seqs // 4]
    # A few shared bytes are not worth crowding one replica's cache for.
    worthwhile = ticket.marks[-1].size / 2 if ticket.marks else 0

    def merit(room: ReplicaCapacity) -> tuple[int, ...]:
        match = ticket.matches.get(room, 0)
        return match * (match >= worthwhile), -room.sequences, -room.last_started

    return max(calm, key=merit)
