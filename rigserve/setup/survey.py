"""Inspect all the hosts, collect their problems, and describe them as a rig."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from rigserve.common.errors import UserError
from rigserve.common.invalid import InvalidValue
from rigserve.common.ssh import Login
from rigserve.placement.hardware.rig import MAX_RIG_GPUS, Rig, dump_rig, load_rig
from rigserve.setup import requirements
from rigserve.setup.deploy_folder import ABSENT, GENERATED, DeployFolder, twin
from rigserve.setup.inspection import Inspection

RIG_FILE = "rig.yaml"


def edited_model_paths(folder: Path) -> dict[str, str]:
    """Return each `model_path` that the owner has set in the folder's rig file, by the address that was inspected."""
    own, old = (
        load_rig(path).model_dump()["hosts"] if path.exists() else ()
        for path in (folder / RIG_FILE, folder / GENERATED / RIG_FILE)
    )
    paths = {}
    for host in own:
        before = twin(host, list(old))
        if host["model_path"] and (before is ABSENT or host["model_path"] != before["model_path"]):
            paths[str((host if before is ABSENT else before)["address"])] = host["model_path"]
    return paths


class Survey:
    """Holds what the hosts said, and every problem that has been found with them so far."""

    def __init__(self, logins: list[Login], model_path: str, edited: dict[str, str], python: str) -> None:
        """Inspect the hosts at once. With no `logins`, inspect this machine."""
        if len(logins) > MAX_RIG_GPUS:
            raise UserError(f"{len(logins)} hosts are more than the limit of {MAX_RIG_GPUS}")
        if len({login.user for login in logins}) > 1:
            raise UserError("`ray up` logs in to every host as one user, so give the same user for all")

        def inspect(login: Login | None) -> Inspection:
            host = Inspection(login, edited.get(login.host if login else "127.0.0.1", model_path))
            # The address of a host that was given by name is known only now.
            path = edited.get(host.address, host.model_path)
            return host if path == host.model_path else Inspection(login, path)

        with ThreadPoolExecutor(len(logins) or 1) as pool:
            self.hosts = list(pool.map(inspect, logins or [None]))
        self.answered = [host for host in self.hosts if host.answered]
        self.can_plan = self.answered == self.hosts
        for host in self.answered:
            about_cards = list(requirements.card_problems(host))
            self.can_plan &= not about_cards
            host.problems += [*about_cards, *requirements.software_problems(host, python)]

    def stage_rig(self, folder: DeployFolder) -> Rig:
        """Stage the rig file, and return the rig with the owner's edits."""
        entries: list[dict[str, Any]] = []
        seen = Counter[str]()
        # The hosts then download from where this machine has looked.
        mirror: dict[str, Any] = (
            {"env": {"HF_ENDPOINT": endpoint}} if (endpoint := os.environ.get("HF_ENDPOINT")) else {}
        )
        for entry in (host.entry | mirror for host in self.hosts):
            seen[entry["name"]] += 1
            number = seen[entry["name"]]
            entries.append(entry | {"name": f"{entry['name'][:58]}-{number}"} if number > 1 else entry)
        own = folder.path / RIG_FILE
        # Through the model, a topology in a file of its own compares equal to the same one inline.
        edited = yaml.safe_load(dump_rig(load_rig(own))) if own.exists() else None
        text = folder.merge(RIG_FILE, dump_rig(_rig({"hosts": entries})), edited)
        return load_rig(own) if folder.is_unchanged(RIG_FILE) else _rig(yaml.safe_load(text))

    def warnings(self) -> list[str]:
        return [f"{host.label}: {text}." for host in self.answered for text in requirements.driver_warnings(host)]

    def require_no_problem(self, others: list[str]) -> None:
        found = [f"{host.label}: {problem}." for host in self.hosts for problem in host.problems] + others
        if found:
            lines = "".join(f"\n- {line}" for line in found) + "".join(f"\nAlso, {line}" for line in self.warnings())
            raise UserError(
                f"nothing was written. Mend {'this' if len(found) == 1 else 'these'}, and run it again:{lines}"
            )


def _rig(data: Any) -> Rig:
    try:
        return Rig.model_validate(data)
    except ValidationError as invalid:
        raise UserError(f"cannot describe the hosts: {InvalidValue(invalid)}") from None
