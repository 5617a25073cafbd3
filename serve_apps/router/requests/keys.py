"""Loads API keys from the environment and from a key file. No message from this module may contain a secret."""

import hashlib
import hmac
import logging
import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, PositiveInt, SecretStr, field_validator, model_validator

from rigserve.common.errors import UserError
from rigserve.common.yaml_file import load_yaml
from rigserve.placement.plan import FileSection

KEYS_VARIABLE = "RIGSERVE_API_KEYS"
MAX_KEYS = 1000
SHORT_KEY_CHARACTERS = 16

_SECRET = re.compile(r"[!-~]{1,512}")
_SECRET_RULE = "1 to 512 ASCII characters with no space"
_QUOTED = re.compile(r"""(['"])(?:\\.|(?!\1).)*(?:\1|$)""")
_log = logging.getLogger("ray.serve")


class Key(FileSection):
    """Describes a key file's entry. Users store these, so a field may be added with a default but never renamed."""

    name: str = Field(min_length=1, max_length=64)
    key: SecretStr | None = None
    sha256: str | None = None
    """This is the key's hash in hexadecimal. An entry has either this or `key`."""
    role: Literal["user", "monitor"] = "user"
    """A monitor reads the metrics and the status, and cannot generate."""
    priority: int = Field(0, ge=-100, le=100)
    max_running: PositiveInt | None = None
    max_queued: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None

    @field_validator("key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        if key is not None and not _SECRET.fullmatch(key.get_secret_value()):
            raise ValueError(f"should be {_SECRET_RULE}")
        return key

    @field_validator("sha256")
    @classmethod
    def _is_a_hash(cls, text: str | None) -> str | None:
        if text is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", text):
            raise ValueError("should be 64 hexadecimal digits")
        return text

    @model_validator(mode="after")
    def _has_one_secret(self) -> Self:
        if (self.key is None) == (self.sha256 is None):
            raise ValueError("one of `key` and `sha256` is required, and only one")
        return self

    @property
    def digest(self) -> bytes:
        return digest_of(self.key.get_secret_value().encode()) if self.key else bytes.fromhex(self.sha256 or "")

    @property
    def identity(self) -> str:
        """Name the key by its secret, so that a later key with the same name does not get its stored responses."""
        return digest_of(self.digest).hex()


class KeyFile(FileSection):
    version: int = Field(1, ge=1, le=1)
    keys: tuple[Key, ...] = Field(max_length=MAX_KEYS)

    @model_validator(mode="after")
    def _no_duplicates(self) -> Self:
        seen: dict[object, int] = {}
        for number, entry in enumerate(self.keys, 1):
            for field, value in {"name": entry.name, "key": entry.digest}.items():
                if (first := seen.setdefault((field, value), number)) != number:
                    raise ValueError(f"entries {first} and {number} have the same {field}")
        return self


ANYONE = Key(name="anyone", key=SecretStr("-"))
"""A router that has no keys treats every client as this one."""


def load_key_file(path: Path) -> tuple[Key, ...]:
    """Return the file's keys, or raise a `UserError` from which any quoted text has been removed."""
    try:
        return load_yaml(path, KeyFile).keys
    except UserError as error:
        # The reader quotes what it found, which in this file may be a secret in the wrong place.
        before, name, problem = str(error).partition(str(path))
        problem = re.sub(r", but is .*", "", problem, flags=re.DOTALL)
        problem = _QUOTED.sub(lambda text: "(hidden)" if re.search(r"\w", text[0]) else text[0], problem)
        raise UserError(before + name + problem) from None


def keys_from_environment() -> tuple[Key, ...]:
    text = os.environ.get(KEYS_VARIABLE, "")
    secrets = list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))
    if text and not (secrets and all(map(_SECRET.fullmatch, secrets))):
        raise UserError(f"{KEYS_VARIABLE} should hold keys of {_SECRET_RULE}, with commas between them")
    return tuple(Key(name=f"env-{number}", key=SecretStr(secret)) for number, secret in enumerate(secrets, 1))


def key_file_warnings(path: Path, keys: Iterable[Key]) -> list[str]:
    """Describe what makes a valid key file unsafe."""
    warnings, others_write = [], stat.S_IWGRP | stat.S_IWOTH
    with suppress(OSError):
        if path.stat().st_mode & others_write:
            warnings.append(f"Other users can write {path}, and so add keys. Set its mode to 600.")
        folder = path.resolve().parent
        if (mode := folder.stat().st_mode) & stat.S_IWOTH and not mode & stat.S_ISVTX:
            warnings.append(f"Any user can write the folder {folder}, and so replace the key file.")
    return warnings + _short_key_warnings(str(path), keys)


def _short_key_warnings(source: str, keys: Iterable[Key]) -> list[str]:
    """Name short keys by their positions, since a name could be a secret in the wrong place."""
    short = [str(at) for at, key in enumerate(keys, 1) if key.key and len(key.key) < SHORT_KEY_CHARACTERS]
    if not short:
        return []
    which = f"Key {short[0]} of {source} has" if len(short) == 1 else f"Keys {', '.join(short)} of {source} have"
    return [f"{which} under {SHORT_KEY_CHARACTERS} characters and could be guessed. Use `rigserve keys add`."]


def digest_of(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()


class Keyring:
    def __init__(self, file: str | None) -> None:
        """Load the keys, or raise `UserError` if they cannot be read."""
        self.path = Path(file).expanduser() if file else None
        self._from_environment = keys_from_environment()
        self.required = bool(self.path or self._from_environment)
        self.file_is_valid = True
        self._stamp = self._file_stamp()
        self._load()

    def _file_stamp(self) -> object:
        try:
            return self.path and ((file := self.path.stat()).st_ino, file.st_ctime_ns, file.st_size)
        except OSError:
            return None

    def _load(self) -> None:
        from_file = load_key_file(self.path) if self.path else ()
        self.warnings = _short_key_warnings(KEYS_VARIABLE, self._from_environment)
        self.warnings += key_file_warnings(self.path, from_file) if self.path else []
        keys = (*self._from_environment, *from_file)
        self._keys = [(key.digest, key) for key in keys]

    def log_warnings(self) -> None:
        for warning in self.warnings:
            _log.warning(warning)

    def reload(self) -> None:
        """Read the key file again if it has changed. If it is now invalid, the last good keys stay in force."""
        if (stamp := self._file_stamp()) == self._stamp:
            return
        self._stamp = stamp
        try:
            self._load()
        except UserError as error:
            self.file_is_valid = False
            _log.error("Keeping the earlier keys: %s", error)
        else:
            self.file_is_valid = True
            self.log_warnings()

    def find(self, offered: Iterable[bytes]) -> Key | None:
        """Return the key that matches an offered secret, or None.

        Every key is compared, by digest, so the time taken reveals neither a key's length nor a near miss.
        """
        if not self.required:
            return ANYONE
        found = None
        for digest in map(digest_of, offered):
            for known, key in self._keys:
                if hmac.compare_digest(digest, known):
                    found = key
        return found
