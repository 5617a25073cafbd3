"""Predicts the memory that one rank of a stage takes, and how many tokens of KV cache fit in the rest."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Self

from rigserve.placement.constants import FITTED, Constants
from rigserve.placement.cost.blocks import BlockPool
from rigserve.placement.cost.stage_config import StageConfig
from rigserve.placement.models.layers import CacheSettings
from rigserve.placement.models.shape import Layer, ModelShape
from rigserve.placement.options import DEFAULT_BATCHED_TOKENS, Sessions
from rigserve.placement.plan import DraftWeights, Layout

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
    sessions: Sessions | None = None
    """A stage fits only if its KV cache holds these at once."""

    @classmethod
    def of(cls, layout: Layout) -> Self:
        sizes = (layout.mtp, layout.max_seqs, layout.max_batched_tokens)
        return cls(*sizes, pipespec=layout.pipespec, dcp=layout.dcp, draft_weights=layout.draft_weights)

    def pipespec_on(self, stages: int) -> bool:
        """Return whether a pipeline of this many stages uses PipeSpec.

        With two stages it gains next to nothing. With one draft token it should gain, but nobody has measured that.
        """
        return stages >= 3 and self.mtp >= 2 if self.pipespec is None else bool(self.pipespec and self.mtp)


@dataclass(frozen=True)
class StageMemory:
    """The memory of one rank of a stage, in bytes."""

    card: int
    budget: int
    """The part of the card that `memory_utilization` lets the engine use."""
    weights: int
    buffers: int
    token_bytes: int
    """The KV cache that one token of the pool takes. With DCP it is the average over the ranks."""
    tokens: int
    """The pool that this stage has room for."""
    cache_need: int
    """The least KV cache that holds the context and any sessions, or the size that vLLM's arguments fix."""
    fixed: bool = False
    """Whether vLLM's arguments fix the size of the KV cache."""
    host_tables: int = 0
    """The stage's ranks together keep this much in their host's memory."""
    host_cache_token_bytes: float = 0
    """What one token of the host cache takes."""

    @property
    def room(self) -> int:
        """Return the bytes that are left for the KV cache."""
        return self.budget - self.weights - self.buffers

    @property
    def need(self) -> int:
        return self.weights + self.buffers + self.cache_need


class MemoryModel:
    """Predicts a rank's memory under one StageConfig, for any run of layers `[start, end)` of a pipeline."""

    def __init__(
        self,
        shape: ModelShape,
        config: StageConfig,
        engine: EngineSettings,
        constants: Constants = FITTED,
        stages: int = 1,
    ) -> None:
        self._shape, self._config, self._engine = shape, config, engine
        family, tp, batched = shape.family, config.tp, engine.batched_tokens
        # vLLM lets one more step be in flight than there are stages.
        settings, in_flight = CacheSettings(config.kv_cache, tp, engine.mtp), (stages + 1) * batched
        self.pool = BlockPool(shape, settings, in_flight, engine.dcp)
        sessions = engine.sessions
        self._session_blocks = 1 + sessions.conversations * self.pool.request_blocks(sessions.tokens) if sessions else 0

        def weights(layer: Layer) -> int:
            return round(shape.per_rank(layer.nbytes, tp) + (layer.nbytes.experts + layer.unpacked_bytes) / tp)

        self._vocabulary_everywhere = family.vocabulary_on_every_stage
        self._weights = [0, *accumulate(map(weights, shape.blocks))]
        snapshots = (stages - 1) * (engine.pipespec_on(stages) and not family.PAGED_ONLY)
        saved = (snapshots and snapshots * family.snapshot_bytes(layer, settings) for layer in range(shape.layers))
        self._snapshots = [0, *accumulate(saved)]
        drafter = shape.drafter(engine.draft_weights) if engine.mtp else None
        head = shape.draft_head_bytes(engine.draft_weights) // tp
        self._drafter_weights = shape.mtp_layers * weights(drafter) + head if drafter else 0

        self.budget = int(config.card.memory_mib * 2**20 * config.utilization)
        staged = tp > 1 and not config.peer_access
        self._runtime = round((constants.runtime_gib + staged * constants.staging_gib) * GIB)
        self._runtime += any(layer.indexer for layer in shape.blocks) * LOGITS_SCRATCH_BYTES
        self._runtime += OWN_ENGINE_BYTES if engine.gathered_contexts is None else 0
        self._runtime += max(0, batched - DEFAULT_BATCHED_TOKENS) * STEP_HIDDEN_STATES * 2 * shape.hidden
        self._runtime += batched * family.activation_bytes(tp) + family.buffer_bytes()
        if engine.dcp > 1:
            # Two BF16 tensors that hold a whole batch for all of a group's heads.
            exchanged = batched * family.num_attention_heads // tp * engine.dcp * shape.blocks[0].attention.key_width
            self._runtime += 2 * 2 * exchanged + DCP_LINKS_BYTES
        # The sampler holds about four fp32 copies of the logits.
        logits = 4 * 4 * engine.max_seqs * (engine.mtp + 1) * family.vocab_size
        self._sampling = round(constants.last_stage_gib * GIB) + logits
        # Marlin's two BF16 scratch tensors. The indexer's gathered keys reuse the same memory.
        self._workspace = 2 * 2 * batched * min(family.experts, family.num_experts_per_tok) * shape.hidden
        self._gathered_row = 0 if config.kernels == "portable" else round(8 * family.gathered_bytes())
        if shape.sparse and config.kernels == "stock" and config.kv_cache == "fp8" and config.card.sm < 120:
            self._gathered_row = 2 * shape.blocks[0].attention.key_width  # FlashMLA makes a BF16 copy of the latents.

    def _gather_bytes(self, context: int) -> int:
        """Return the bytes of gathered keys that the indexer needs for each token of context."""
        if self._engine.gathered_contexts is not None:
            return round(self._engine.gathered_contexts * self._shape.family.gathered_bytes())
        return self._gathered_row * (5 if context <= SHORT_GATHER_TOKENS else 2)

    def _sizes(self, start: int, end: int) -> tuple[int, int, int]:
        """Return the bytes of weights, of the buffers that do not grow with the context, and of a KV cache block."""
        shape, tp = self._shape, self._config.tp
        weights = self._weights[end] - self._weights[start]
        buffers = self._runtime + self._workspace
        last, everywhere = end == shape.layers, self._vocabulary_everywhere
        if start == 0 or everywhere or (last and self._drafter_weights):
            weights += shape.embedding_bytes // tp
        if (last or everywhere) and not (shape.family.tie_word_embeddings and (start == 0 or everywhere)):
            weights += shape.head_bytes // tp
        if last:
            weights += self._drafter_weights
            buffers += self._sampling
        else:
            buffers += self._snapshots[end] - self._snapshots[start]
        return weights, buffers, self.pool.block_bytes(start, end)

    def _fixed_bytes(self, block_bytes: int) -> int:
        return (self._engine.kv_pages or 0) * block_bytes or self._engine.kv_bytes or 0

    def _pool_tokens(self, room: int, block_bytes: int, context: int) -> int:
        """Return the tokens that a KV cache holds in whole blocks, or the bytes that it lacks as a negative number."""
        fixed, sessions = self._fixed_bytes(block_bytes), self._session_blocks * block_bytes
        if (spare := min(room - fixed, (fixed or room) - sessions)) < 0:
            return spare
        # For a model with only paged caches, the block that vLLM keeps back counts only where the size is exact.
        kept_back = bool(fixed) and self._shape.family.PAGED_ONLY
        return self.pool.tokens(max(0, (fixed or room) // block_bytes - kept_back), context)

    def stage(self, start: int, end: int, context: int) -> StageMemory:
        weights, buffers, block_bytes = self._sizes(start, end)
        buffers += max(0, context * self._gather_bytes(context) - self._workspace)
        fixed, kept_back = self._fixed_bytes(block_bytes), not self._shape.family.PAGED_ONLY
        blocks = max(self.pool.request_blocks(context) + kept_back, self._session_blocks)
        return StageMemory(
            card=self._config.card.memory_mib * 2**20,
            budget=self.budget,
            weights=weights,
            buffers=buffers,
            token_bytes=self.pool.pool_token_bytes(block_bytes, context),
            tokens=max(0, self._pool_tokens(self.budget - weights - buffers, block_bytes, context)),
            cache_need=max(blocks * block_bytes, fixed),
            fixed=bool(fixed),
            host_tables=sum(layer.nbytes.host for layer in self._shape.blocks[start:end]),
            host_cache_token_bytes=block_bytes / self.pool.block_tokens,
        )

    def tokens(self, start: int, end: int, context: int | None) -> int:
        """Return the stage's pool in tokens, or if it does not fit, the bytes that it lacks as a negative number.

        Without a context, the longest that fits is assumed. The result never grows when a layer is added, which the
        search relies on.
        """
        weights, buffers, block_bytes = self._sizes(start, end)
        room, page = self.budget - weights - buffers, self.pool.block_tokens
        limit = self._shape.max_context
        # The gathered keys are largest at 256K. Without a context, every shorter one must fit too, since another
        # stage may be the one that sets it.
        for length in (context,) if context else (min(limit, SHORT_GATHER_TOKENS), limit):
            gather = self._gather_bytes(length)
            left = room - max(0, length * gather - self._workspace)
            if not context and room > 0 and left * page < length * block_bytes:
                left = min(room, (room + self._workspace) * block_bytes // (block_bytes + gather * page))
                break
        return self._pool_tokens(left, block_bytes, context or limit)

    def whole_model(self) -> tuple[int, float]:
        """Return the bytes of weights, and of KV cache per token, that a rank would need for all the layers."""
        return self._weights[-1] + self._drafter_weights, self.pool.token_bytes
