"""Write the one file of a run that an owner may send us. It is built only from fields that cannot identify a rig."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError

from rigserve import __version__
from rigserve.common.errors import UserError
from rigserve.placement.cost.calibration import Measurement
from rigserve.placement.cost.deployed import Deployed
from rigserve.placement.hardware.cards import CATALOGUE
from rigserve.placement.models.config import shape_from_config
from rigserve.validate.calibrate import measured_speeds
from rigserve.validate.folder import RunFolder, read_stored, write_atomically
from rigserve.validate.results import VERSION, Provenance, Record

_VERSION_NUMBER = re.compile(r"\d+(\.\d+){0,2}")
_MOST_KEYS = 200


class SharedFigure(Record):
    kind: Literal["pool", "decode", "streams", "prefill"]
    size: PositiveInt
    measured: PositiveFloat
    tokens_per_step: float | None = None
    predicted: float | None = None

    @property
    def measurement(self) -> Measurement:
        return Measurement(self.kind, self.size, self.measured, self.tokens_per_step)


class SharedRun(Record):
    """Owners keep and send these files, so a field may be added with a default, but never changed."""

    version: int = VERSION
    rigserve: str = __version__
    software: dict[str, list[str]] = Field(default_factory=dict)
    deployed: Deployed
    figures: list[SharedFigure] = Field(max_length=1000)


def read_shared(path: Path) -> SharedRun:
    return read_stored(path, SharedRun, "a file from `rigserve validate --share`")


def shared_plan(run: RunFolder) -> Deployed:
    try:
        return _anonymous(Deployed.model_validate(run.get(Provenance).deployed))
    except ValidationError:
        raise UserError(
            "--share needs the plan, which only a rigserve router gives, in the section `provenance`"
        ) from None


def write_shared(run: RunFolder, path: Path) -> None:
    provenance, deployed = run.get(Provenance), shared_plan(run)
    pipeline = deployed.pipeline()
    pool = Measurement("pool", deployed.plan.layout.context, deployed.kv_pool_tokens)
    figures = [
        SharedFigure(
            kind=each.kind,
            size=each.size,
            measured=each.value,
            tokens_per_step=each.tokens_per_step,
            predicted=round(each.predict(pipeline), 1) if pipeline else None,
        )
        for each in (pool, *measured_speeds(run))
    ]
    software = {}
    for name in ("vllm", "torch", "triton", "driver"):
        texts = ((host.versions | {"driver": host.driver or ""}).get(name, "") for host in provenance.hosts)
        software[name] = sorted({match[0] for text in texts if (match := _VERSION_NUMBER.match(text))})
    write_atomically(
        path, SharedRun(software=software, deployed=deployed, figures=figures).model_dump_json(indent=1) + "\n"
    )


def _anonymous(deployed: Deployed) -> Deployed:
    """Number the hosts, and any card types that the owner has named, and cut the config down to the model's shape."""
    bare = Deployed.of(deployed.plan, deployed.rig, {}, deployed.kv_pool_tokens).model_dump(mode="json")
    hosts = {host.name: f"host{number}" for number, host in enumerate(deployed.rig.hosts, 1)}
    own = dict.fromkeys(name for host in deployed.rig.hosts for name in host.gpu_types if name not in CATALOGUE)
    cards = {name: f"card{number}" for number, name in enumerate(own, 1)}
    for host in bare["rig"]["hosts"]:
        host["name"] = hosts[host["name"]]
        for card in host["gpu"] if isinstance(host["gpu"], list) else [host["gpu"]]:
            if isinstance(card, dict):
                card["name"] = cards.get(card["name"], card["name"])
    for stage, placement in zip(bare["plan"]["layout"]["stages"], bare["plan"]["assignment"]["seats"], strict=True):
        placement["host"] = hosts[placement["host"]]
        stage |= {"gpu": cards.get(stage["gpu"], stage["gpu"]), "host": stage["host"] and placement["host"]}
    return Deployed.model_validate(bare | {"config": _only_the_shape(deployed.config)})


def _only_the_shape(config: dict[str, Any]) -> dict[str, Any]:
    """Drop each key on which the model's shape does not depend. Quantisers leave paths and names in a config."""

    def shape_of(trial: dict[str, Any]) -> object:
        try:
            shape = shape_from_config(trial)
        except UserError:
            return None
        return replace(shape, family=shape.family.model_copy(update={"quantization_config": None}))

    def prune(part: dict[str, Any]) -> None:
        for key in list(part) if len(part) <= _MOST_KEYS else ():
            value = part.pop(key)
            if shape_of(config) != wanted:
                part[key] = value
                if isinstance(value, dict):
                    prune(value)

    if (wanted := shape_of(config)) is None:
        raise UserError("the planner does not know this model, so its run cannot be shared")
    prune(config)
    return config
