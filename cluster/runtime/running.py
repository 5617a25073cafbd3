"""Find the Ray processes that rigserve has started on this host, and connect to their cluster.

They are recognised by their environment, never by their name alone.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress

import psutil

from rigserve.cluster.host.node import RECORD_VARIABLE
from rigserve.cluster.runtime.privacy import QUIET_ENV
from rigserve.common.errors import UserError

JOINED_VARIABLE = "RIGSERVE_JOINED"
"""This variable marks the processes that `rigserve node start` has started."""
_CONNECT_S = 60
_RAY_SETTINGS = ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", RECORD_VARIABLE)


def find_marked(variable: str, name: str | None = None) -> list[psutil.Process]:
    """Return this user's other processes that have `variable` set, and `name` if it is given, oldest first."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            ours = process.uids().real == os.getuid() and process.pid != os.getpid() and name in (None, process.name())
            found += [process] * (ours and variable in process.environ())
    return sorted(found, key=psutil.Process.create_time)


def local_raylet() -> psutil.Process | None:
    """Return the raylet of `rigserve node start`, or else that of `rigserve serve`, or None."""
    return next(iter(find_marked(JOINED_VARIABLE, "raylet") or find_marked(RECORD_VARIABLE, "raylet")), None)


def flag_of(raylet: psutil.Process, name: str) -> str:
    return next(word for word in raylet.cmdline() if word.startswith(f"--{name}=")).partition("=")[2]


@contextmanager
def connected() -> Iterator[None]:
    """Connect this process to the cluster that this host is in. Enter the block before Ray is imported."""
    if not (raylet := local_raylet()):
        raise UserError("rigserve is not running on this machine as this user; run this on one of the cluster's hosts")
    os.environ.update(QUIET_ENV | {name: value for name, value in raylet.environ().items() if name in _RAY_SETTINGS})
    import ray

    def give_up() -> None:  # Ray's own wait is in C++, and takes no deadline or signal.
        print(f"rigserve: the cluster's head did not answer within {_CONNECT_S} s", file=sys.stderr, flush=True)
        os._exit(1)

    deadline = threading.Timer(_CONNECT_S, give_up)
    deadline.start()
    try:
        address, here = flag_of(raylet, "gcs-address"), flag_of(raylet, "node_ip_address")
        ray.init(address, _node_ip_address=here, log_to_driver=False, logging_level="ERROR")
    except (ConnectionError, RuntimeError) as error:
        raise UserError(f"cannot reach the cluster's head: {error}") from None
    finally:
        deadline.cancel()
    try:
        with redirect_stdout(sys.stderr):  # Ray prints the cluster's errors to stdout, which would spoil `--json`.
            yield
    finally:
        ray.shutdown()
