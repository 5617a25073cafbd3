"""What the planner returns: a Plan, what to expect of it, and why it was chosen."""

from dataclasses import dataclass

from rigserve.placement.cost.memory import StageMemory
from rigserve.placement.plan import Plan


@dataclass(frozen=True)
class Prediction:
    step_ms: float
    decode_tok_s: dict[int, float]
    """Over all streams, by their number. Like `step_ms`, it is for a short context. One stream has PipeSpec where the
    plan does. Several are as vLLM's own scheduler would run them."""
    plain_tok_s: float
    """One stream without PipeSpec."""
    spread_tok_s: dict[int, float]
    """Several streams spread over the stages, at best."""
    prompt_tokens: int
    prefill_tok_s: float
    step_terms_ms: dict[str, float]
    stage_step_ms: tuple[float, ...]
    stage_chunk_ms: tuple[float, ...]
    """The time of one prefill chunk."""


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
    """By stage. Empty on the CPU engine."""
    predicted: Prediction | None = None
    """None on the CPU engine, and for a card without speed figures."""
    reasons: tuple[tuple[str, str], ...] = ()
    """Each choice, and why it was made."""
    bottlenecks: tuple[tuple[str, str], ...] = ()
    caveats: tuple[str, ...] = ()
    """Where the predictions go beyond what has been measured."""
    warnings: tuple[str, ...] = ()
    """Where serving will differ from what was asked for, or may fail. Worth showing at start-up."""
    runners_up: tuple[RunnerUp, ...] = ()

    @property
    def kv_pool_tokens(self) -> int | None:
        return min((stage.tokens for stage in self.memory), default=None)
