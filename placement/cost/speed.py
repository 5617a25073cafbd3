"""Predicts the time that a stage takes, as a sum of physical terms. docs/cost-model.md explains each term."""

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

# The number of kernels that each part of a layer launches.
LAUNCHES = {"latent": 18, "plain": 7, "linear": 10, "indexer": 8, "experts": 14, "mlp": 4, "mixing": 8, "head": 4}
EXCHANGE_LAUNCHES = {"attention": 5, "indexer": 3}

TRELLIS_COST = 2
"""An EXL3 weight takes about twice the instructions to decode that Marlin spends on an NVFP4 one. Assumed."""

TOP_K_KEY_S = (244e-6 - 13e-6) / (131_072 - 4096)
"""What each key adds to a decode step's top-k, from the timings in cebeuq/glm53-cmp170hx-recipe (docs/kernels.md).

A step's few queries select side by side and leave most of the card idle, so their number does not count.
"""

LATER_ACCEPTANCE = 0.82
"""Once the first draft token is accepted, each later one is accepted this many times as often.

The rate falls no further, since a text that has let several drafts through is an easy one. This gives what the recipes
quote: 2.3 tokens a step with two drafts, and with PipeSpec a second chunk kept in 33% of steps and 3.0 tokens a step.
"""

NOMINAL_GB_S, NOMINAL_TFLOPS = 1000, 100
"""These stand in for a card without speed figures, so that layouts can be ranked. Such times are never shown."""


class Work(NamedTuple):
    """The size of one batch."""

    streams: float
    queries: float
    """The number of tokens from each stream."""
    context: float
    """The mean number of keys before a query."""
    prefill: bool = False
    heavy: bool = False
    """Whether the cards are busy enough to reach their power cap. One stream does not."""
    drafts_once: bool = False
    """Whether several batches share one round of drafting, as PipeSpec's two chunks do. None then waits behind it."""

    @property
    def tokens(self) -> float:
        return self.streams * self.queries


class Terms(NamedTuple):
    """The parts of a stage's or a layer's time, in seconds."""

    weights: float = 0
    experts: float = 0
    arithmetic: float = 0
    attention: float = 0
    launches: float = 0
    collectives: float = 0
    exchanges: float = 0
    """The time that DCP's exchanges between ranks take."""
    hops: float = 0
    drafting: float = 0
    scheduling: float = 0

    @classmethod
    def total(cls, parts: Iterable["Terms"]) -> "Terms":
        return cls(*map(sum, zip(*parts, strict=True)))


def tokens_per_step(drafts: int, first: float = FITTED.acceptance) -> float:
    """Return the mean number of tokens that a step yields, if its first draft token is accepted at the rate `first`."""
    return 1 + sum(accumulate((min(1, first * (LATER_ACCEPTANCE if draft else 1)) for draft in range(drafts)), mul))


def first_draft_share(drafts: int, tokens: float) -> float:
    """Invert `tokens_per_step`. A result above 1 means that later draft tokens are accepted more than is usual."""
    return bisect_left(range(5000), tokens, key=lambda share: tokens_per_step(drafts, share / 1000)) / 1000


@dataclass(frozen=True)
class PipelineLoad:
    """A workload on a pipeline: the batch that each stage sees, and how the stages' times add up."""

    work: Work
    batches: float
    """The number of batches. In decode they are in flight at once, and in prefill they follow each other."""
    tokens: float
    """The number of tokens that the workload yields in the time that `seconds` returns."""

    def seconds(self, total: float, slowest: float) -> float:
        """Return the workload's time: one batch passes every stage, and each further one waits at the slowest."""
        return total + (self.batches - 1) * slowest


@dataclass(frozen=True)
class SpeedModel:
    shape: ModelShape
    engine: EngineSettings
    network: Network
    constants: Constants = FITTED

    def decode(self, streams: int, stages: int, context: int = SHORT_CONTEXT) -> PipelineLoad:
        """Return the load of one decode step.

        Several streams overlap as little as they were measured to under vLLM's own scheduler. With PipeSpec, one
        stream's second chunk counts as a batch as often as it is accepted.
        """
        if streams == 1 and self.engine.pipespec_on(stages):
            drafts, first = self.engine.mtp, self.constants.acceptance
            accepted = tokens_per_step(drafts + 1, first) - tokens_per_step(drafts, first)
            work = self.in_batches(1, 1, context).work._replace(drafts_once=True)
            return PipelineLoad(work, 1 + accepted, tokens_per_step(2 * drafts + 1, first))
        return self.in_batches(streams, min(streams, 1 + self.constants.overlap * (stages - 1)), context)

    def in_batches(self, streams: int, batches: float, context: int = SHORT_CONTEXT) -> PipelineLoad:
        """Return the load of one decode step without PipeSpec, with the streams divided into this many batches."""
        work = Work(streams / batches, self.engine.mtp + 1, min(context, self.shape.max_context), heavy=streams > 1)
        return PipelineLoad(work, batches, streams * tokens_per_step(self.engine.mtp, self.constants.acceptance))

    def prefill(self, prompt_tokens: int) -> PipelineLoad:
        chunk = min(prompt_tokens, self.engine.batched_tokens)
        return PipelineLoad(
            Work(1, chunk, prompt_tokens / 2, prefill=True, heavy=True), prompt_tokens / chunk, prompt_tokens
        )

    def _rates(self, config: StageConfig, heavy: bool = False) -> tuple[float, float]:
        """Return the bytes and the nominal operations that the card gets through in a second."""
        card, constants = config.card, self.constants
        throttle = max(1, card.power_w / config.power_cap_w) if heavy and card.power_w and config.power_cap_w else 1
        return (
            (card.bandwidth_gb_s or NOMINAL_GB_S) * 1e9 * constants.bandwidth_share,
            (card.tflops or NOMINAL_TFLOPS) * 1e12 / throttle**constants.power_exponent,
        )

    def _attention(self, layer: Layer, work: Work, tp: int) -> tuple[float, float]:
        """Return the bytes of cache that attention reads and writes, and its nominal operations."""
        family, attention, constants = self.shape.family, layer.attention, self.constants
        keys, state = attention.keys(work.context), attention.state_bytes / tp
        moved = keys * attention.head_bytes * max(1, family.kv_heads // tp)
        # A decode stores the state after each of its tokens, so that any of them can be rejected.
        moved += state * (2 if work.prefill else 1 + work.queries)
        products = keys * (attention.key_width + attention.value_width) * family.num_attention_heads / tp
        # Where all queries read the same keys, FlashAttention tiles them as a matrix product does.
        dense = attention.kind == "plain" and not attention.top_k
        operations = products / (constants.gemm_share if dense else constants.attention_share)
        # The delta rule multiplies each value of the state about four times, which is once for each byte in fp32.
        operations += state / constants.attention_share
        operations += work.context * attention.index_products / self.engine.dcp / constants.indexer_share
        return work.streams * moved, 2 * work.tokens * operations

    def _top_k(self, layer: Layer, work: Work) -> float:
        """Return the time that a decode step waits for the layer's top-k. In prefill it is part of `indexer_share`."""
        if work.prefill or not (self.shape.sparse and layer.indexer):
            return 0
        return TOP_K_KEY_S * max(0, work.context / self.engine.dcp - layer.attention.top_k)

    def _exchanges(self, config: StageConfig, layer: Layer, work: Work) -> float:
        """Return the time of one layer's DCP exchanges.

        The ranks gather their queries and send back their partial results. On an indexer layer they also gather each
        rank's top-k candidates.
        """
        attention, ranks = layer.attention, self.engine.dcp
        if ranks == 1:
            return 0
        vectors = work.tokens * self.shape.family.num_attention_heads / config.tp * ranks
        messages = [2 * vectors * attention.key_width, 2 * vectors * attention.value_width]
        messages += [8 * work.tokens * attention.top_k * ranks] * layer.indexer
        launches = EXCHANGE_LAUNCHES["attention"] + EXCHANGE_LAUNCHES["indexer"] * layer.indexer
        moving = sum(exchange_s(config, ranks, nbytes, self.constants) for nbytes in messages)
        return moving + launches * self.constants.launch_us * 1e-6

    def layer(self, config: StageConfig, layer: Layer, work: Work) -> Terms:
        shape, constants, tp = self.shape, self.constants, config.tp
        bandwidth, operations = self._rates(config, work.heavy)
        active_share = layer.expert_share
        distinct = work.streams * (1 + (work.queries - 1) * (1 - constants.expert_reuse))
        touched = 1 - (1 - active_share) ** distinct
        products = 2 * work.tokens * (shape.per_rank(layer.params, tp) + active_share * layer.params.experts / tp)
        packed = (layer.nbytes.experts < 2 * layer.params.experts) * touched * layer.params.experts / tp
        packed *= TRELLIS_COST if layer.trellises else 1
        packed += (layer.nbytes.split < 2 * layer.params.split) * shape.per_rank(layer.params, tp)
        cache_read, attending = self._attention(layer, work, tp)
        launches = (
            LAUNCHES[layer.attention.kind]
            + LAUNCHES["experts" if active_share else "mlp"]
            + LAUNCHES["indexer"] * layer.indexer
            + LAUNCHES["mixing"] * (shape.family.residual_streams > 1)
        )
        return Terms(
            weights=shape.per_rank(layer.nbytes, tp) / bandwidth,
            experts=touched * layer.nbytes.experts / tp / bandwidth,
            arithmetic=(products / constants.gemm_share + packed * constants.unpack_operations) / operations,
            attention=cache_read / bandwidth + attending / operations + self._top_k(layer, work),
            launches=launches * constants.launch_us * 1e-6,
            collectives=2 * all_reduce_s(config, 2 * work.tokens * shape.hidden, constants),
            exchanges=self._exchanges(config, layer, work),
        )

    def head(self, config: StageConfig, rows: float, nbytes: int = 0) -> Terms:
        """Return the time of the LM head for `rows` tokens. `nbytes` gives the size of the drafter's own head."""
        shape, constants = self.shape, self.constants
        return Terms(
            weights=(nbytes or shape.head_bytes) / config.tp / self._rates(config)[0],
            launches=LAUNCHES["head"] * constants.launch_us * 1e-6,
            collectives=all_reduce_s(config, 2 * rows * shape.hidden, constants),
        )

    def tail(self, config: StageConfig, work: Work) -> Terms:
        """Return the time that the last stage takes after its layers, for the head, sampling and drafting.

        With MTP, each draft token takes one pass through the drafter's layer and the head. A drafter that makes them
        all at once takes one pass through each of its layers.
        """
        drafts, drafter = self.engine.mtp, self.shape.drafter(self.engine.draft_weights)
        drafting = 0.0
        if drafts and drafter and self.shape.family.block_drafts:
            if not work.prefill:
                layers = self.shape.mtp_layers * sum(self.layer(config, drafter, work._replace(queries=drafts)))
                drafting = layers + sum(self.head(config, work.tokens)) + self.constants.verify_ms * 1e-3
        elif drafts and drafter:
            # The first pass also covers the tokens that the model has just read.
            drafting = sum(self.layer(config, drafter, work))
            if not work.prefill:
                drafting += (drafts - 1) * sum(self.layer(config, drafter, work._replace(queries=1)))
                own_head = self.shape.draft_head_bytes(self.engine.draft_weights)
                drafting += drafts * sum(self.head(config, work.streams, own_head)) + self.constants.verify_ms * 1e-3
        head = self.head(config, work.streams if work.prefill else work.tokens)
        return head._replace(drafting=drafting, scheduling=self.constants.step_ms * 1e-3)

    def hop(self, a: StageConfig, b: StageConfig, crossing: str, work: Work, relay: bool) -> float:
        """Return a hop's time. With `relay` it also carries the top-k selection."""
        nbytes = work.tokens * (self.shape.family.hop_bytes + relay * 4 * self.shape.blocks[0].attention.top_k)
        return hop_s(a, b, crossing, self.network, nbytes, self.constants) + relay * RELAY_S

    def stages(
        self, stage_configs: Sequence[StageConfig], crossings: Sequence[str], cuts: Sequence[int], work: Work
    ) -> list[Terms]:
        """Return each stage's time, including the hop into it. `cuts` runs from 0 to the number of layers."""
        relay = any(map(self.shape.needs_relay, cuts[1:-1]))
        times = []
        for index, config in enumerate(stage_configs):
            layers = Counter(self.shape.blocks[cuts[index] : cuts[index + 1]])
            parts = [
                Terms(*(count * term for term in self.layer(config, kind, work))) for kind, count in layers.items()
            ]
            if index:
                parts.append(Terms(hops=self.hop(stage_configs[index - 1], config, crossings[index - 1], work, relay)))
            if index == len(stage_configs) - 1:
                parts.append(self.tail(config, work))
            times.append(Terms.total(parts))
        return times
