"""The time that a stage takes, as a sum of physical terms. docs/cost-model.md explains each."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from rigserve.placement.constants import FITTED, Constants
from rigserve.placement.cost.links import RELAY_S, all_reduce_s, exchange_s, hop_s
from rigserve.placement.cost.memory import EngineSettings
from rigserve.placement.cost.stage_config import StageConfig
from rigserve.placement.hardware.rig import Network
from rigserve.placement.models.shape import Layer, ModelShape

SHORT_CONTEXT = 2048

# Kernels in each part of a layer.
LAUNCHES = {"latent attention": 18, "plain attention": 7, "indexer": 8, "experts": 14, "mlp": 4, "head": 4}
EXCHANGE_LAUNCHES = {"attention": 5, "indexer": 3}

TRELLIS_COST = 2
"""An EXL3 weight takes about twice the instructions to decode that Marlin spends on an NVFP4 one. Assumed."""

# cebeuq's sweep gave 1.79 and 2.29 tokens a step, so the second draft is accepted 0.8 times as often as the first,
# given its turn. Carrying that factor on agrees with both recipes' finding that a third draft does not help.
ACCEPTANCE_DECAY = 0.8

NOMINAL_GB_S, NOMINAL_TFLOPS = 1000, 100
"""Stand in for a card without speed figures, so that layouts can be ranked. Such times are never shown."""


class Work(NamedTuple):
    """One batch."""

    streams: float
    queries: float
    """Tokens from each stream."""
    context: float
    """The mean number of keys before a query."""
    prefill: bool = False
    heavy: bool = False
    """Whether the cards are busy enough to reach their power cap. One stream does not."""

    @property
    def tokens(self) -> float:
        return self.streams * self.queries


class Terms(NamedTuple):
    """Seconds."""

    weights: float = 0
    experts: float = 0
    arithmetic: float = 0
    attention: float = 0
    launches: float = 0
    collectives: float = 0
    exchanges: float = 0
    """What context parallelism adds."""
    hops: float = 0
    drafting: float = 0
    scheduling: float = 0

    @classmethod
    def total(cls, parts: Iterable["Terms"]) -> "Terms":
        return cls(*map(sum, zip(*parts, strict=True)))


def tokens_per_step(drafts: int, first: float = FITTED.acceptance) -> float:
    return 1 + sum(accumulate((min(1, first * ACCEPTANCE_DECAY**draft) for draft in range(drafts)), mul))


def first_draft_share(drafts: int, tokens: float) -> float:
    """The inverse of `tokens_per_step`. Above 1, it stands for later drafts that fare better than is usual."""
    return bisect_left(range(5000), tokens, key=lambda share: tokens_per_step(drafts, share / 1000)) / 1000


@dataclass(frozen=True)
class PipelineLoad:
    """A workload on a pipeline: the batch that each stage sees, and how stage times make the whole."""

    work: Work
    batches: float
    """In flight at once for decode, or one after the other for prefill."""
    tokens: float
    """What the workload yields in `seconds`."""

    def seconds(self, total: float, slowest: float) -> float:
        """One batch passes every stage, and each further batch adds a wait at the slowest."""
        return total + (self.batches - 1) * slowest


@dataclass(frozen=True)
class SpeedModel:
    shape: ModelShape
    engine: EngineSettings
    network: Network
    constants: Constants = FITTED

    def decode(self, streams: int, stages: int) -> PipelineLoad:
        """Several streams overlap as little as they were measured to under vLLM's own scheduler."""
        if streams == 1 and self.engine.pipespec_on(stages):
            drafts, first = self.engine.mtp, self.constants.acceptance
            stands = tokens_per_step(drafts + 1, first) - tokens_per_step(drafts, first)
            return PipelineLoad(self.in_batches(1, 1).work, 1 + stands, tokens_per_step(2 * drafts + 1, first))
        return self.in_batches(streams, min(streams, 1 + self.constants.overlap * (stages - 1)))

    def in_batches(self, streams: int, batches: float) -> PipelineLoad:
        work = Work(
            streams / batches, self.engine.mtp + 1, min(SHORT_CONTEXT, self.shape.max_context), heavy=streams > 1
        )
        return PipelineLoad(work, batches, streams * tokens_per_step(self.engine.mtp, self.constants.acceptance))

    def prefill(self, prompt_tokens: int) -> PipelineLoad:
        chunk = min(prompt_tokens, self.engine.batched_tokens)
        return PipelineLoad(
            Work(1, chunk, prompt_tokens / 2, prefill=True, heavy=True), prompt_tokens / chunk, prompt_tokens
        )

    def _rates(self, stage_config: StageConfig, heavy: bool = False) -> tuple[float, float]:
        """Bytes and nominal operations a second."""
        card, constants = stage_config.card, self.constants
        throttle = (
            max(1, card.power_w / stage_config.power_cap_w)
            if heavy and card.power_w and stage_config.power_cap_w
            else 1
        )
        return (
            (card.bandwidth_gb_s or NOMINAL_GB_S) * 1e9 * constants.bandwidth_share,
            (card.tflops or NOMINAL_TFLOPS) * 1e12 / throttle**constants.power_exponent,
        )

    def _attention(self, layer: Layer, work: Work, tp: int) -> tuple[float, float]:
        """Cache bytes read and nominal operations. A latent is read once for all heads, so its bytes are negligible."""
        shape = self.shape
        keys = min(work.context, shape.index_topk) if shape.sparse else work.context
        width = 2 * shape.latent_dim + shape.rope_dim if shape.latent_dim else 2 * shape.head_dim
        scores = layer.indexer * work.context * shape.index_heads * shape.index_dim / self.engine.dcp
        read = 0 if shape.latent_dim else work.streams * keys * shape.row_bytes("bf16", tp)
        attending = keys * width * shape.heads / tp / self.constants.attention_share
        return read, 2 * work.tokens * (attending + scores / self.constants.indexer_share)

    def _exchanges(self, stage_config: StageConfig, layer: Layer, work: Work) -> float:
        """A group gathers its queries and returns its parts. On an indexer layer it also gathers offers of keys."""
        shape, ranks = self.shape, self.engine.dcp
        if ranks == 1:
            return 0
        vectors = work.tokens * shape.heads / stage_config.tp * ranks
        messages = [2 * vectors * (shape.latent_dim + shape.rope_dim), 2 * vectors * shape.latent_dim]
        messages += [8 * work.tokens * shape.index_topk * ranks] * layer.indexer
        launches = EXCHANGE_LAUNCHES["attention"] + EXCHANGE_LAUNCHES["indexer"] * layer.indexer
        moving = sum(exchange_s(stage_config, ranks, nbytes, self.constants) for nbytes in messages)
        return moving + launches * self.constants.launch_us * 1e-6

    def layer(self, stage_config: StageConfig, layer: Layer, work: Work) -> Terms:
        shape, constants, tp = self.shape, self.constants, stage_config.tp
        bandwidth, operations = self._rates(stage_config, work.heavy)
        chosen = shape.active_experts / shape.experts if layer.params.experts else 0
        distinct = work.streams * (1 + (work.queries - 1) * (1 - constants.expert_reuse))
        touched = 1 - (1 - chosen) ** distinct
        products = 2 * work.tokens * (shape.per_rank(layer.params, tp) + chosen * layer.params.experts / tp)
        packed = (layer.nbytes.experts < 2 * layer.params.experts) * touched * layer.params.experts / tp
        packed *= TRELLIS_COST if layer.trellises else 1
        packed += (layer.nbytes.split < 2 * layer.params.split) * shape.per_rank(layer.params, tp)
        cache_read, attending = self._attention(layer, work, tp)
        launches = (
            LAUNCHES["latent attention" if shape.latent_dim else "plain attention"]
            + LAUNCHES["experts" if chosen else "mlp"]
            + LAUNCHES["indexer"] * layer.indexer
        )
        return Terms(
            weights=shape.per_rank(layer.nbytes, tp) / bandwidth,
            experts=touched * layer.nbytes.experts / tp / bandwidth,
            arithmetic=(products / constants.gemm_share + packed * constants.unpack_operations) / operations,
            attention=cache_read / bandwidth + attending / operations,
            launches=launches * constants.launch_us * 1e-6,
            collectives=2 * all_reduce_s(stage_config, 2 * work.tokens * shape.hidden, constants),
            exchanges=self._exchanges(stage_config, layer, work),
        )

    def head(self, stage_config: StageConfig, rows: float, nbytes: int = 0) -> Terms:
        """`nbytes` is the size of another head than the target's."""
        shape, constants = self.shape, self.constants
        return Terms(
            weights=(nbytes or shape.head_bytes) / stage_config.tp / self._rates(stage_config)[0],
            launches=LAUNCHES["head"] * constants.launch_us * 1e-6,
            collectives=all_reduce_s(stage_config, 2 * rows * shape.hidden, constants),
        )

    def tail(self, stage_config: StageConfig, work: Work) -> Terms:
        """What the last stage does beyond its layers. Each draft is one pass through the MTP layer and the head."""
        drafts, drafter = self.engine.mtp, self.shape.drafter(self.engine.draft_weights)
        drafting = 0.0
        if drafts and drafter:
            # The first pass also covers the tokens that the model has just read.
            drafting = sum(self.layer(stage_config, drafter, work))
            if not work.prefill:
                drafting += (drafts - 1) * sum(self.layer(stage_config, drafter, work._replace(queries=1)))
                own_head = self.shape.draft_head_bytes(self.engine.draft_weights)
                drafting += (
                    drafts * sum(self.head(stage_config, work.streams, own_head)) + self.constants.verify_ms * 1e-3
                )
        head = self.head(stage_config, work.streams if work.prefill else work.tokens)
        return head._replace(drafting=drafting, scheduling=self.constants.step_ms * 1e-3)

    def hop(self, a: StageConfig, b: StageConfig, crossing: str, work: Work, relay: bool) -> float:
        """A hop carries hidden states and residuals in BF16, and with `relay` each token's selected keys."""
        nbytes = work.tokens * (2 * 2 * self.shape.hidden + relay * 4 * self.shape.index_topk)
        return hop_s(a, b, crossing, self.network, nbytes, self.constants) + relay * RELAY_S

    def stages(
        self, stage_configs: Sequence[StageConfig], crossings: Sequence[str], cuts: Sequence[int], work: Work
    ) -> list[Terms]:
        """Each stage's time, with the hop into it. `cuts` runs from 0 to the number of layers."""
        relay = not all(map(self.shape.starts_cleanly, cuts[1:-1]))
        times = []
        for index, stage_config in enumerate(stage_configs):
            layers = Counter(self.shape.blocks[cuts[index] : cuts[index + 1]])
            parts = [
                Terms(*(count * term for term in self.layer(stage_config, one, work))) for one, count in layers.items()
            ]
            if index:
                parts.append(
                    Terms(hops=self.hop(stage_configs[index - 1], stage_config, crossings[index - 1], work, relay))
                )
            if index == len(stage_configs) - 1:
                parts.append(self.tail(stage_config, work))
            times.append(Terms.total(parts))
        return times
