"""Read a YAML file into a pydantic model, and report mistakes by line.

Scalars stay text until pydantic sees them, so a host called `no` or `010` keeps its name.
"""

import difflib
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from rigserve.common.errors import UserError
from rigserve.common.files import read_text
from rigserve.common.invalid import InvalidValue

MAX_BYTES = 512 * 1024
MAX_DEPTH = 12
MAX_VALUES = 20_000
"""Values are counted after aliases are expanded."""

KeyPath = tuple[str | int, ...]
Model = TypeVar("Model", bound=BaseModel)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a hint for an unknown word. It names the nearest choice, or all choices if none is near."""
    choices = list(choices)
    near = difflib.get_close_matches(word[:80].lower(), choices, n=1)
    return f"did you mean {near[0]}?" if near else f"choose from {', '.join(choices)}"


def _error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    """Parse YAML within the depth and size limits, and record the line of each key and list item."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.lines: dict[KeyPath, int] = {}
        self._depth = self._composed = self._expanded = 0

    @staticmethod
    def _check_limits(depth: int, values: int, mark: Any) -> None:
        if depth > MAX_DEPTH:
            raise _error(f"nested deeper than the limit of {MAX_DEPTH} levels", mark)
        if values > MAX_VALUES:
            raise _error(f"more than the limit of {MAX_VALUES:,} values, aliases included", mark)

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError):  # PyYAML passes digits to `chr` and `int` unchecked.
            raise _error("an escape or a number is out of range", self.get_mark()) from None

    def compose_scalar_node(self, anchor: Any) -> Any:
        node = super().compose_scalar_node(anchor)
        # JSON escapes a rare character as two surrogates, which PyYAML does not join.
        with suppress(UnicodeError):
            node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        if re.search(r"[\0\ud800-\udfff]", node.value):
            raise _error(
                "an escape gives a null or half a character; for a backslash, use single quotes", node.start_mark
            )
        return node

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        self._composed += 1
        self._check_limits(self._depth, self._composed, self.get_mark())
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def to_python(self, node: yaml.Node, keys: KeyPath = (), depth: int = 0) -> Any:
        """Convert a node to dicts, lists and strings. Apply `<<` merges, and drop keys whose value is null."""
        self._expanded += 1
        self._check_limits(depth, self._expanded, node.start_mark)
        self.lines.setdefault(keys, node.start_mark.line + 1)
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.to_python(item, (*keys, index), depth + 1) for index, item in enumerate(node.value)]
        assert isinstance(node, yaml.MappingNode)
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _error("a key must be a plain word", key.start_mark)
            if key.value in mapping:
                raise _error(f"the key {key.value!r} is given twice; is a '-' missing?", key.start_mark)
            if node.flow_style and value.tag.endswith(":null") and not value.value:
                # Between braces, YAML reads `limit:6`, or the `000` of `200,000`, as a key with no value.
                raise _error(
                    f"{key.value!r} has no value; is a space missing after ':', or a ',' astray?", key.start_mark
                )
            self.lines[(*keys, key.value)] = key.start_mark.line + 1
            mapping[key.value] = self.to_python(value, (*keys, key.value), depth + 1)
        merged = mapping.pop("<<", [])
        for base in merged if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                raise _error("'<<' must name a mapping", node.start_mark)
            mapping = base | mapping
        return {key: value for key, value in mapping.items() if value is not None}


def _syntax_hint(line: str) -> str:
    """Return a sentence to append to a syntax error on this line, or an empty string."""
    if line.lstrip().startswith("```"):
        return ". Remove the code fences that came with the paste"
    if line.split()[:1] == ["GPU0"]:
        return ". Indent a pasted matrix by two spaces under 'topology: |2', or save it as a file of its own"
    return ". Indent with spaces, not tabs" if "\t" in line else ""


def read_yaml_text(path: Path) -> str:
    # Text pasted from a web page or a chat can be indented with no-break spaces.
    return read_text(path, MAX_BYTES).replace("\N{NO-BREAK SPACE}", " ")


def load_yaml(path: Path, model: type[Model]) -> Model:
    """Load a file into `model`, or raise a UserError that names the line at fault.

    The model's validators find the file's folder in their context, under `folder`.
    """
    text = read_yaml_text(path)
    if re.match(r"\W*(\[4m)?GPU0\s", text):
        raise UserError(f"{path} is a topology; name it under 'topology:' in a rig file, and give that file")
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            raise UserError(f"{path} is empty")
        data = loader.to_python(root)
    except yaml.MarkedYAMLError as error:
        row = error.problem_mark.line if error.problem_mark else 0
        problem = ", ".join(filter(None, [error.context, error.problem]))
        hint = _syntax_hint("".join(text.splitlines()[row : row + 1]))
        raise UserError(f"{path}, line {row + 1}: {problem}{hint}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path}: {str(error).splitlines()[0]}") from None
    try:
        return model.model_validate(data, context={"folder": path.parent})
    except ValidationError as invalid:
        value = InvalidValue(invalid)
        keys = value.path
        line = next(loader.lines[keys[:n]] for n in range(len(keys), -1, -1) if keys[:n] in loader.lines)
        if isinstance(value.cause, UnknownKeyError):
            line = loader.lines.get((*keys, value.cause.key), line)
        raise UserError(f"{path}, line {line}: {value}") from None


class UnknownKeyError(ValueError):
    """A mapping has a key that its model lacks. `load_yaml` reports the line of that key."""

    def __init__(self, key: str, known: Iterable[str]) -> None:
        super().__init__(f"unknown key {key[:60]!r}; {suggest(key, known)}")
        self.key = key


def check_keys(data: Any, model: type[BaseModel]) -> Any:
    """Refuse keys that the model lacks.

    Call this from a `before` validator, so that the error names a misspelt key and not the key that is then missing.
    """
    if isinstance(data, dict):
        for key in data:
            if key not in model.model_fields:
                raise UnknownKeyError(str(key), model.model_fields)
    return data


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)


def dump_yaml(data: Any) -> str:
    """Return YAML as people write it: in the given order, with indented lists, and with long texts as blocks."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
