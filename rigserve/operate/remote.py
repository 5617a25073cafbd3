"""Reach a cluster from the machine that has its deploy folder, over SSH with the cluster's own key."""

import json
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rigserve.common.errors import UserError
from rigserve.common.files import write_keeping_old
from rigserve.common.ssh import Login, Unreachable
from rigserve.common.yaml_file import load_yaml
from rigserve.placement.hardware.rig import load_rig

LIMIT_S = 1800
"""The doctor's slow checks take longest."""
_ANSWER_S, _STATUS_S = 20, 150
_RIGSERVE = """program=$HOME/.rigserve/current/bin/rigserve
[ -x "$program" ] || { echo "rigserve: rigserve is not installed on the head; run 'ray up' first" >&2; exit 2; }
"""
_RUN = f'{_RIGSERVE}cd && export COLUMNS="$1" && shift && exec "$program" "$@"'
_BUNDLE = f"""{_RIGSERVE}folder=$(mktemp -d) && trap 'rm -r "$folder"' EXIT
"$program" logs --bundle "$folder/bundle" >/dev/null && echo "$1" && cat "$folder/bundle" """
_MARK = "== output"
_INSTALL = f"""echo "{_MARK}"; cd
cat .rigserve/install.status 2>/dev/null || {{ [ -e .rigserve/current ] && echo installed; }}"""


class _Provider(BaseModel):
    head_ip: str
    worker_ips: list[str] = []


class _Auth(BaseModel):
    ssh_user: str
    ssh_private_key: str


class _ClusterFile(BaseModel):
    provider: _Provider
    auth: _Auth


class RemoteCluster:
    def __init__(self, folder: Path) -> None:
        """`folder` is a deploy folder, or a file in it."""
        folder = folder.parent if folder.is_file() else folder
        if not (folder / "cluster.yaml").is_file():
            raise UserError(f"{folder} has no cluster.yaml; give the folder that `rigserve init` or `configs` wrote")
        config, rig_file = load_yaml(folder / "cluster.yaml", _ClusterFile), folder / "hosts/rig.yaml"
        names = {host.address: host.name for host in load_rig(rig_file).hosts} if rig_file.exists() else {}
        self.logins = {
            names.get(address, address): Login.parse(address, config.auth.ssh_user, config.auth.ssh_private_key)
            for address in (config.provider.head_ip, *config.provider.worker_ips)
        }
        self._head = next(iter(self.logins.values()))

    def _rigserve(self, arguments: Sequence[str], columns: int, limit_s: float) -> "subprocess.CompletedProcess[bytes]":
        done = self._head.run(f'echo "{_MARK}"; {_RUN}', [str(columns), *arguments], limit_s)
        done.stdout = _after_mark(done.stdout)
        return done

    def run(self, arguments: Sequence[str], columns: int) -> int:
        """Run `rigserve` on the head, pass on its output, and return its exit status."""
        done = self._rigserve(arguments, columns, LIMIT_S)
        sys.stderr.write(done.stderr.decode(errors="replace"))
        sys.stdout.write(done.stdout.decode(errors="replace"))
        return done.returncode

    def fetch_bundle(self, path: Path) -> None:
        done = self._head.run(_BUNDLE, [_MARK], LIMIT_S)
        if done.returncode:
            raise UserError(_cause(done))
        write_keeping_old(path, _after_mark(done.stdout))

    def status(self) -> dict[str, Any]:
        """Return what `rigserve status --json` prints on the head, or raise `UserError` if no cluster runs there."""
        done = self._rigserve(["status", "--json"], 80, _STATUS_S)
        if done.returncode:
            raise UserError(_cause(done))
        if "starting" not in (status := dict(json.loads(done.stdout))):
            raise UserError("the head runs an earlier release, which cannot be watched; run `ray up` first")
        return status

    def installs(self) -> dict[str, str]:
        """Return how far `ray up` has got with each host's install."""

        def ask(login: Login) -> str:
            try:
                said = _after_mark(login.run(_INSTALL, [], _ANSWER_S).stdout).decode(errors="replace")
            except Unreachable as error:
                return str(error)
            return " ".join(said.split())[:600] or "waiting for `ray up`"

        with ThreadPoolExecutor(len(self.logins)) as pool:
            return dict(zip(self.logins, pool.map(ask, self.logins.values()), strict=True))


def _after_mark(output: bytes) -> bytes:
    """Drop whatever the host's login scripts have printed."""
    return output.partition(f"{_MARK}\n".encode())[2]


def _cause(done: "subprocess.CompletedProcess[bytes]") -> str:
    return done.stderr.decode(errors="replace").strip().rpartition("\n")[2].removeprefix("rigserve: ")
