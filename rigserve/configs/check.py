"""Check a Serve config offline. `serve deploy` exits 0 on any arguments, and fails minutes later on the cluster."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from placement import planner
from placement.assign import assign, replicas_that_fit
from placement.errors import UserError
from placement.model import ModelShape
from placement.options import PlanOptions
from placement.plan import Frozen
from placement.rig import Rig, load_rig
from placement.yaml_file import check_keys, load_yaml
from rigserve.configs.write import HOSTS_FOLDER, IMPORT_PATH
from rigserve.models import is_preset, read_shape
from serve_apps.service import Service


class _Section(Frozen):
    """Serve ignores a key that it does not know. Its own keys that we do not write are left to it, as `Any`."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if isinstance(data, dict) and "provider" in data:
            raise ValueError("this is a file for `ray up`; --check takes the one for `serve deploy`")
        return check_keys(data, cls)


class _Http(_Section):
    host: str = "0.0.0.0"
    port: int = Field(8000, ge=1, le=65535)
    root_path: Any = None
    request_timeout_s: Any = None
    keep_alive_timeout_s: Any = None
    ssl_keyfile: Any = None
    ssl_certfile: Any = None
    ssl_keyfile_password: Any = None
    ssl_ca_certs: Any = None


class _Application(_Section):
    import_path: str
    args: Service
    name: Any = None
    route_prefix: Any = None
    runtime_env: Any = None
    deployments: Any = None
    logging_config: Any = None

    @field_validator("import_path")
    @classmethod
    def _ours(cls, path: str) -> str:
        if path != IMPORT_PATH:
            raise ValueError(f"should be {IMPORT_PATH}")
        return path


class _ServeConfig(_Section):
    applications: tuple[_Application, ...] = Field(min_length=1)
    proxy_location: Literal["HeadOnly", "EveryNode", "Disabled"] = "EveryNode"
    http_options: _Http = _Http()
    grpc_options: Any = None
    controller_options: Any = None
    logging_config: Any = None
    tracing_config: Any = None
    target_capacity: Any = None
    config_id: Any = None


def check_config(path: Path, rig_file: Path | None, model: str | None) -> list[str]:
    """Raises `UserError` at the first mistake. Returns a note on each thing that could not be checked, or is risky."""
    config, notes = load_yaml(path, _ServeConfig), []
    if config.http_options.host not in ("127.0.0.1", "localhost", "::1"):
        notes.append(f"The API will listen on {config.http_options.host}, and it checks no keys.")
    if rig_file is None and (beside := path.parent / HOSTS_FOLDER / "rig.yaml").is_file():
        rig_file = beside
    rig = load_rig(rig_file) if rig_file else None
    for application in config.applications:
        shape = read_shape(model) if model else _shape_at_hand(application.args)
        try:
            _check_service(application.args, rig, shape)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        if shape is None:
            notes.append("Layers and memory were not checked, as the model is not here; give --model.")
    if rig is None:
        notes.append("Cards and memory were not checked; give the rig file too.")
    return notes


def _shape_at_hand(service: Service) -> ModelShape | None:
    for model in (service.model, *service.model_paths.values()):
        if Path(model, "config.json").is_file():
            return read_shape(model)
    return read_shape(service.served_name) if is_preset(service.served_name) else None


def _check_service(service: Service, rig: Rig | None, shape: ModelShape | None) -> None:
    layout = service.layout
    if shape and sum(layout.split) != shape.layers:
        raise UserError(f"the stages hold {sum(layout.split)} layers, and the model has {shape.layers}")
    if rig is None:
        return
    if strangers := set(service.model_paths) - {host.name for host in rig.hosts}:
        raise UserError(f"model_paths names {min(strangers)!r}, which is not a host of the rig")
    seats = assign(layout, rig.hosts).seats
    if (fit := replicas_that_fit(layout, rig.hosts)) < service.replicas.min:
        raise UserError(f"replicas.min is {service.replicas.min}, and the rig holds {fit}")
    if shape:
        caches, kernels = {stage.kv_cache for stage in layout.stages}, {stage.kernels for stage in layout.stages}
        options = PlanOptions(
            tp=layout.tp,
            layers=layout.split,
            hosts=tuple(seat.host for seat in seats),
            kv_cache=caches.pop() if len(caches) == 1 else "fp8",  # The two that can mix have one size.
            kernels=kernels.pop() if len(kernels) == 1 else None,
            mtp=layout.mtp,
            context=layout.context,
            max_seqs=layout.max_seqs,
        )
        planner.plan(rig, shape, options)
