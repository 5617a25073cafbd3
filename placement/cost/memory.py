"""Predicts the memory that one rank of a stage takes, and how many tokens of KV cache fit in the rest."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Self

from rigserve.placement.constants import FITTED, Constants
from rigserve.placement.cost.stage_config import StageConfig
from rigserve.placement.models.shape import Layer, ModelShape
from rigserve.placement.options import DEFAULT_BATCHED_TOKENS
from rigserve.placement.plan import BLOCK_TOKENS, DraftWeights, Layout

GIB = 2**30
LOGITS_SCRATCH_BYTES = 128 * 2**20
"""The indexer's scores take this much, both with our kernels and with vLLM's as we configure them."""
DCP_LINKS_BYTES = 128 * 2**20
"""NCCL's buffers for the two further communicators of DCP are assumed to take this much."""
OWN_ENGINE_BYTES = 100 * 2**20
"""What our engine needs beyond the constants, which are fitted to the recipes. `rigserve bench pool` measures it."""
STEP_HIDDEN_STATES = 16
"""Each token by which a step exceeds the default size is assumed to take this many BF16 hidden states."""
SHORT_GATHER_TOKENS = 256 * 1024
"""vLLM gathers keys for 5 contexts up to this length, and for 2 beyond it."""


@dataclass(frozen=True)
class EngineSettings:
    """The settings that every stage shares."""

    mtp: int
    max_seqs: int
    batched_tokens: int = DEFAULT_BATCHED_TOKENS
    gathered_contexts: int | None = None
    """This is set only to model another engine, whose indexer gathers the keys of this many whole contexts."""
    pipespec: bool | None = False
    """None turns PipeSpec on where it is known to help."""
    dcp: int = 1
    draft_weights: DraftWeights = "bf16"
    kv_bytes: int | None = None
    kv_pages: int | None = None
    """This, or else `kv_bytes`, fixes the size of each rank's KV cache."""

    @classmethod
    def of(cls, layout: Layout) -> Self:
        sizes = (layout.mtp, layout.max_seqs, layout.max_batched_tokens)
        return cls(*sizes, pipespec=layout.pipespec, dcp=layout.dcp, draft_weights=layout.draft_weights)

    def pipespec_on(self, stages: int) -> bool:
        """Return whether a pipeline of this many stages uses PipeSpec.

        With two stages it gains next to nothing. With one draft token it should gain, but nobody has measured that.
        """
        return stages >= 3 and self.mtp >= 2 if self.pipespec is None else bool(self.pipespec and self.mtp)


def _pool(room: int, fixed: int, token_bytes: int, page: int) -> int:
    """Return the tokens that a KV cache holds in whole pages, or the bytes that it lacks as a negative number."""
    if room < fixed:
        return room - fixed
    # vLLM keeps one page back, which counts only where the size is exact.
    return page * (max(0, fixed // token_bytes // page - 1) if fixed else room // token_bytes // page)


@dataclass(frozen=True)
class StageMemory:
    """The memory of one rank of a stage, in bytes."""

    card: int
    budget: int
    """The part of the card that `memory_utilization` lets the engine use."""
    weights: int
    buffers: int
    token_bytes: int
    """The KV cache that one token takes. With DCP it is the average over the ranks."""
    page_tokens: int = BLOCK_TOKENS
    fixed: int = 0
    """The KV cache takes exactly this much, if vLLM's arguments fix its size."""

    @property
    def room(self) -> int:
        """Return the bytes that are left for the KV cache."""
        return self.budget - self.weights - self.buffers

    @property
    def tokens(self) -> int:
        """Return the tokens of KV cache that fit, in whole pages."""
        return max(0, _pool(self.room, self.fixed, self.token_bytes, self.page_tokens))

    def need(self, context: int) -> int:
        """Return the bytes that the rank needs to hold a context of this length."""
        return self.weights + self.buffers + max(context * self.token_bytes, self.fixed)


class MemoryModel:
    """Predicts a rank's memory under one StageConfig, for any run of layers `[start, end)`."""

    def __init__(
        self, shape: ModelShape, config: StageConfig, engine: EngineSettings, constants: Constants = FITTED
    ) -> None:
        self._shape, self._config, self._engine = shape, config, engine
        tp, self._page = config.tp, BLOCK_TOKENS * engine.dcp

        def weights(layer: Layer) -> int:
            return round(shape.per_rank(layer.nbytes, tp) + (layer.nbytes.experts + layer.unpacked_bytes) / tp)

        def token_bytes(layer: Layer) -> int:
            return -(-(shape.row_bytes(config.kv_cache, tp) + layer.indexer * shape.index_key_bytes) // engine.dcp)

        self._weights = [0, *accumulate(map(weights, shape.blocks))]
        self._token_bytes = [0, *accumulate(map(token_bytes, shape.blocks))]
        drafter = shape.drafter(engine.draft_weights) if engine.mtp else None
        head = shape.draft_head_bytes(engine.draft_weights) // tp
        self._drafter_weights = shape.mtp_layers * weights(drafter) + head if drafter else 0
        self._drafter_token_bytes = shape.mtp_layers * token_bytes(drafter) if drafter else 0

        self.budget = int(config.card.memory_mib * 2**20 * config.utilization)
        staged = tp > 1 and not config.peer_access
        self._runtime = round((constants.runtime_gib + staged * constants.staging_gib) * GIB)
        self._runtime += shape.sparse * LOGITS_SCRATCH_BYTES
        self._runtime += OWN_ENGINE_BYTES if engine.gathered_contexts is None else 0
        self._runtime += max(0, engine.batched_tokens - DEFAULT_BATCHED_TOKENS) * STEP_HIDDEN_STATES * 2 * shape.hidden
        if engine.dcp > 1:
            # Two BF16 tensors that hold a whole batch for all of a group's heads.
            exchanged = engine.batched_tokens * shape.heads // tp * engine.dcp * (shape.latent_dim + shape.rope_dim)
            self._runtime += 2 * 2 * exchanged + DCP_LINKS_BYTES
        # The sampler holds about four fp32 copies of the logits.
        logits = 4 * 4 * engine.max_seqs * (engine.mtp + 1) * shape.vocab
        self._sampling = round(constants.last_stage_gib * GIB) + logits
        # Marlin's two BF16 scratch tensors. The indexer's gathered keys reuse the same memory.
        self._workspace = 2 * 2 * engine.batched_tokens * shape.active_experts * shape.hidden

    def _gather_bytes(self, context: int) -> int:
        """Return the bytes of gathered keys that the indexer needs for each token of context."""
        shape, config = self._shape, self._config
        if self._engine.gathered_contexts is not None:
            return self._engine.gathered_contexts * shape.index_key_bytes
        if not shape.sparse or config.kernels == "portable":
            return 0
        flash_mla_copy = config.kv_cache == "fp8" and config.card.sm < 120
        row = shape.row_bytes("bf16", 1) if flash_mla_copy else 8 * shape.index_key_bytes
        return row * (5 if context <= SHORT_GATHER_TOKENS else 2)

    def _sizes(self, start: int, end: int) -> tuple[int, int, int]:
        """Return the bytes of weights, of the buffers that do not grow with the context, and of KV cache per token."""
        shape, tp = self._shape, self._config.tp
        weights = self._weights[end] - self._weights[start]
        token_bytes = self._token_bytes[end] - self._token_bytes[start]
        buffers = self._runtime + self._workspace
        last = end == shape.layers
        if start == 0 or (last and self._drafter_weights):
            weights += shape.embedding_bytes // tp
        if last:
            weights += self._drafter_weights + (0 if shape.tied_head and start == 0 else shape.head_bytes // tp)
            token_bytes += self._drafter_token_bytes
            buffers += self._sampling
        return weights, buffers, token_bytes

    def _fixed_bytes(self, token_bytes: int) -> int:
        return (self._engine.kv_pages or 0) * self._page * token_bytes or self._engine.kv_bytes or 0

    def stage(self, start: int, end: int, context: int) -> StageMemory:
        weights, buffers, token_bytes = self._sizes(start, end)
        buffers += max(0, context * self._gather_bytes(context) - self._workspace)
        card, fixed = self._config.card.memory_mib * 2**20, self._fixed_bytes(token_bytes)
        return StageMemory(card, self.budget, weights, buffers, token_bytes, self._page, fixed)

    def tokens(self, start: int, end: int, context: int | None) -> int:
        """Return the stage's pool in tokens, or if it does not fit, the bytes that it lacks as a negative number.

        Without a context, the longest that fits is assumed. The result never grows when a layer is added, which the
        search relies on.
        """
        weights, buffers, token_bytes = self._sizes(start, end)
        room = self.budget - weights - buffers
        limit = self._shape.max_context
        # The gathered keys are largest at 256K. Without a context, every shorter one must fit too, since another
        # stage may be the one that sets it.
        for length in (context,) if context else (min(limit, SHORT_GATHER_TOKENS), limit):
            gather = self._gather_bytes(length)
            left = room - max(0, length * gather - self._workspace)
            if not context and room > 0 and left < length * token_bytes:
                left = min(room, (room + self._workspace) * token_bytes // (token_bytes + gather))
                break
        return _pool(left, self._fixed_bytes(token_bytes), token_bytes, self._page)

    def whole_model(self) -> tuple[int, int]:
        """Return the bytes of weights, and of KV cache per token, that a rank would need for all the layers."""
        return self._weights[-1] + self._drafter_weights, self._token_bytes[-1] + self._drafter_token_bytes
