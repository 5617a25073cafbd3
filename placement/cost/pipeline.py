"""Defines Pipeline, in which every choice is made, and predicts its memory and speed."""

from dataclasses import dataclass
from itertools import pairwise

from rigserve.placement.constants import FITTED, Constants
from rigserve.placement.cost.memory import EngineSettings, MemoryModel, StageMemory
from rigserve.placement.cost.speed import SHORT_CONTEXT, PipelineLoad, SpeedModel, Terms
from rigserve.placement.cost.stage_config import StageConfig
from rigserve.placement.hardware.groups import Group, hop_between
from rigserve.placement.hardware.rig import Network
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.plan import Assignment, Layout, Plan


@dataclass(frozen=True)
class Pipeline:
    shape: ModelShape
    network: Network
    engine: EngineSettings
    groups: tuple[Group, ...]
    stage_configs: tuple[StageConfig, ...]
    cuts: tuple[int, ...]
    """Each stage's first layer, and then the number of layers."""
    constants: Constants = FITTED

    @property
    def tp(self) -> int:
        return self.stage_configs[0].tp

    @property
    def split(self) -> tuple[int, ...]:
        return tuple(end - start for start, end in pairwise(self.cuts))

    @property
    def relays(self) -> bool:
        """Return whether the hops carry the top-k selection, as they do if any stage starts without an indexer."""
        return any(map(self.shape.needs_relay, self.cuts[1:-1]))

    @property
    def pipespec(self) -> bool:
        return self.engine.pipespec_on(len(self.groups))

    def plan(self, context: int) -> Plan:
        layout = Layout(
            family=self.shape.family.NAME,
            tp=self.tp,
            dcp=self.engine.dcp,
            stages=tuple(config.stage(layers) for config, layers in zip(self.stage_configs, self.split, strict=True)),
            context=context,
            max_seqs=self.engine.max_seqs,
            max_batched_tokens=self.engine.batched_tokens,
            mtp=self.engine.mtp,
            drafter=self.shape.family.separate_drafter,
            draft_weights=self.engine.draft_weights,
            pipespec=self.pipespec,
        )
        return Plan(layout=layout, assignment=Assignment(placements=tuple(group.placement for group in self.groups)))

    def memory(self, context: int) -> tuple[StageMemory, ...]:
        models = {
            config: MemoryModel(self.shape, config, self.engine, self.constants, len(self.groups))
            for config in set(self.stage_configs)
        }
        return tuple(
            models[config].stage(start, end, context)
            for config, (start, end) in zip(self.stage_configs, pairwise(self.cuts), strict=True)
        )

    def pool_tokens(self, context: int) -> int:
        return min(stage.tokens for stage in self.memory(context))

    @property
    def speed(self) -> SpeedModel:
        return SpeedModel(self.shape, self.engine, self.network, self.constants)

    def stage_terms(self, load: PipelineLoad) -> list[Terms]:
        """Return the time that one batch of the load takes on each stage, term by term."""
        crossings = [hop_between(a, b) for a, b in pairwise(self.groups)]
        return self.speed.stages(self.stage_configs, crossings, self.cuts, load.work)

    def seconds(self, load: PipelineLoad) -> float:
        stages = self.stage_terms(load)
        slowest = max(sum(terms) - load.work.drafts_once * terms.drafting for terms in stages)
        return load.seconds(sum(map(sum, stages)), slowest)

    def step_ms(self, context: int = SHORT_CONTEXT) -> float:
        """Return the time of one decode step for one stream, without PipeSpec."""
        return 1e3 * self.seconds(self.speed.in_batches(1, 1, context))

    def decode_tok_s(self, streams: int = 1, context: int = SHORT_CONTEXT) -> float:
        """Return the tokens per second of all the streams together, when each has this much context."""
        load = self.speed.decode(streams, len(self.groups), context)
        return load.tokens / self.seconds(load)

    def spread_tok_s(self, streams: int) -> float:
        """Return an upper bound on `decode_tok_s` when decodes are spread over the stages.

        It assumes that the slowest stage is kept as busy as it can be. No rig has measured this.
        """
        load = self.speed.in_batches(streams, min(streams, len(self.groups)))
        times = [sum(terms) for terms in self.stage_terms(load)]
        return load.tokens / max(sum(times), load.batches * max(times))

    def prefill_tok_s(self, prompt_tokens: int) -> float:
        return prompt_tokens / self.seconds(self.speed.prefill(prompt_tokens))
