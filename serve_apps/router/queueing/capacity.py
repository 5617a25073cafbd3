"""Tracks the sequences and KV cache that each request needs, and what each replica has free."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.protocol.link import Usage
from rigserve.serve_apps.router.queueing.sharing import Hold, SharedCache
from rigserve.serve_apps.router.requests.affinity import PrefixHash, PrefixIndex
from rigserve.serve_apps.router.requests.keys import Key

WaitReason = Literal[
    "restart",
    "key_running",
    "key_rate",
    "no_answer",
    "power",
    "sequences",
    "kv_cache",
    "shared_prefix",
    "home_replica",
    "turn",
]
"""The status gives one of these for each waiting request. docs/monitoring.md explains them."""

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

    # The request's `Exchange` sets these.
    id: str = ""
    counted: bool = False
    admitted_s: float = 0
    first_token_s: float = 0
    first_tokens: int = 0
    """This many tokens came at `first_token_s`."""
    last_token_s: float = 0
    catching_up: bool = False
    """Its stream has lost a replica, and no other has yet made a new token. `usage` still counts the earlier ones."""

    # Only the queue sets the rest. `joined` and `started` come from one counter, so they can be compared.
    arrived_s: float = 0
    interrupted_s: float | None = None
    """It last lost a replica at this time."""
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

    @property
    def decode_tok_s(self) -> float | None:
        """Return the speed of the answer after its first tokens, or None until more have come."""
        seconds = self.last_token_s - self.first_token_s
        return (self.usage.generated - self.first_tokens) / seconds if seconds > 0 else None


@dataclass(eq=False)
class ReplicaCapacity:
    """Represents a replica in the queue: its limits, and the requests that it has been given."""

    name: str
    max_seqs: int
    pool_tokens: int
    kv_use: float = 0
    """The replica last reported this KV cache use."""
    block_tokens: int = 1
    suspect: bool = False
    """A call to the replica has failed since its last report, so it starts no request."""
    running: list[QueuedRequest] = field(default_factory=list)
    last_started: int = 0

    def __post_init__(self) -> None:
        self.prefixes = PrefixIndex(self.pool_tokens)
        self._shared = SharedCache()
        self._holds: dict[QueuedRequest, Hold] = {}

    def add(self, request: QueuedRequest) -> None:
        self.running.append(request)
        self._holds[request] = self._shared.hold(request.usage.spans)

    def update(self, request: QueuedRequest) -> bool:
        """Take in a running request's new usage, and return whether it changes what others can share."""
        computed_here = request.usage._replace(generated=0) if request.catching_up else request.usage
        return self._shared.update(self._holds[request], computed_here)

    def remove(self, request: QueuedRequest) -> None:
        self.running.remove(request)
        self._shared.release(self._holds.pop(request))

    def tokens_for(self, request: QueuedRequest) -> int:
        """Return the KV cache tokens to reserve for a request that shares nothing, in whole blocks.

        Agents ask for far more tokens than they generate, so only the start of an answer is reserved in advance. After
        that, the reservation follows what the answer uses.
        """
        answer = min(_ANSWER_TOKENS, self.pool_tokens // (4 * self.max_seqs))
        if request.max_tokens is not None:
            answer = min(answer, request.max_tokens)
        tokens = request.usage.prompt + max(answer * request.sequences, request.usage.generated)
        return tokens + -tokens % self.block_tokens

    @property
    def sequences(self) -> int:
        return sum(request.sequences for request in self.running)

    @property
    def tokens(self) -> int:
        return sum(map(self.tokens_for, self.running)) - self._shared.saved_tokens

    def holds(self, requests: Iterable[QueuedRequest]) -> bool:
        """Return whether these requests would fit together on the empty replica, even if they shared nothing."""
        requests = list(requests)
        sequences = sum(request.sequences for request in requests)
        return sequences <= self.max_seqs and sum(map(self.tokens_for, requests)) <= self.pool_tokens

    def fits(self, request: QueuedRequest) -> bool:
        """Return whether the request can start now. An idle replica takes any; vLLM rejects what is too long."""
        return not self.obstacle(request)

    def obstacle(self, request: QueuedRequest) -> WaitReason | None:
        if not self.running:
            return None
        if self.sequences + request.sequences > self.max_seqs:
            return "sequences"
        free = min(self.pool_tokens - self.tokens, (1 - self.kv_use) * self.pool_tokens)
        needed = self.tokens_for(request) - self._shared.saving_for(request.usage.spans)
        return "kv_cache" if needed > free else "shared_prefix" if self._awaits_prefill(request) else None

    def _awaits_prefill(self, request: QueuedRequest) -> bool:
        """Return whether a running request is still computing a long prefix of this one.

        Started now, the request would compute a second copy, which would keep others out if it is more than one
        sequence's share of the cache. Either prompt may be uncounted, so their text is compared.
        """
        share = self.pool_tokens / self.max_seqs
        if request.usage.prompt <= share or not request.hashes:
            return False
        shared_bytes, own = {False: 0, True: 0}, set(request.hashes)
        for other, hold in self._holds.items():
            size = max(own.intersection(other.hashes), default=(0,))[0]
            shared_bytes[hold.prefilled] = max(shared_bytes[hold.prefilled], size)
        return (shared_bytes[False] - shared_bytes[True]) / request.hashes[-1].size * request.usage.prompt > share

    def can_backfill(self, request: QueuedRequest, blocked: QueuedRequest) -> bool:
        """Return whether `request` may start ahead of `blocked`.

        It may if its priority is no lower, and `blocked` would still fit once the requests that were running when it
        arrived have ended.
        """
        later = [each for each in self.running if each.started > blocked.joined]
        return request.key.priority >= blocked.key.priority and self.holds([*later, request, blocked])
