"""One fully decided pipeline, and what the models predict for it."""

from dataclasses import dataclass
from itertools import pairwise

from placement.constants import FITTED, Constants
from placement.groups import Group, hop_between
from placement.memory import Engine, MemoryModel, StageMemory
from placement.model import ModelShape
from placement.plan import Assignment, Layout, Plan
from placement.rig import Network
from placement.speed import Load, SpeedModel, Terms
from placement.station import Station


@dataclass(frozen=True)
class Pipeline:
    shape: ModelShape
    network: Network
    engine: Engine
    groups: tuple[Group, ...]
    stations: tuple[Station, ...]
    cuts: tuple[int, ...]
    """Each stage's first layer, and then the number of layers."""
    constants: Constants = FITTED

    @property
    def split(self) -> tuple[int, ...]:
        return tuple(end - start for start, end in pairwise(self.cuts))

    @property
    def relays(self) -> bool:
        return not all(map(self.shape.starts_cleanly, self.cuts[1:-1]))

    @property
    def pipespec(self) -> bool:
        return self.engine.pipespec_on(len(self.groups))

    def plan(self, context: int) -> Plan:
        layout = Layout(
            tp=self.stations[0].tp,
            dcp=self.engine.dcp,
            stages=tuple(station.stage(layers) for station, layers in zip(self.stations, self.split, strict=True)),
            context=context,
            max_seqs=self.engine.max_seqs,
            max_batched_tokens=self.engine.batched_tokens,
            mtp=self.engine.mtp,
            draft_weights=self.engine.draft_weights,
            pipespec=self.pipespec,
        )
        return Plan(layout=layout, assignment=Assignment(seats=tuple(group.seat for group in self.groups)))

    def memory(self, context: int) -> tuple[StageMemory, ...]:
        models = {one: MemoryModel(self.shape, one, self.engine, self.constants) for one in set(self.stations)}
        return tuple(
            models[station].stage(start, end, context)
            for station, (start, end) in zip(self.stations, pairwise(self.cuts), strict=True)
        )

    def pool_tokens(self, context: int) -> int:
        return min(stage.tokens for stage in self.memory(context))

    @property
    def speed(self) -> SpeedModel:
        return SpeedModel(self.shape, self.engine, self.network, self.constants)

    def stage_terms(self, load: Load) -> list[Terms]:
        crossings = [hop_between(a, b) for a, b in pairwise(self.groups)]
        return self.speed.stages(self.stations, crossings, self.cuts, load.work)

    def seconds(self, load: Load) -> float:
        times = [sum(terms) for terms in self.stage_terms(load)]
        return load.seconds(sum(times), max(times))

    def step_ms(self) -> float:
        return 1e3 * self.seconds(self.speed.in_batches(1, 1))

    def decode_tok_s(self, streams: int = 1) -> float:
        """Over all the streams."""
        load = self.speed.decode(streams, len(self.groups))
        return load.tokens / self.seconds(load)

    def spread_tok_s(self, streams: int) -> float:
        """Over all the streams, if spreading keeps the slowest stage as busy as it can be. No rig has measured this."""
        load = self.speed.in_batches(streams, min(streams, len(self.groups)))
        times = [sum(terms) for terms in self.stage_terms(load)]
        return load.tokens / max(sum(times), load.batches * max(times))

    def prefill_tok_s(self, prompt_tokens: int) -> float:
        return prompt_tokens / self.seconds(self.speed.prefill(prompt_tokens))
