"""The options that a user gives the planner. Whatever is left as None is searched or derived."""

from typing import Annotated, Literal

from pydantic import ByteSize, Field

from rigserve.placement.constants import FITTED, Constants
from rigserve.placement.plan import AllReduce, Drafter, DraftWeights, Frozen, Kernels, KvCache

Goal = Literal["latency", "throughput", "prefill", "context"]
Tokens = Annotated[int, Field(ge=1, le=2**27)]

DEFAULT_MAX_SEQS = 8
DEFAULT_BATCHED_TOKENS = 2048
DEFAULT_PROMPT_TOKENS = 16_384


class Sessions(Frozen):
    """The work to plan for: some conversations of one length, which all run at once."""

    conversations: int = Field(ge=1, le=1024)
    tokens: Tokens


class PlanOptions(Frozen):
    tp: int | None = Field(None, ge=1, le=64)
    dcp: int | None = Field(None, ge=1, le=8)
    layers: tuple[Annotated[int, Field(ge=1)], ...] | None = Field(None, min_length=1)
    hosts: tuple[str, ...] | None = Field(None, min_length=1)
    """The name of each stage's host."""
    kv_cache: KvCache | None = None
    mtp: int | None = Field(None, ge=0, le=8)
    drafter: Drafter | None = None
    draft_weights: DraftWeights | None = None
    pipespec: bool | None = None
    context_drafts: bool | None = None
    host_cache: int | None = Field(None, ge=0, le=2**27)
    disk_cache: ByteSize | None = Field(None, le=10**15)
    all_reduce: AllReduce | Literal["auto"] | None = None
    kernels: Kernels | Literal["auto"] | None = None
    context: Tokens | None = None
    max_seqs: int | None = Field(None, ge=1, le=1024)
    max_batched_tokens: int | None = Field(None, ge=1, le=2**20)
    kv_bytes: int | None = Field(None, ge=1)
    kv_pages: int | None = Field(None, ge=1)
    """This and `kv_bytes` fix the size of each rank's KV cache. Only vLLM's arguments set them."""
    replicas: int = Field(1, ge=1, le=256)
    """The rig must hold this many replicas of the layout at once."""
    prompt_tokens: Tokens | None = None
    sessions: Sessions | None = None
    optimize: Goal | None = None
    estimate: bool = False
    """If true, the plan may use cards or a pipeline on which vLLM cannot run the model. It cannot be deployed."""
    constants: Constants = Field(FITTED, exclude=True)

    @property
    def goal(self) -> Goal:
        return self.optimize or ("throughput" if self.sessions else "latency")

    @property
    def sequences(self) -> int:
        """Return the number of requests that the engine decodes at once."""
        return self.max_seqs or max(DEFAULT_MAX_SEQS, self.sessions.conversations if self.sessions else 0)

    @property
    def least_context(self) -> int:
        """Return the length that the prompt and the sessions require of a context that the planner chooses."""
        return max(self.prompt_tokens or 0, self.sessions.tokens if self.sessions else 0)

    @property
    def stages(self) -> int | None:
        """Return the number of stages that `layers` or `hosts` fixes, or None if it is to be searched."""
        return len(self.layers or self.hosts or ()) or None
