"""Reads a command line as vLLM's FlexibleArgumentParser would, without importing vLLM."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from rigserve.common.errors import UserError

_SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-dpl": "--data-parallel-size-local",
    "-dpb": "--data-parallel-backend",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpe": "--data-parallel-external-lb",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-ep": "--enable-expert-parallel",
    "-sc": "--speculative-config",
    "-q": "--quantization",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-h": "--help",
}
_NOT_ABBREVIATIONS = ("-dc",)
"""These are flags of their own, though they begin like one that is looked for."""
_MULTIPLIERS = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class Argument(NamedTuple):
    flag: str
    """This is the flag's full name."""
    typed: str
    """This is the flag as the user wrote it, but with dashes for underscores and without dotted keys."""
    keys: str
    """These follow a dot after the flag, and lead into its JSON."""
    value: str

    @property
    def abbreviated(self) -> bool:
        return self.typed != self.flag and self.typed not in _SHORT_FLAGS

    @property
    def name(self) -> str:
        """Return the flag for a message, with the full name if the user gave another."""
        return self.typed if self.typed == self.flag else f"{self.typed} ({self.flag})"

    @property
    def fields(self) -> dict[str, Any]:
        """Return the fields that a JSON or a dotted flag sets."""
        value: Any = self.value
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
        return {self.keys: value} if self.keys else value if isinstance(value, dict) else {}

    @property
    def number(self) -> int:
        """Return a value such as `4096`, `4K` or `1.5g`, or raise UserError."""
        if match := re.fullmatch(r"(\d{1,15}(?:\.\d{1,15})?)([kmgt])|(\d{1,15})([KMGT]?)", self.value.strip()):
            digits, suffix = match[1] or match[3], match[2] or match[4]
            if number := int(float(digits) * _MULTIPLIERS.get(suffix, 1)):
                return number
        raise UserError(f"vLLM's {self.name} takes a whole number above 0, not {self.value[:40]!r}")


def _full_name(typed: str, flags: Collection[str]) -> str | None:
    """Return the flag that `typed` names or abbreviates. vLLM refuses an abbreviation that has several meanings."""
    if typed in ("-", "--", *_NOT_ABBREVIATIONS):
        return None
    names = {flag: flag for flag in flags} if typed.startswith("--") else _SHORT_FLAGS
    longer = (flag for name, flag in names.items() if name.startswith(typed))
    # A flag of one letter may be joined to its value.
    return names.get(typed) or next(longer, None) or names.get(typed[:2])


def find_arguments(args: Sequence[str], flags: Collection[str]) -> list[Argument]:
    """Return each use of one of `flags`, in order, however it is spelled."""
    found = []
    for arg, following in zip(args, [*args[1:], ""], strict=False):
        if arg.startswith("-"):
            name, equals, value = arg.partition("=")
            typed, _, keys = name.partition(".")
            typed = typed.replace("_", "-")
            if (flag := _full_name(typed, flags)) and flag in flags:
                found.append(Argument(flag, typed, keys, value if equals else following))
    return found
