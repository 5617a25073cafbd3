"""Start this host's raylet, as the head of a cluster or as a member of one."""

import json
import os
import resource
import socket
from ipaddress import ip_address
from pathlib import Path

from rigserve.cluster.host.node import OBJECT_STORE_BYTES, Node
from rigserve.cluster.runtime.privacy import QUIET_ENV, no_cloud_probe
from rigserve.cluster.runtime.running import JOINED_VARIABLE
from rigserve.common.errors import StartError, UserError

GCS_PORT = 6379

_CONNECT_S = 30
_ENV = {
    JOINED_VARIABLE: "1",
    "RAY_AUTH_MODE": "token",
    # `ray up` asks for v2, which counts the head as stopped, or as a worker, and then never starts the last host.
    "RAY_enable_autoscaler_v2": "0",
    "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
    # A restarted Serve controller kills any replica that has been loading for longer than this.
    "RAY_SERVE_SLOW_STARTUP_WARNING_S": "7200",
}


def address_towards(head: str) -> str:
    """Return the local address from which this host reaches the head at `HOST:PORT`."""
    name, _, port = head.rpartition(":")
    try:
        with socket.create_connection((name, int(port)), _CONNECT_S) as connection:
            return str(connection.getsockname()[0])
    except (ValueError, OverflowError):
        raise UserError(f"--address takes the head's HOST:PORT, such as 192.0.2.10:{GCS_PORT}, not {head!r}") from None
    except OSError as error:
        raise UserError(f"cannot reach a head at {head}: {error}") from None


def start_raylet(node: Node, head: str | None, autoscaling_config: Path | None = None) -> None:
    """Start the raylet and return once it has joined, leaving it running. With no `head`, this host is the head."""
    address = str(node.host.address)
    os.environ.update(QUIET_ENV | _ENV | node.raylet_env())
    # Unless this is 0, Ray replaces a loopback address with a public one. Unless it is 1, Ray joins no other head.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = str(int(bool(head) or not ip_address(address).is_loopback))
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):  # RDMA locks its buffers.
        resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)

    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray.exceptions import AuthenticationError
    from ray.scripts.scripts import start

    try:
        ensure_token_if_auth_enabled(create_token_if_missing=head is None)
    except AuthenticationError:
        raise UserError("this host lacks the cluster's token; copy ~/.ray/auth_token from the head") from None
    options = node.raylet_options()
    flags = {
        "node-ip-address": address,
        "num-gpus": options["num_gpus"],
        "labels": ",".join(f"{key}={value}" for key, value in options["labels"].items()),
        "resources": json.dumps(options["resources"]),
        "object-store-memory": OBJECT_STORE_BYTES,
        **({"address": head} if head else {"port": GCS_PORT, "include-dashboard": True}),
        **({"autoscaling-config": autoscaling_config} if autoscaling_config else {}),
    }
    arguments = [f"--{flag}={value}" for flag, value in flags.items()]
    try:
        with no_cloud_probe():
            start.main([*arguments, *([] if head else ["--head"]), "--disable-usage-stats"], standalone_mode=False)
    except (ConnectionError, RuntimeError, ValueError, AuthenticationError) as error:
        raise StartError(f"Ray did not start: {error}") from None
