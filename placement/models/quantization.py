"""Works out how many bytes a linear layer takes under a checkpoint's quantisation block."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Format:
    bits: int
    group: int = 0
    """The number of weights that share a scale, or 0 if each row has one scale."""
    scale_bytes: float = 2

    def nbytes(self, rows: int, columns: int) -> int:
        scales = rows * columns / self.group if self.group else rows
        return round(rows * columns * self.bits / 8 + scales * self.scale_bytes)


BF16 = Format(16, scale_bytes=0)
INT8 = Format(8, 128)
INT4 = Format(4, 128)
NVFP4 = Format(4, 16, 1)
DRAFT_FORMATS = {"bf16": BF16, "int8": INT8, "nvfp4": NVFP4}


def int4_block(target: str, ignore: Iterable[str]) -> dict[str, Any]:
    """Return the quantisation block of a preset whose `target` modules are INT4 in groups of 128."""
    groups = {"int4": {"targets": [target], "weights": {"type": "int", "num_bits": 4, "group_size": 128}}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": list(ignore)}


def _modules(patterns: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for the modules that a list names, by `re:` expression, by glob, or by part of a dotted name."""

    def translate(pattern: str) -> str:
        if pattern == "Linear":
            return ""
        if pattern.startswith("re:"):
            return pattern[3:]
        return fnmatch.translate(pattern) if "*" in pattern else rf"(.*\.)?{re.escape(pattern)}(\.|$)"

    return re.compile("|".join(f"(?:{translate(pattern)})" for pattern in patterns) or "(?!)")


def _compressed_format(weights: Mapping[str, Any]) -> Format:
    bits, group = int(weights["num_bits"]), max(0, int(weights.get("group_size") or 0))
    if weights.get("type") == "float" and (bits == 4 or group == 32):  # NVFP4 and the MX formats have 8-bit scales.
        return Format(bits, group or 16, 1)
    if block := weights.get("block_structure"):
        return Format(bits, int(block[0]) * int(block[1]), 4)
    return Format(bits, group, 2 if weights.get("symmetric", True) else 2 + bits / 8)


def has_integer_activations(block: Mapping[str, Any]) -> bool:
    """Return whether integer weights multiply quantised activations, as in W8A8 and W4A8 checkpoints."""
    groups = (block.get("config_groups") or {}).values()
    return any(group.get("input_activations") and (group.get("weights") or {}).get("type") == "int" for group in groups)


class Quantization:
    """Gives each module's format under a quantisation block. A block that it cannot read raises ValueError."""

    def __init__(self, block: Mapping[str, Any]) -> None:
        try:
            self._rules = self._read(block) if block else []
            keys = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
            ignored = [name for key in keys for name in block.get(key) or ()]
            # GPTQ and AutoRound list their exceptions in their own ways.
            ignored += [f"re:{rule[2:]}" for rule in block.get("dynamic") or () if rule.startswith("-:")]
            ignored += [name for name, own in (block.get("extra_config") or {}).items() if own.get("bits") == 16]
            self._ignored = _modules(ignored)
        except (KeyError, IndexError, TypeError, AttributeError, OverflowError, re.error) as error:
            raise ValueError(f"its quantization_config is malformed ({error!r})") from None
        if any(not 1 <= form.bits <= 16 for _, form in self._rules):
            raise ValueError("its quantization_config must give 1 to 16 bits a weight")
        # Only compressed-tensors checkpoints quantise the head, and only when they do not ignore it.
        self._head = block.get("quant_method") == "compressed-tensors"

    @staticmethod
    def _read(block: Mapping[str, Any]) -> list[tuple[re.Pattern[str], Format]]:
        if groups := block.get("config_groups"):
            # A group that names its modules wins over one that takes every Linear.
            ordered = sorted(groups.values(), key=lambda group: "Linear" in group["targets"])
            return [(_modules(group["targets"]), _compressed_format(group["weights"])) for group in ordered]
        method = str(block.get("quant_algo") or block.get("quant_method")).lower()
        if "nvfp4" in method:
            form = NVFP4
        elif method.startswith("fp8"):
            rows, columns = block.get("weight_block_size") or (0, 0)
            form = Format(8, int(rows) * int(columns), 4)
        elif method in ("awq", "gptq", "auto-round"):
            bits = int(block["bits"])
            form = Format(bits, max(0, int(block.get("group_size", 128))), 2 + bits / 8)
        else:
            raise ValueError(f"the size of {method[:40]!r} weights is not known; give a folder that holds them")
        return [(_modules(["Linear"]), form)]

    def format_of(self, *names: str) -> Format:
        """Return the format of the module that the block may know by any of these names."""
        if any(map(self._ignored.match, names)) or (names == ("lm_head",) and not self._head):
            return BF16
        return next((form for targets, form in self._rules if any(map(targets.match, names))), BF16)


def method_of(block: Mapping[str, Any]) -> str:
    """Return a quantisation block's method, which is `nvfp4` for ModelOpt's NVFP4 and empty if there is none."""
    inner = block.get("quantization")
    algorithm = block.get("quant_algo") or (isinstance(inner, dict) and inner.get("quant_algo"))
    return str(algorithm or block.get("quant_method") or "").lower().replace("_", "-")[:40]
