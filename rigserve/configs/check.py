"""Check a Serve config offline. `serve deploy` exits 0 on any arguments, and fails minutes later on the cluster."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError, field_validator, model_validator

from rigserve.common.errors import PlacementError, UnknownModelError, UserError
from rigserve.common.invalid import InvalidValue
from rigserve.common.yaml_file import load_yaml
from rigserve.configs.write import HOSTS_FOLDER, IMPORT_PATH
from rigserve.models import is_preset, read_shape
from rigserve.placement import planner
from rigserve.placement.cost.deployed import pipeline_of
from rigserve.placement.hardware.assign import assign, replicas_that_fit
from rigserve.placement.hardware.rig import Rig, load_rig
from rigserve.placement.launch.passed_args import (
    check_args_for_exl3,
    check_stored_args,
    fixed_by_stored_args,
    memory_warnings,
)
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.options import PlanOptions
from rigserve.placement.plan import Assignment, FileSection, Plan
from rigserve.serve_apps.protocol.service import Model, RouterSettings, Service, is_loopback
from rigserve.serve_apps.router.requests.keys import KEYS_VARIABLE, key_file_warnings, load_key_file
from rigserve.serve_apps.router.server.tls import Certificate


class _Application(FileSection):
    """Unknown keys are refused, because Serve would ignore them. Serve's keys that we do not check are typed `Any`."""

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


class _ServeConfig(FileSection):
    applications: tuple[_Application, ...] = Field(min_length=1)
    proxy_location: Literal["HeadOnly", "EveryNode", "Disabled"] = "EveryNode"
    http_options: Any = None
    grpc_options: Any = None
    controller_options: Any = None
    logging_config: Any = None
    tracing_config: Any = None
    target_capacity: Any = None
    config_id: Any = None

    @model_validator(mode="before")
    @classmethod
    def _not_for_ray_up(cls, data: Any) -> Any:
        if isinstance(data, dict) and "provider" in data:
            raise ValueError("this is a file for `ray up`; --check takes the one for `serve deploy`")
        return data


def check_config(path: Path, rig_file: Path | None, model: str | None) -> list[str]:
    """Raise `UserError` at the first mistake. Return a note on each thing that is risky or could not be checked."""
    config, notes = load_yaml(path, _ServeConfig), []
    if rig_file is None and (beside := path.parent / HOSTS_FOLDER / "rig.yaml").is_file():
        rig_file = beside
    rig = load_rig(rig_file) if rig_file else None
    if len({application.args.router.port for application in config.applications}) < len(config.applications):
        raise UserError(f"{path}: two applications have one `router.port`; one router serves several as `more_models`")
    for application in config.applications:
        service = application.args
        try:
            notes += _check_router(service.router, config)
            for index, each in enumerate(service.models):
                notes += _check_model(each, rig, model if index == 0 else None, "; give --model" * (index == 0))
            if rig and service.more_models:
                _check_together(service, rig)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
    if rig is None:
        notes.append("Cards and memory were not checked; give the rig file too.")
    return notes


def _check_router(router: RouterSettings, config: _ServeConfig) -> list[str]:
    if config.proxy_location != "Disabled":
        raise UserError("the router has a port of its own, so set `proxy_location: Disabled`")
    notes = []
    if router.tls_cert and router.tls_key:
        if all(Path(name).expanduser().exists() for name in (router.tls_cert, router.tls_key)):
            Certificate(router.tls_cert, router.tls_key)
        else:
            notes.append("The TLS certificate and key were not checked, as they are not here. The head needs them.")
    if router.key_file:
        if (path := Path(router.key_file).expanduser()).exists():
            notes += key_file_warnings(path, load_key_file(path))
        else:
            notes.append(f"The key file was not checked, as {router.key_file} is not here. The head needs it.")
    elif not is_loopback(router.host):
        outcome = "is open to anyone" if router.allow_no_keys else "will not start"
        notes.append(f"The API is on {router.host} with no key file. If the head lacks {KEYS_VARIABLE}, it {outcome}.")
    return notes


def _check_together(service: Service, rig: Rig) -> None:
    """Check that the rig holds the minimum replicas of all the models at once."""
    free = {host.name: set(range(host.gpu_count)) for host in rig.hosts}
    for model in service.models:
        for _ in range(model.replicas.min):
            try:
                placements = assign(model.layout, rig.hosts, free).placements
            except PlacementError as error:
                raise UserError(f"{model.served_name} does not fit beside the models before it: {error}") from None
            for placement in placements:
                free[placement.host] -= set(placement.gpus)


def _check_model(model: Model, rig: Rig | None, given: str | None, hint: str) -> list[str]:
    """Check one model, and return notes. `given` is the value of --model, and `hint` tells the user to pass it."""
    here = (each for each in (model.model, *model.model_paths.values()) if Path(each, "config.json").is_file())
    known = given or next(here, None)
    guess = model.served_name if not known and is_preset(model.served_name) else None
    shape, unchecked = None, f"{model.served_name} is not here{hint}"
    try:
        shape = read_shape(source) if (source := known or guess) else None
    except UnknownModelError as error:
        unchecked = str(error)
    try:
        _check_layout(model, rig, shape)
    except ValidationError as invalid:
        value = InvalidValue(invalid)
        raise UserError(f"layout.{value.key} {value.problem}") from None
    except UserError as error:
        doubt = f". This takes the model to be the preset {guess}, by its served_name{hint} if it is not"
        raise UserError(f"{error}{doubt if guess and hint else ''}") from None
    notes = [*check_stored_args(model.vllm_args, model.layout), *memory_warnings(model.vllm_args)]
    if shape is None:
        notes.append(f"Layers and memory were not checked, as {unchecked}.")
    return notes


def _check_layout(model: Model, rig: Rig | None, shape: ModelShape | None) -> None:
    fixed = fixed_by_stored_args(model.vllm_args)
    layout = model.layout.model_copy(
        update={"max_batched_tokens": fixed.max_batched_tokens or model.layout.max_batched_tokens}
    )
    if shape and layout.family not in (None, shape.family.NAME):
        raise UserError(f"the layout is for the family {layout.family!r}, and the model is of {shape.family.NAME!r}")
    if shape and shape.exl3:
        check_args_for_exl3(model.vllm_args)
    if shape and sum(layout.split) != shape.layers:
        raise UserError(f"the stages hold {sum(layout.split)} layers, and the model has {shape.layers}")
    if rig is None:
        return
    if unknown := set(model.model_paths) - {host.name for host in rig.hosts}:
        raise UserError(f"model_paths names {min(unknown)!r}, which is not a host of the rig")
    placements = assign(layout, rig.hosts).placements
    if (fit := replicas_that_fit(layout, rig.hosts)) < model.replicas.min:
        raise UserError(f"replicas.min is {model.replicas.min}, and the rig holds {fit}")
    if shape:
        caches, kernels = {stage.kv_cache for stage in layout.stages}, {stage.kernels for stage in layout.stages}
        options = PlanOptions(
            tp=layout.tp,
            layers=layout.split,
            hosts=tuple(placement.host for placement in placements),
            kv_cache=caches.pop() if len(caches) == 1 else "fp8",  # The 8-bit caches can mix, at one size.
            kernels=kernels.pop() if len(kernels) == 1 else None,
            dcp=layout.dcp,
            mtp=layout.mtp,
            drafter=layout.drafter,
            draft_weights=layout.draft_weights,
            pipespec=layout.pipespec,
            context=layout.context,
            max_seqs=layout.max_seqs,
            max_batched_tokens=layout.max_batched_tokens,
            kv_bytes=fixed.kv_bytes,
            kv_pages=fixed.kv_pages,
        )
        planner.plan(rig, shape, options)
        # The planner never mixes kernels, so it has left out the buffers that a stage on vLLM's own kernels needs.
        pipeline = pipeline_of(Plan(layout=layout, assignment=Assignment(placements=placements)), rig, shape)
        if pipeline and (pool := pipeline.pool_tokens(layout.context)) < layout.context:
            raise UserError(f"the KV cache would hold {pool:,} tokens, and the context is {layout.context:,}")
