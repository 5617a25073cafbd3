"""A request's claim on a replica, and what a replica has room for."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.protocol.link import Usage
from rigserve.serve_apps.router.requests.affinity import Prefixes, PrefixHash
from rigserve.serve_apps.router.requests.keys import Key

_ANSWER_TOKENS = 4096


@dataclass(eq=False)
class QueuedRequest:
    key: Key
    usage: Usage
    """Its prompt is an upper bound until a replica has counted it."""
    sequences: int = 1
    max_tokens: int | None = None
    marks: Sequence[PrefixHash] = ()
    wake: Callable[[], object] = lambda: None
    """Called once it has a `room` or a `refusal`."""
    room: "ReplicaCapacity | None" = None
    refusal: APIError | None = None

    # The rest is the queue's own. `joined` and `started` are places in one order of events.
    arrived_s: float = 0
    joined: int = 0
    started: int = 0
    charged: int = 0
    matches: dict["ReplicaCapacity", int] = field(default_factory=dict)
    home: "ReplicaCapacity | None" = None
    stay_until_s: float = 0
    promised: "ReplicaCapacity | None" = None


@dataclass(eq=False)
class ReplicaCapacity:
    name: str
    max_seqs: int
    pool_tokens: int
    kv_use: float = 0
    """As the replica last reported it. An unstreamed answer shows its growth only here."""
    running: list[QueuedRequest] = field(default_factory=list)
    last_started: int = 0

    def __post_init__(self) -> None:
        self.prefixes = Prefixes(self.pool_tokens)

    def tokens_for(self, ticket: QueuedRequest) -> int:
        """Agents ask for far more than they write, so an answer gets room for its start, and then what it uses."""
        answer = min(_ANSWER_TOKENS, self.pool_tokens // (4 * self.max_seqs))
        if ticket.max_tokens is not None:
            answer = min(answer, ticket.max_tokens)
        return ticket.usage.prompt + max(answer * ticket.sequences, ticket.usage.generated)

    @property
    def sequences(self) -> int:
        return sum(ticket.sequences for ticket in self.running)

    @property
    def tokens(self) -> int:
        return sum(map(self.tokens_for, self.running))

    def holds(self, tickets: Iterable[QueuedRequest]) -> bool:
        tickets = list(tickets)
        sequences = sum(ticket.sequences for ticket in tickets)
        return sequences <= self.max_seqs and sum(map(self.tokens_for, tickets)) <= self.pool_tokens

    def fits(self, ticket: QueuedRequest) -> bool:
        """An idle replica takes anything, and vLLM refuses what is too long."""
        if not self.running:
            return True
        return self.holds([*self.running, ticket]) and self.tokens_for(ticket) <= (1 - self.kv_use) * self.pool_tokens

    def lets_past(self, ticket: QueuedRequest, blocked: QueuedRequest) -> bool:
        """Whether `blocked` would still fit once the requests that it found running have ended."""
        later = [each for each in self.running if each.started > blocked.joined]
        return ticket.key.priority >= blocked.key.priority and self.holds([*later, ticket, blocked])
