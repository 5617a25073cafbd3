"""Defines what the planner returns: a Plan, its predictions, and the reasons why it was chosen."""

from dataclasses import dataclass

from rigserve.placement.cost.memory import StageMemory
from rigserve.placement.cost.workloads import WorkloadSpeeds
from rigserve.placement.plan import Plan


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

    @property
    def kv_pool_tokens(self) -> int | None:
        return min((stage.tokens for stage in self.memory), default=None)
