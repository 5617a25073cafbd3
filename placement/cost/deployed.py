"""Describes a running replica well enough to predict it without its rig file."""

from itertools import accumulate
from typing import Any, Self

from pydantic import BaseModel, Field, PositiveInt, model_validator

from rigserve.placement.cost.memory import EngineSettings
from rigserve.placement.cost.pipeline import Pipeline
from rigserve.placement.cost.stage_config import stage_config_for
from rigserve.placement.hardware.cards import CPU
from rigserve.placement.hardware.groups import group_of
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.models.config import shape_from_config
from rigserve.placement.models.drafter import as_served
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.options import PlanOptions
from rigserve.placement.plan import Plan

_PRIVATE: dict[str, Any] = {"address": None, "interface": None, "uuids": (), "model_path": None, "env": {}}


class Deployed(BaseModel):
    """A replica's plan, rig, model and real KV pool. `of` leaves out every address, path and UUID."""

    version: int = Field(1, ge=1, le=2)
    plan: Plan
    rig: Rig
    config: dict[str, Any]
    """The model's config.json."""
    kv_pool_tokens: PositiveInt

    @model_validator(mode="after")
    def _upgrade(self) -> Self:
        """Version 1 wrote `p2p: false` for a silent rig file too, and such a host did use its NVLink."""
        if self.version == 1:
            hosts = tuple(host.model_copy(update={"p2p": host.p2p or None}) for host in self.rig.hosts)
            self.version, self.rig = 2, self.rig.model_copy(update={"hosts": hosts})
        return self

    @classmethod
    def of(cls, plan: Plan, rig: Rig, config: dict[str, Any], kv_pool_tokens: int) -> Self:
        placements = tuple(placement.model_copy(update={"uuids": ()}) for placement in plan.assignment.placements)
        drafter = plan.layout.drafter and plan.layout.drafter.model_copy(update={"path": ""})
        layout = plan.layout.model_copy(update={"drafter": drafter})
        return cls(
            version=2,
            plan=Plan(layout=layout, assignment=plan.assignment.model_copy(update={"placements": placements})),
            rig=Rig(hosts=tuple(host.model_copy(update=_PRIVATE) for host in rig.hosts), network=rig.network),
            config={key: value for key, value in config.items() if not key.startswith("_")},
            kv_pool_tokens=kv_pool_tokens,
        )

    def pipeline(self) -> Pipeline | None:
        return pipeline_of(self.plan, self.rig, shape_from_config(self.config))


def pipeline_of(plan: Plan, rig: Rig, shape: ModelShape) -> Pipeline | None:
    """Return the plan as a Pipeline that can be predicted, or None on the CPU engine or without speed figures."""
    layout, shape = plan.layout, as_served(shape, plan.layout.stages[0].kernels, plan.layout.drafter)
    groups = tuple(group_of(rig.host(placement.host), placement.gpus) for placement in plan.assignment.placements)
    if any(group.card.name == CPU or not group.card.has_speed for group in groups):
        return None
    settings = (PlanOptions(kv_cache=s.kv_cache, kernels=s.kernels, all_reduce=s.all_reduce) for s in layout.stages)
    configs = tuple(stage_config_for(group, shape, each, False) for group, each in zip(groups, settings, strict=True))
    return Pipeline(shape, rig.network, EngineSettings.of(layout), groups, configs, (0, *accumulate(layout.split)))
