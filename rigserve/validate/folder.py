"""Read and write a run's folder, which holds one JSON file for each section, the report and the plots."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from rigserve.common.errors import UserError, file_errors
from rigserve.common.files import parse_json, read_text, refuse_later_version, save_durably
from rigserve.common.invalid import InvalidValue
from rigserve.common.unicode import well_formed
from rigserve.validate.results import SECTIONS, VERSION, Provenance, Section

MAX_FILE_BYTES = 64 << 20
REPORT = "report.md"
PLOTS = ("decode.svg", "prefill.svg")
MARK = "<!-- Written by rigserve validate. -->"

Stored = TypeVar("Stored", bound=BaseModel)
Kind = TypeVar("Kind", bound=Section)


def exists(path: Path) -> bool:
    """Return whether `path` exists, and raise UserError if the system cannot tell."""
    with file_errors("read", path):
        return path.exists()


def read_stored(path: Path, kind: type[Stored], what: str) -> Stored:
    """Read a versioned JSON file as `kind`. An error message calls the expected content `what`."""
    data = parse_json(read_text(path, MAX_FILE_BYTES).encode(), path)
    refuse_later_version(data, VERSION, path)
    try:
        return kind.model_validate(data)
    except ValidationError as invalid:
        raise UserError(f"{path} is not {what}: {InvalidValue(invalid)}") from None


def write_atomically(path: Path, text: str) -> None:
    """Write `text` so that an interruption or a power cut leaves either the old file or the new one."""
    with file_errors("write", path):
        save_durably(path, well_formed(text), mode=0o666)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.sections: dict[str, Section] = {}
        for name, kind in SECTIONS.items():
            if exists(file := path / f"{name}.json"):
                self.sections[name] = read_stored(file, kind, "a section of a validation run")
                if self.sections[name].section != name:
                    raise UserError(f"{file} was not written by `rigserve validate`")

    @classmethod
    def finished(cls, path: Path) -> "RunFolder":
        """Open a folder that must already hold at least one section."""
        if not (folder := cls(path)).sections:
            raise UserError(f"{path} holds no validation run; give the folder that an earlier run had as `--out`")
        return folder

    def get(self, kind: type[Kind]) -> Kind:
        """Return the stored section of this kind, or an empty one if it has not been run."""
        section = self.sections.get(kind.__name__.lower())
        return section if isinstance(section, kind) else kind(status="not measured")

    def prepare(self, model: str) -> None:
        """Create the folder. Refuse one in which anything but this model's earlier results would be replaced."""
        for name in (REPORT, *PLOTS):
            if exists(file := self.path / name) and MARK not in read_text(file, MAX_FILE_BYTES):
                raise UserError(f"{file} was not written by `rigserve validate`; choose another --out")
        if others := {section.model for section in self.sections.values()} - {model}:
            raise UserError(f"{self.path} holds a run of {min(others)!r}; choose another --out")
        with file_errors("make the folder", self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        if not os.access(self.path, os.W_OK | os.X_OK):
            raise UserError(f"cannot write in {self.path}")

    def check_plan(self, now: Provenance, replaced: Collection[str]) -> None:
        """Refuse to keep sections that were measured on another plan than the server's.

        The report and calibration assume that every section belongs to the plan in `provenance.json`.
        """
        was, plan = ((each.deployed or {}).get("plan") for each in (self.get(Provenance), now))
        if "provenance" in self.sections and was != plan and self.sections.keys() - set(replaced):
            raise UserError(f"{self.path} holds a run of another plan than the server's; choose another --out")

    def save(self, section: Section) -> None:
        data = section.model_dump(mode="json")
        for gate, stored in zip(section.gates, data["gates"], strict=True):
            stored["passed"] = gate.passed
        write_atomically(self.path / f"{section.section}.json", json.dumps(data, indent=2) + "\n")
        self.sections[section.section] = section
