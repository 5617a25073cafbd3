"""Add and remove the entries of a key file. The rest of its text, with the owner's comments, stays as it is."""

import json
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from rigserve.common.errors import UserError, file_errors
from rigserve.common.files import locked, save_durably
from rigserve.common.yaml_file import read_yaml_text, suggest
from rigserve.serve_apps.router.requests.keys import MAX_KEYS, Key, digest_of, load_key_file

_EMPTY = "version: 1\nkeys: []\n"


def add_key(path: Path, settings: dict[str, Any]) -> str:
    """Add an entry with these settings and the hash of a new key, and return that key. The file may be new."""
    secret = f"rs-{secrets.token_hex(24)}"
    new = Key(**settings, sha256=digest_of(secret.encode()).hex())
    fields = new.model_dump(exclude_defaults=True)
    entry = yaml.safe_dump(fields, default_flow_style=True, sort_keys=False, allow_unicode=True, width=10**6).strip()

    def add(text: str, keys: list[Key]) -> tuple[str, list[Key]]:
        if any(key.name == new.name for key in keys):
            raise UserError(f"{path} already has a key named {new.name!r}; remove it first to replace it")
        if len(keys) >= MAX_KEYS:
            raise UserError(f"{path} already has the limit of {MAX_KEYS:,} keys")
        root, entries = _entries(text)
        start, end = entries.start_mark.index, entries.end_mark.index
        if not entries.flow_style:
            end, dash = _end_of_line(text, entries.value[-1]), _dash_of(text, entries.value[0])
            return f"{text[:end]}{dash[1]}- {entry}\n{text[end:]}", [*keys, new]
        if not keys and not root.flow_style:
            indent = " " * (root.start_mark.column + 2)
            return f"{text[:start].rstrip()}\n{indent}- {entry}{text[end:]}", [new]
        end = entries.value[-1].end_mark.index if keys else start + 1
        return f"{text[:end]}{', ' * bool(keys)}{json.dumps(fields)}{text[end:]}", [*keys, new]

    with file_errors("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
    _edit(path, add)
    return secret


def remove_key(path: Path, name: str) -> None:
    def remove(text: str, keys: list[Key]) -> tuple[str, list[Key]]:
        names, (_, entries) = [key.name for key in keys], _entries(text)
        if name not in names:
            raise UserError(f"{path} has no key named {name!r}" + (f"; {suggest(name, names)}" if names else ""))
        node = entries.value[at := names.index(name)]
        if entries.flow_style:
            before, after = text[: node.start_mark.index], text[node.end_mark.index :]
            rest = re.sub(r"^\s*,\s*", "", after)
            text = (re.sub(r",\s*$", "", before) if rest == after else before) + rest
        else:
            dash = _dash_of(text, node)
            text = text[: dash.start()] + f"{dash[1]}  []\n" * (len(keys) == 1) + text[_end_of_line(text, node) :]
        return text, keys[:at] + keys[at + 1 :]

    load_key_file(path)
    _edit(path, remove)


def _edit(path: Path, change: Callable[[str, list[Key]], tuple[str, list[Key]]]) -> None:
    """Replace the file, but only if the new text reads as exactly the keys that `change` means to leave."""
    path = path.resolve()
    with locked(path):
        exists = path.exists()
        keys = list(load_key_file(path)) if exists else []
        text = "\n".join((read_yaml_text(path) if exists else _EMPTY).splitlines()) + "\n"
        trial = path.with_name(f".{path.name}.new")
        try:
            text, wanted = change(text, keys)
            save_durably(trial, text)
            if not _reads_as(trial, wanted):
                raise LookupError
        except LookupError:
            raise UserError(f"{path} uses YAML, such as anchors, that this edit would break; edit it by hand") from None
        finally:
            trial.unlink(missing_ok=True)
        save_durably(path, text, path.stat().st_mode & 0o777 if exists else 0o600)


def _reads_as(path: Path, keys: list[Key]) -> bool:
    try:
        return list(load_key_file(path)) == keys
    except UserError:
        return False


def _entries(text: str) -> tuple[Any, Any]:
    """Return the nodes of the whole document and of its list of keys."""
    root: Any = yaml.compose(text, yaml.SafeLoader)
    return root, {key.value: value for key, value in root.value}["keys"]


def _dash_of(text: str, node: Any) -> re.Match[str]:
    """Find the `-` that starts an entry of a block list. Group 1 is its indentation."""
    return list(re.finditer(r"^( *)-", text[: node.start_mark.index], re.MULTILINE))[-1]


def _end_of_line(text: str, node: Any) -> int:
    """Return the position after an entry's last line. A block mapping's own end lies beyond the comments after it."""
    last = node if node.flow_style else node.value[-1][1]
    return text.index("\n", last.end_mark.index - 1) + 1
