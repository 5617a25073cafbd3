"""Tracks the sequences and KV cache that each request needs, and what each replica has free."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.protocol.link import Usage
from rigserve.serve_apps.router.requests.affinity import PrefixHash, PrefixIndex
from rigserve.serve_apps.router.requests.keys import Key

_ANSWER_TOKENS = 4096


@dataclass(eq=False)
class QueuedRequest:
    """Holds a request's state from the time that it joins the queue until it leaves its replica."""

    key: Key
    usage: Usage
    """`usage.prompt` is an upper bound until a replica has counted the tokens."""
    sequences: int = 1
    max_tokens: int | None = None
    hashes: Sequence[PrefixHash] = ()
    wake: Callable[[], object] = lambda: None
    """The queue calls this once it has set `replica` or `error`."""
    replica: "ReplicaCapacity | None" = None
    error: APIError | None = None

    # Only the queue sets the rest. `joined` and `started` come from one counter, so they can be compared.
    arrived_s: float = 0
    joined: int = 0
    started: int = 0
    charged: int = 0
    matches: dict["ReplicaCapacity", int] = field(default_factory=dict)
    """Each replica has cached this many bytes of the prompt."""
    home: "ReplicaCapacity | None" = None
    """This replica holds the conversation's earlier turns. Until `home_until_s`, no other is considered."""
    home_until_s: float = 0
    promised: "ReplicaCapacity | None" = None
    """This replica is keeping room for the request, which does not fit yet."""


@dataclass(eq=False)
class ReplicaCapacity:
    """Represents a replica in the queue: its limits, and the requests that it has been given."""

    name: str
    max_seqs: int
    pool_tokens: int
    kv_use: float = 0
    """The replica last reported this KV cache use. An unstreamed answer's growth shows only here."""
    running: list[QueuedRequest] = field(default_factory=list)
    last_started: int = 0

    def __post_init__(self) -> None:
        self.prefixes = PrefixIndex(self.pool_tokens)

    def tokens_for(self, request: QueuedRequest) -> int:
        """Return the KV cache tokens to reserve for a request.

        Agents ask for far more tokens than they generate, so only the start of an answer is reserved in advance. After
        that, the reservation follows what the answer uses.
        """
        answer = min(_ANSWER_TOKENS, self.pool_tokens // (4 * self.max_seqs))
        if request.max_tokens is not None:
            answer = min(answer, request.max_tokens)
        return request.usage.prompt + max(answer * request.sequences, request.usage.generated)

    @property
    def sequences(self) -> int:
        return sum(request.sequences for request in self.running)

    @property
    def tokens(self) -> int:
        return sum(map(self.tokens_for, self.running))

    def holds(self, requests: Iterable[QueuedRequest]) -> bool:
        """Return whether these requests would fit together on the empty replica."""
        requests = list(requests)
        sequences = sum(request.sequences for request in requests)
        return sequences <= self.max_seqs and sum(map(self.tokens_for, requests)) <= self.pool_tokens

    def fits(self, request: QueuedRequest) -> bool:
        """Return whether the request can start now. An idle replica takes any; vLLM rejects what is too long."""
        if not self.running:
            return True
        return self.holds([*self.running, request]) and self.tokens_for(request) <= (1 - self.kv_use) * self.pool_tokens

    def can_backfill(self, request: QueuedRequest, blocked: QueuedRequest) -> bool:
        """Return whether `request` may start ahead of `blocked`.

        It may if its priority is no lower, and `blocked` would still fit once the requests that were running when it
        arrived have ended.
        """
        later = [each for each in self.running if each.started > blocked.joined]
        return request.key.priority >= blocked.key.priority and self.holds([*later, request, blocked])
