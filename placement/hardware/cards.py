"""Defines what the planner knows of a card type, and lists known types. docs/rig-files.md gives the sources."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_serializer, model_validator

from rigserve.common.yaml_file import check_keys, suggest
from rigserve.placement.plan import Frozen

CPU = "cpu"
"""The card type of the CPU engine's logical GPUs."""

_LANE_GB_S = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}


def _label(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?", value):
        raise ValueError(
            f"{value[:80]!r} is not a valid name: use 1 to 63 letters, digits, '-', '_' and '.', "
            "starting and ending with a letter or digit"
        )
    return value


def to_label(text: str) -> str:
    """Return the valid name that is nearest to `text`."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text)[:63].strip("-_.")


def _pcie(value: Any) -> str:
    match = re.fullmatch(r"(?:pcie)?(?:gen)?([1-6])(?:\.0)?x(1|2|4|8|16)", re.sub(r"[\s_-]", "", str(value).lower()))
    if not match:
        raise ValueError(f"{str(value)[:40]!r} is not a PCIe link; write the generation and the lanes, like gen4x16")
    return f"gen{match[1]}x{match[2]}"


Label = Annotated[str, AfterValidator(_label)]
Pcie = Annotated[str, BeforeValidator(_pcie)]


def pcie_gb_s(pcie: str) -> float:
    """Return the line rate of a link such as `gen4x16`, in one direction."""
    return _LANE_GB_S[int(pcie[3])] * int(pcie[5:])


def _entry(*values: object) -> dict[str, Any]:
    return dict(zip(("memory_mib", "sm", "bandwidth_gb_s", "tflops", "power_w", "pcie"), values, strict=True))


CATALOGUE: dict[str, dict[str, Any]] = {
    "cmp-170hx": _entry(64_910, 80, 1769, 187, 250, "gen2x16"),
    "cmp-170hx-74sm": _entry(64_910, 80, 1769, 198, 250, "gen2x16"),
    "cmp-170hx-40gb": _entry(40_483, 80, 1390, 187, 250, "gen2x16"),
    "rtx-pro-6000": _entry(97_251, 120, 1792, 504, 390, "gen5x16"),
    "rtx-3090": _entry(24_100, 86, 936, 71, 350, "gen4x16"),
    "rtx-4090": _entry(24_100, 89, 1010, 165, 450, "gen4x16"),
    "rtx-5090": _entry(32_100, 120, 1790, 210, 575, "gen5x16"),
    "a100": _entry(81_000, 80, 2040, 312, 400, "gen4x16"),
    "a100-pcie": _entry(81_000, 80, 1940, 312, 300, "gen4x16"),
    "a100-40gb": _entry(40_300, 80, 1560, 312, 250, "gen4x16"),
    "h100": _entry(81_000, 90, 3360, 989, 700, "gen5x16"),
    "h100-pcie": _entry(81_000, 90, 2040, 756, 350, "gen5x16"),
    "h200": _entry(143_100, 90, 4890, 989, 700, "gen5x16"),
    CPU: {"memory_mib": 0, "sm": 0},
}


def _catalogue_name(name: str) -> str:
    """Return the catalogue's spelling of a name, if it has one: `RTX 4090` and `rtx4090` both mean `rtx-4090`."""
    squashed = re.sub(r"nvidia|geforce|[\s_-]", "", name.lower())
    return next((known for known in CATALOGUE if known.replace("-", "") == squashed), name)


class GpuSpec(Frozen):
    """A card type. A name from the catalogue is enough, and fills in every field that a spec leaves out."""

    name: Label
    memory_mib: int = Field(ge=0, le=2**22)
    """What CUDA can use: nvidia-smi's total less its reserved memory."""
    sm: int = Field(ge=0, le=999)
    """Compute capability, 86 for 8.6."""
    bandwidth_gb_s: float | None = Field(None, ge=1, le=1e6)
    tflops: float | None = Field(None, ge=1, le=1e6)
    """The rate of dense BF16 matrix products."""
    power_w: float | None = Field(None, ge=1, le=1e4)
    """The draw at full load. A lower cap slows prefill."""
    pcie: Pcie = "gen4x16"

    @model_validator(mode="before")
    @classmethod
    def _from_catalogue(cls, value: Any) -> Any:
        spec = check_keys({"name": value} if isinstance(value, str) else value, cls)
        if not isinstance(spec, dict) or not isinstance(spec.get("name"), str):
            return spec
        name = _catalogue_name(spec["name"])
        if name not in CATALOGUE and not {"memory_mib", "sm"} <= spec.keys():
            raise ValueError(
                f"unknown card {name[:80]!r}; {suggest(name, CATALOGUE)} "
                "(any other card needs a spec: {name, memory_mib, sm, bandwidth_gb_s, tflops})"
            )
        return CATALOGUE.get(name, {}) | spec | {"name": name}

    @model_validator(mode="after")
    def _plausible(self) -> "GpuSpec":
        if self.name != CPU and self.memory_mib < 1024:
            raise ValueError(f"memory_mib is {self.memory_mib}; it is in MiB, so a 24 GB card has about 24100")
        if self.name != CPU and self.sm < 30:
            raise ValueError(f"sm is {self.sm}; write compute capability 8.6 as 86")
        return self

    @model_serializer
    def _shortest(self) -> str | dict[str, Any]:
        known = {field: info.default for field, info in GpuSpec.model_fields.items()} | CATALOGUE.get(self.name, {})
        spec = {field: value for field, value in self if value != known[field]}
        return self.name if len(spec) == 1 else spec

    @property
    def has_speed(self) -> bool:
        return self.bandwidth_gb_s is not None and self.tflops is not None
