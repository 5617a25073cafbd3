"""Stage the configs beside the rig file, make the first API key, and say what comes next."""

import socket
from collections.abc import Iterator

import yaml
from pydantic import ValidationError

from rigserve.checkpoint.units import format_size
from rigserve.common.errors import UserError, file_errors
from rigserve.common.files import save_durably, state_folder
from rigserve.common.invalid import InvalidValue
from rigserve.configs.key_file import add_key
from rigserve.configs.service import Planned
from rigserve.configs.write import HOSTS_FOLDER, HostAccess, config_files, serve_config_name, serve_file, shell_word
from rigserve.placement.hardware.rig import Rig
from rigserve.serve_apps.protocol.service import Service
from rigserve.setup.deploy_folder import DeployFolder
from rigserve.setup.inspection import Inspection
from rigserve.setup.survey import RIG_FILE
from rigserve.setup.weights import Download, HubModel

HEAD_KEY_FILE = "~/.rigserve/keys.yaml"
KEY_COPY = "api.key"


def _is_own(address: str) -> bool:
    """Return whether this machine has the address, since a socket can be bound to no other."""
    try:
        socket.create_server((address, 0)).close()
    except OSError:
        return False
    return True


class Finish:
    def __init__(self, folder: DeployFolder, rig: Rig, planned: Planned, access: HostAccess, head: Inspection) -> None:
        self._folder, self._head, pool_tokens = folder.path, head, planned.proposal.kv_pool_tokens
        self._name = serve_config_name(planned.service.served_name)
        text = folder.merge(self._name, serve_file(planned.service, pool_tokens).decode())
        try:
            self._service = Service.model_validate(yaml.safe_load(text)["applications"][0]["args"])
        except (ValidationError, LookupError, TypeError) as error:
            fault = InvalidValue(error) if isinstance(error, ValidationError) else "it has no application"
            raise UserError(f"with your edits, {folder.path / self._name} would not be valid: {fault}") from None
        # The firewall rules follow the owner's edits of the router's settings.
        service = planned.service.model_copy(update={"router": self._service.router})
        for path, data in config_files(folder.path, rig, service, access, pool_tokens).items():
            if path == folder.path / "cluster.yaml":
                folder.merge(path.name, data.decode())
            elif path != folder.path / self._name:
                folder.add(path, data)
        if not (ignored := folder.path / ".gitignore").exists():
            folder.add(ignored, f"/{KEY_COPY}\n".encode())

    @staticmethod
    def download_lines(hub: HubModel | None, downloads: dict[str, Download]) -> Iterator[str]:
        if hub:
            converted = ", and converts each shard as it arrives" if hub.converts else ""
            origin = f"{hub.repository.endpoint}/{hub.source}"
            yield f"\nOn the first deploy, each host downloads its part of {origin}{converted}:"
        for host, each in downloads.items():
            size, disk = format_size(each.nbytes), format_size(each.disk_bytes)
            yield f"  {host}: {size} in {each.shards} shards, needing {disk} of disk"

    def make_first_key(self) -> Iterator[str]:
        """Make a key unless the head or an earlier run has one. `ray up` installs its hash on a head that has none."""
        if self._service.router.key_file != HEAD_KEY_FILE:
            return
        file = self._folder / HOSTS_FOLDER / "keys.yaml" if self._head.login else state_folder() / "keys.yaml"
        if "keys.yaml" in self._head.lines("state"):
            yield f"\nThe head's API keys stay as they are, in {HEAD_KEY_FILE}. `rigserve keys add` makes another."
        elif not file.exists():
            secret = add_key(file, {"name": "first"})
            with file_errors("write", self._folder / KEY_COPY):
                save_durably(self._folder / KEY_COPY, f"{secret}\n")
            yield f"\nYour API key is {secret}, and {self._folder / KEY_COPY} has a copy."

    def next_commands(self) -> Iterator[str]:
        cluster, serve = (shell_word(self._folder / name) for name in ("cluster.yaml", self._name))
        yield "\nNext, from this folder:\n  export RAY_AUTH_MODE=token"
        if not self._head.login:
            yield f"  rigserve node start --head --rig {shell_word(self._folder / RIG_FILE)}"
        else:
            yield f"  ray up {cluster}"
            if not _is_own(self._head.address):
                yield f"  ray dashboard {cluster} &    # a tunnel for `serve deploy`"
        yield f"  serve deploy {serve}"
        yield "  rigserve status --watch" + f" {shell_word(self._folder)}" * bool(self._head.login)
