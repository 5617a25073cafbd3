"""Record the slow checks that this host has passed, so that only its first start waits for them."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from rigserve.cluster.checks.self_checks import SelfCheck
from rigserve.cluster.host.installed import release
from rigserve.cluster.host.readings import driver_version
from rigserve.common.errors import UserError
from rigserve.common.files import locked, read_bytes, save_durably, state_folder

_MAX_KEPT, _MAX_BYTES = 256, 1 << 20


class _Passed(BaseModel):
    version: int = Field(1, ge=1, le=1)
    passed: list[str] = []
    """These are the fingerprints of the passed checks, oldest first."""


def fingerprint(check: SelfCheck, env: Mapping[str, str]) -> str:
    """Hash what a pass depends on: the driver, the release, the check with its cards and arguments, and `env`."""
    facts = [driver_version(), release(), check.name, sorted(check.cards.values()), check.arguments, env]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def _path() -> Path:
    return state_folder() / "checks.json"


def passed() -> list[str]:
    """Return the recorded fingerprints. An unreadable record gives none, so the checks run again."""
    with suppress(UserError, ValidationError):
        return _Passed.model_validate_json(read_bytes(_path(), _MAX_BYTES)).passed
    return []


def remember(fingerprint: str) -> None:
    """Record a pass. Only the newest 256 are kept."""
    with locked(_path()):
        save_durably(_path(), _Passed(passed=[*passed(), fingerprint][-_MAX_KEPT:]).model_dump_json(indent=2))
