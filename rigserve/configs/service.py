"""Plan a model for a rig, and build the settings that its Serve config holds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rigserve.common.errors import UserError
from rigserve.models import is_preset, read_config
from rigserve.placement import planner
from rigserve.placement.cost.proposal import Proposal
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.launch.passed_args import check_args_for_exl3, memory_warnings, options_for_vllm_args
from rigserve.placement.models.identity import Identity
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.options import PlanOptions
from rigserve.placement.replanner import chosen_in
from rigserve.serve_apps.protocol.service import Replicas, Service


class Planned(NamedTuple):
    service: Service
    proposal: Proposal
    replicas: int
    """The plan is for this many replicas."""

    @property
    def notes(self) -> list[str]:
        notes = list(memory_warnings(self.service.vllm_args))
        planned, paths = self.service.checkpoint, {self.service.model, *self.service.model_paths.values()}
        if planned and planned.name and (folders := sorted(paths - {planned.name})):
            notes.append(
                f"See that {', '.join(folders)} holds {planned.name}. Unless `checkpoint fetch` filled it, a replica "
                "cannot tell another model of the same sizes from it; for that, give --model the checkpoint's folder."
            )
        if self.replicas < self.service.replicas.max:
            notes.append(
                f"This plan is for {self.replicas} replica(s), since the rig holds no more until other hosts join."
            )
        return notes


def replica_range(least: int, most: int | None) -> Replicas:
    if (most or least) < least:
        raise UserError("--max-replicas is below --min-replicas")
    return Replicas(min=least, max=most or least)


def plan_service(
    rig: Rig, shape: ModelShape, options: PlanOptions, replicas: Replicas, vllm_args: Sequence[str], **settings: Any
) -> Planned:
    """`settings` are the Service's fields that do not follow from the plan."""
    options = options_for_vllm_args(vllm_args, options)
    if shape.exl3:
        check_args_for_exl3(vllm_args)
    # Hosts may join later, so the rig need hold only the minimum.
    room = planner.most_replicas(rig, shape, options, replicas.max) if replicas.max > replicas.min else 0
    options = options.model_copy(update={"replicas": max(room, replicas.min)})
    proposal = planner.plan(rig, shape, options)
    service = Service(
        layout=proposal.plan.layout,
        rdma=rig.network.rdma,
        network_gbit_s=rig.network.gbit_s,
        vllm_args=tuple(vllm_args),
        replicas=replicas,
        chosen=chosen_in(options),
        optimize=options.optimize,
        **settings,
    )
    return Planned(service, proposal, options.replicas)


def _local_folder(model: str) -> Path | None:
    folder = Path(model).expanduser()
    return (folder.parent if folder.is_file() else folder).absolute() if folder.exists() else None


def default_path(model: str) -> str:
    """Return what a host loads for a folder or a Hugging Face id, unless it has a `model_path`."""
    return str(_local_folder(model) or model)


def planned_identity(model: str) -> Identity:
    folder = _local_folder(model)
    if folder:
        return Identity.of_folder(folder)
    return Identity.of_config(read_config(model)).model_copy(update={"name": model})


def model_paths(rig: Rig, model: str, is_fetched: bool = False) -> dict[str, Any]:
    """Return the settings `model`, which a host that joins later loads, and `model_paths`, for hosts that differ."""
    paths = {host.name: host.model_path for host in rig.hosts if host.model_path}
    if is_fetched or is_preset(model):
        if lacking := [host.name for host in rig.hosts if host.name not in paths]:
            why = "is fetched into a folder" if is_fetched else "is a preset, with no weights"
            raise UserError(f"{model} {why}; give host {lacking[0]} a `model_path` in the rig file")
        default = paths[rig.hosts[0].name]
    else:
        default = default_path(model)
    return {"model": default, "model_paths": {name: path for name, path in paths.items() if path != default}}
