"""Write the deploy folder again without losing the owner's edits.

A hidden sub-folder keeps each YAML file as it was last generated. What differs from that is the owner's, and is kept.
"""

import difflib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, RootModel, ValidationError

from rigserve.common.errors import UserError
from rigserve.common.files import parse_json, read_bytes, refuse_later_version, write_keeping_old
from rigserve.common.invalid import InvalidValue
from rigserve.common.yaml_file import MAX_BYTES, dump_yaml, load_yaml, read_yaml_text

GENERATED = ".generated"
VERSION = 1

_ABSENT: Any = object()
_NAMED_BY = ("address", "name")


class Memory(BaseModel):
    """Holds what the last run was told. Users store this, so a field may be added with a default but never renamed."""

    version: int = VERSION
    options: dict[str, Any] = {}
    commits: dict[str, str] = {}
    """This maps each source as it was named to the same at its commit, so that a later run does not move it."""

    @classmethod
    def load(cls, folder: Path) -> "Memory":
        if not (path := folder / GENERATED / "init.json").exists():
            return cls()
        refuse_later_version(data := parse_json(read_bytes(path, MAX_BYTES), path), VERSION, path)
        try:
            return cls.model_validate(data)
        except ValidationError as invalid:
            raise UserError(
                f"{path} is damaged at {InvalidValue(invalid)}; delete it, and give the options again"
            ) from None

    def save(self, folder: Path) -> None:
        write_keeping_old(
            folder / GENERATED / "init.json", json.dumps(dict(self), indent=2, default=str).encode(), False
        )


def _by_name(items: Any) -> dict[str, Any] | None:
    """Index a list of hosts or applications, or return None for any other value."""
    for key in _NAMED_BY if isinstance(items, list) else ():
        named = {str(item[key]): item for item in items if isinstance(item, dict) and key in item}
        if named and len(named) == len(items):
            return named
    return None


def merged(old: Any, own: Any, new: Any, path: str, kept: list[str]) -> Any:
    """Merge the generated value `new` with the owner's `own`, which came from `old`. `kept` collects their edits."""
    if own in (old, new):
        return new
    if (own_items := _by_name(own)) and (new_items := _by_name(new)):
        return list(merged(_by_name(old) or {}, own_items, new_items, path, kept).values())
    if not (isinstance(own, dict) and isinstance(new, dict)):
        kept.append(path)
        return own
    old = old if isinstance(old, dict) else {}
    values = {}
    for key in new | own:
        before, edited, after = (each.get(key, _ABSENT) for each in (old, own, new))
        values[key] = merged(before, edited, after, f"{path}.{key}".lstrip("."), kept)
    return {key: value for key, value in values.items() if value is not _ABSENT}


class DeployFolder:
    """Collects the files, so that nothing is written until all of them have been made."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: dict[Path, bytes] = {}
        self._generated: dict[Path, bytes] = {}
        self.kept: dict[str, list[str]] = {}

    def merge(self, name: str, text: str, own: Any = None) -> str:
        """Stage a YAML file with the owner's edits, and return its text. `own` is the file's data, if it is known."""
        path, base = self.path / name, self.path / GENERATED / name
        self._generated[base] = text.encode()
        if path.exists():
            own = _data(path) if own is None else own
            old, new = _data(base) if base.exists() else {}, yaml.safe_load(text)
            result = merged(old, own, new, "", self.kept.setdefault(name, []))
            if result == own:
                return read_yaml_text(path)
            if result != new:
                text = "".join(line for line in text.splitlines(True) if line.startswith("#")) + dump_yaml(result)
        self._files[path] = text.encode()
        return text

    def is_unchanged(self, name: str) -> bool:
        return self.path / name not in self._files

    def add(self, path: Path, data: bytes) -> None:
        self._files[path] = data

    def changes(self) -> Iterator[str]:
        """Yield the lines that say what `write` will change in the YAML files, and which edits it keeps."""
        for path, data in self._files.items():
            if path.parent == self.path and path.suffix == ".yaml" and path.exists():
                texts = read_yaml_text(path).splitlines(), data.decode().splitlines()
                yield from difflib.unified_diff(*texts, f"{path}.old", str(path), n=1, lineterm="")
        yield from (f"Kept your edits in {name}: {', '.join(keys)}" for name, keys in self.kept.items() if keys)

    def write(self) -> None:
        for path, data in self._files.items():
            write_keeping_old(path, data, keep=path.parent == self.path)
        for path, data in self._generated.items():
            write_keeping_old(path, data, keep=False)


def _data(path: Path) -> Any:
    load_yaml(path, RootModel[dict[str, Any]])  # This names the line of a mistake, and limits the file's size.
    return yaml.safe_load(read_yaml_text(path))
