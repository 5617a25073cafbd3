"""Write the deploy folder again without losing the owner's edits.

A hidden sub-folder keeps each YAML file as it was last generated. What differs from that is the owner's, and is kept.
"""

import difflib
import json
from collections.abc import Collection, Iterator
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

ABSENT: Any = object()
_NAMED_BY = ("address", "name")
_LAYOUT = "layout"
"""A layout's values only fit each other, so it is kept or replaced whole."""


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


def twin(item: Any, among: Any) -> Any:
    """Find the same host or application in another list. The owner may have edited its address or its name."""
    among = among if _is_named_list(among) else []
    return next((each for key in _NAMED_BY for each in among if key in item and each.get(key) == item[key]), ABSENT)


def _is_named_list(items: Any) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(each, dict) and "name" in each for each in items)


class Merge:
    """Merges generated values with the owner's. Where both have changed, the owner's stays, except under `yielding`."""

    def __init__(self, yielding: Collection[str] = ()) -> None:
        self._yielding = {*yielding, _LAYOUT}
        self.kept: list[str] = []
        self.replaced: list[str] = []

    def of(self, old: Any, own: Any, new: Any, path: str = "") -> Any:
        """Merge the generated value `new` with the owner's `own`, which came from `old`."""
        key = path.rpartition(".")[2]
        if own in (old, new):
            return new
        if key in self._yielding and (old != new or key != _LAYOUT):
            self.replaced.append(path)
            return new
        if _is_named_list(own) and _is_named_list(new):
            return list(self._of_items(old, own, new, path))
        if key == _LAYOUT or not (isinstance(own, dict) and isinstance(new, dict)):
            self.kept.append(path)
            return own
        old, values = old if isinstance(old, dict) else {}, {}
        for key in new | own:
            before, edited, after = (each.get(key, ABSENT) for each in (old, own, new))
            values[key] = self.of(before, edited, after, f"{path}.{key}".lstrip("."))
        return {key: value for key, value in values.items() if value is not ABSENT}

    def _of_items(self, old: Any, own: list[Any], new: list[Any], path: str) -> Iterator[Any]:
        """Yield the new items in their order, and then those that the owner has added."""
        for item in new:
            before = twin(item, old)
            edited = twin(item if before is ABSENT else before, own)
            if (result := self.of(before, edited, item, f"{path}.{item['name']}")) is not ABSENT:
                yield result
        for item in own:
            if twin(item, old) is ABSENT and twin(item, new) is ABSENT:
                self.kept.append(f"{path}.{item['name']}")
                yield item


class DeployFolder:
    """Collects the files, so that nothing is written until all of them have been made."""

    def __init__(self, path: Path, typed: Collection[str] = ()) -> None:
        """`typed` names the options of this run, each of which replaces an edit of the key with its name."""
        self.path, self._typed = path, set(typed) - {"hosts"}  # That option orders the stages, and is not the rig's.
        self._files: dict[Path, bytes] = {}
        self._generated: dict[Path, bytes] = {}
        self._merges: dict[str, Merge] = {}

    def merge(self, name: str, text: str, own: Any = None) -> str:
        """Stage a YAML file with the owner's edits, and return its text. `own` is the file's data, if it is known."""
        path, base = self.path / name, self.path / GENERATED / name
        self._generated[base] = text.encode()
        # A config that `init` did not write is replaced, since nothing tells its edits from its generated values.
        if path.exists() and (base.exists() or own is not None):
            own = _data(path) if own is None else own
            old, new = _data(base) if base.exists() else {}, yaml.safe_load(text)
            result = self._merges.setdefault(name, Merge(self._typed)).of(old, own, new)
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
        for name, merge in self._merges.items():
            for verb, keys in (("Kept", merge.kept), ("Replaced", merge.replaced)):
                if keys:
                    yield f"{verb} your edits in {name}: {', '.join(keys)}"

    def write(self) -> None:
        for path, data in self._files.items():
            write_keeping_old(path, data, keep=path.parent == self.path)
        for path, data in self._generated.items():
            write_keeping_old(path, data, keep=False)


def _data(path: Path) -> Any:
    load_yaml(path, RootModel[dict[str, Any]])  # This names the line of a mistake, and limits the file's size.
    return yaml.safe_load(read_yaml_text(path))
