"""These models define what each section of a validation run stores.

Rig owners keep these files, so a field may be added with a default, but never changed.
"""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from rigserve import __version__

VERSION = 1


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())


class Gate(Record):
    """A gate is a measured value with the limits within which its section passes."""

    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def passed(self) -> bool:
        low, high = self.at_least, self.at_most
        return (low is None or self.value >= low) and (high is None or self.value <= high)


def no_errors(count: int) -> Gate:
    """Return the gate that passes only if `count`, the number of failed requests, is zero."""
    return Gate(name="Failed requests", value=count, at_most=0)


class Section(Record):
    version: int = VERSION
    section: str = ""
    status: Literal["passed", "failed", "measured", "not measured"] = "measured"
    """`measured` is for a section with no gate."""
    model: str = ""
    date: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    rigserve: str = __version__
    notes: list[str] = []
    """The notes say why something was not measured, and what went wrong."""
    gates: list[Gate] = []


class Quoted(Record):
    """A quoted figure is a rate that another rig's owner has published."""

    source: str
    setting: str
    size: PositiveInt
    """This is the number of streams for decode, and the prompt's tokens for prefill."""
    tok_s: float


class HostRecord(Record):
    host: str
    versions: dict[str, str] = {}
    driver: str | None = None
    checkpoint_sha256: str | None = None
    power_caps_w: list[float] = []


class Provenance(Section):
    engine: str | None = None
    context: int | None = None
    replicas: int | None = None
    hosts: list[HostRecord] = []
    deployed: dict[str, Any] | None = None
    """This is a `rigserve.placement.cost.deployed.Deployed`, dumped as JSON."""
    predicted_pool_tokens: int | None = None


class DecodeCell(Record):
    """A decode cell is the result at one number of concurrent streams."""

    concurrency: PositiveInt
    aggregate_tok_s: float
    standard_error_tok_s: float = 0
    mean_streams: float = 0
    seconds: float = 0
    errors: int = 0
    flags: list[str] = []
    tokens_per_step: float | None = None
    predicted_tok_s: float | None = None


class Decode(Section):
    cells: list[DecodeCell] = []
    published: list[Quoted] = []


class PrefillCell(Record):
    """A prefill cell is the result at one prompt length."""

    prompt_tokens: PositiveInt
    ttft_s: float
    client_tok_s: float
    asked_tokens: int = 0
    standard_error_tok_s: float = 0
    server_tok_s: float | None = None
    server_prompt_tokens: int | None = None
    flags: list[str] = []
    predicted_tok_s: float | None = None


class Prefill(Section):
    cells: list[PrefillCell] = []
    published: list[Quoted] = []


class ChatWorkload(Record):
    name: str
    prompts: int
    tokens: int
    tok_s: float
    standard_error_tok_s: float
    ttft_s: float
    acceptance: float | None = None
    tokens_per_step: float | None = None
    predicted_tok_s: float | None = None


class Chat(Section):
    workloads: list[ChatWorkload] = []


class Miss(Record):
    """A miss is a task that the server got wrong. Tasks are numbered from 1."""

    task: int
    wanted: str
    got: str


class Score(Record):
    """A score is the result of one group of tasks. `capped` counts the answers that hit the output cap."""

    name: str
    tasks_sha256: str
    asked: PositiveInt
    right: int
    capped: int
    errors: int
    misses: list[Miss] = []

    @property
    def accuracy(self) -> float:
        return self.right / self.asked

    @property
    def standard_error(self) -> float:
        """Return the binomial standard error, with a hit and a miss added so that a full score's is not zero."""
        share = (self.right + 1) / (self.asked + 2)
        return float((share * (1 - share) / (self.asked + 2)) ** 0.5)


class Correctness(Section):
    concurrency: int = 0
    max_tokens: int = 0
    scores: list[Score] = []


class Statistics(Record):
    """These statistics summarise one quality figure over the repeated runs."""

    mean: float
    sd: float
    min: float
    max: float


class Quality(Section):
    reference_sha256: str = ""
    reference_model: str = ""
    positions: int = 0
    runs: int = 0
    kl_top_k: int = 0
    figures: dict[Literal["top1_agreement", "nll", "nll_ratio", "kl"], Statistics] = {}


class CardRecord(Record):
    host: str
    gpu: int
    hottest_celsius: float | None = None
    mean_w: float | None = None
    peak_w: float | None = None
    cap_w: float | None = None
    slowdowns: list[str] | None = None
    """This is None if the card does not report its slowdown flags."""


class Thermals(Section):
    samples: int = 0
    during: list[str] = []
    hottest_celsius: float | None = None
    mean_w: float | None = None
    peak_w: float | None = None
    cards: list[CardRecord] = []


SECTIONS: dict[str, type[Section]] = {
    kind.__name__.lower(): kind for kind in (Provenance, Decode, Prefill, Chat, Correctness, Quality, Thermals)
}
