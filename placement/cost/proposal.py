"""Defines what the planner returns: a Plan, its predictions, and the reasons why it was chosen."""

from dataclasses import dataclass
from typing import NamedTuple

from rigserve.placement.cost.memory import StageMemory
from rigserve.placement.cost.workloads import WorkloadSpeeds
from rigserve.placement.options import Sessions
from rigserve.placement.plan import KvCache, Plan


class ModelFacts(NamedTuple):
    """The model's size, which does not depend on the layout."""

    family: str
    parameters: int
    kv_cache: KvCache
    kv_bytes_per_token: float
    """What a token adds to the caches of all the layers in that format, at TP1 and without a drafter or padding."""


class SessionSpeeds(NamedTuple):
    """What each of several conversations gets while they all run at once."""

    sessions: Sessions
    decode_tok_s: float
    first_token_s: float
    """The time to prefill one whole conversation, with nothing cached and no other request running."""


@dataclass(frozen=True)
class Prediction:
    step_ms: float
    decode_tok_s: dict[int, float]
    """The total speed for each number of streams. Like `step_ms`, it is for a short context.

    One stream uses PipeSpec if the plan does. Several streams run as vLLM's own scheduler would run them.
    """
    plain_tok_s: float
    """The speed of one stream without PipeSpec."""
    workloads: WorkloadSpeeds
    spread_tok_s: dict[int, float]
    """An upper bound on the total speed of several streams, when their decodes are spread over the stages."""
    prompt_tokens: int
    prefill_tok_s: float
    step_terms_ms: dict[str, float]
    stage_step_ms: tuple[float, ...]
    stage_chunk_ms: tuple[float, ...]
    """The time that each stage takes for one prefill chunk."""
    sessions: SessionSpeeds | None = None


@dataclass(frozen=True)
class RunnerUp:
    label: str
    plan: Plan
    kv_pool_tokens: int
    predicted: Prediction | None


@dataclass(frozen=True)
class Proposal:
    plan: Plan
    memory: tuple[StageMemory, ...] = ()
    """The memory of one rank of each stage. It is empty on the CPU engine."""
    predicted: Prediction | None = None
    """This is None on the CPU engine, and for a card without speed figures."""
    reasons: tuple[tuple[str, str], ...] = ()
    """Each choice, and why it was made."""
    bottlenecks: tuple[tuple[str, str], ...] = ()
    caveats: tuple[str, ...] = ()
    """These say where the predictions go beyond what has been measured."""
    warnings: tuple[str, ...] = ()
    """These say where serving may fail or will differ from what was asked for. Commands show them at start-up."""
    runners_up: tuple[RunnerUp, ...] = ()
    model: ModelFacts | None = None
    checked: bool = False
    """Whether published runs of this model on these cards show how large the predictions' errors are."""
    cannot_run: tuple[str, ...] = ()
    """These say why the plan is only an estimate, and cannot be deployed."""

    @property
    def notes(self) -> tuple[str, ...]:
        refusal = f"This plan is only an estimate, and cannot run: {'; '.join(self.cannot_run)}."
        return (*[refusal] * bool(self.cannot_run), *self.warnings, *self.caveats)

    @property
    def kv_pool_tokens(self) -> int | None:
        return min((stage.tokens for stage in self.memory), default=None)
