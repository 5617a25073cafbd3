"""The `args` of a Serve config. Users store these, so a field may be added with a default but never renamed."""

from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from placement.errors import UserError
from placement.launch import check_vllm_args
from placement.plan import Frozen, Layout


class Replicas(Frozen):
    min: PositiveInt = 1
    max: PositiveInt = 1
    """The hardware caps it further."""
    # A load takes many minutes, so a replica is added only for lasting demand, and then kept through lulls.
    upscale_delay_s: float = Field(120, ge=0)
    downscale_delay_s: float = Field(1800, ge=0)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self


class Service(Frozen):
    version: int = Field(1, ge=1, le=1)
    served_name: str = Field(min_length=1)
    model: str = Field(min_length=1)
    """A folder or a Hugging Face id, for every host that `model_paths` does not name."""
    model_paths: dict[str, str] = Field(default_factory=dict)
    layout: Layout
    rdma: bool = False
    vllm_args: tuple[str, ...] = ()
    replicas: Replicas = Replicas()
    start_deadline_s: PositiveFloat = 7200
    """From claimed cards to a working API. The slowest published load, over NFS, took 77 minutes."""
    drain_s: PositiveFloat = 900
    """How long a stopping replica may finish its requests."""

    @field_validator("vllm_args")
    @classmethod
    def _leave_the_plan_alone(cls, args: tuple[str, ...]) -> tuple[str, ...]:
        try:
            check_vllm_args(args)
        except UserError as error:
            raise ValueError(str(error)) from None
        return args

    def model_on(self, host: str) -> str:
        return self.model_paths.get(host, self.model)
