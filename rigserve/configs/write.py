"""Write `cluster.yaml`, the Serve config, the firewall rules, and the folder that `ray up` copies to every host."""

import re
import shlex
from importlib.resources import files
from ipaddress import AddressValueError, IPv4Address
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from rigserve.common.errors import UserError
from rigserve.common.files import write_keeping_old
from rigserve.configs.firewall import firewall_rules
from rigserve.configs.units import units
from rigserve.configs.wheel import WHEEL_NAME, pack_wheel
from rigserve.placement.hardware.rig import Rig, dump_rig
from rigserve.serve_apps.protocol.service import Service

IMPORT_PATH = "rigserve.app:build"
HOSTS_FOLDER = "hosts"
DEFAULT_SSH_KEY = "~/.ssh/rigserve"

_ON_HOST = "~/.rigserve/incoming"
_NODE_START = f"~/.rigserve/current/bin/rigserve node start --rig {_ON_HOST}/rig.yaml"


class HostAccess(NamedTuple):
    """These settings say how `ray up` reaches the hosts, and which Python version it installs there."""

    ssh_user: str
    ssh_key: str
    python: str


def _addresses(rig: Rig) -> list[str]:
    addresses: list[str] = []
    for host in rig.hosts:
        try:
            address = IPv4Address(host.address or "")
        except AddressValueError:
            raise UserError(
                f"host {host.name} needs an IPv4 `address` in the rig file, for `ray up` to reach it"
            ) from None
        if len(rig.hosts) > 1 and address.is_loopback:
            raise UserError(f"host {host.name} has the loopback address {address}, which other hosts cannot reach")
        if str(address) in addresses:
            raise UserError(f"two hosts have the address {address}")
        addresses.append(str(address))
    return addresses


def cluster_config(rig: Rig, access: HostAccess, folder: Path) -> dict[str, Any]:
    """Return the config for `ray up`. The rig's first host becomes the head."""
    head, *workers = _addresses(rig)
    return {
        # Ray keeps a cluster's state under its name, so two rigs must not share one.
        "cluster_name": f"rigserve-{head.replace('.', '-')}",
        "provider": {"type": "local", "head_ip": head, "worker_ips": workers},
        "auth": {"ssh_user": access.ssh_user, "ssh_private_key": access.ssh_key},
        "auth_mode": "token",
        "min_workers": len(workers),
        "max_workers": len(workers),
        "file_mounts": {_ON_HOST: str(folder / HOSTS_FOLDER)},
        "setup_commands": [f"sh {_ON_HOST}/install.sh {WHEEL_NAME} {access.python}"],
        "head_start_ray_commands": [
            "ray stop",
            # The launcher warns of a start command that does not say `ray start`.
            f": in place of ray start; {_NODE_START} --head --autoscaling-config ~/ray_bootstrap_config.yaml",
        ],
        "worker_start_ray_commands": ["ray stop", f"{_NODE_START} --address $RAY_HEAD_IP:6379"],
    }


def serve_config(service: Service) -> dict[str, Any]:
    """Return the config for `serve deploy`."""
    args = {"version": service.version} | service.model_dump(mode="json", exclude_none=True)
    return {
        "proxy_location": "Disabled",  # The router has its own port.
        "logging_config": {"enable_access_log": False},
        "applications": [{"name": "rigserve", "route_prefix": "/", "import_path": IMPORT_PATH, "args": args}],
    }


def serve_config_name(served_name: str) -> str:
    """Name the Serve config after the model: `glm-5.3` gives `glm53.yaml`."""
    stem = re.sub(r"[^a-z0-9]", "", Path(served_name).name.lower())[:60]
    return f"{stem if stem not in ('', 'cluster', 'rig') else 'serve'}.yaml"


def shell_word(path: Path) -> str:
    """Return the path as one word of a shell command, which no program takes for a flag."""
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))


def write_configs(folder: Path, rig: Rig, service: Service, access: HostAccess, pool_tokens: int | None) -> list[Path]:
    """Write every file, and return the paths of the cluster config and the Serve config.

    An existing .yaml or .nft file that differs is kept beside the new one, as `NAME.old`.
    """
    contents = config_files(folder, rig, service, access, pool_tokens)
    for path, data in contents.items():
        write_keeping_old(path, data, keep=path.suffix in (".yaml", ".nft"))
    return list(contents)[:2]


def serve_file(service: Service, pool_tokens: int | None) -> bytes:
    pool = f"# The planner predicts a KV cache of {pool_tokens:,} tokens for each replica.\n" if pool_tokens else ""
    return _text("serve deploy", serve_config(service), pool)


def config_files(
    folder: Path, rig: Rig, service: Service, access: HostAccess, pool_tokens: int | None
) -> dict[Path, bytes]:
    configs = {
        folder / "cluster.yaml": _text("ray up", cluster_config(rig, access, folder)),
        folder / serve_config_name(service.served_name): serve_file(service, pool_tokens),
    }
    firewall = firewall_rules(_addresses(rig), service.router).encode()
    for_hosts = {
        "firewall.nft": firewall,
        "rig.yaml": dump_rig(rig).encode(),
        "install.sh": files("rigserve.configs").joinpath("install.sh").read_bytes(),
        "constraints.txt": files("rigserve").joinpath("constraints.txt").read_bytes(),
        WHEEL_NAME: pack_wheel(),
        **units(access.ssh_user, _NODE_START, f"{_addresses(rig)[0]}:6379"),
    }
    others = {folder / "firewall.nft": firewall} | {folder / HOSTS_FOLDER / n: data for n, data in for_hosts.items()}
    return configs | others


def _text(command: str, config: dict[str, Any], comment: str = "") -> bytes:
    heading = f"# For `{command}`. Written by rigserve.\n"
    return (heading + comment + yaml.safe_dump(config, sort_keys=False, width=200)).encode()
