"""The Ray processes that rigserve has started on this host, found by their environment and never by name alone."""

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
"""Marks the processes of `rigserve node start`."""
_CONNECT_S = 60
_RAYS_SETTINGS = ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", RECORD_VARIABLE)


def marked(variable: str, name: str | None = None) -> list[psutil.Process]:
    """This user's, oldest first."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            ours = process.uids().real == os.getuid() and process.pid != os.getpid() and name in (None, process.name())
            found += [process] * (ours and variable in process.environ())
    return sorted(found, key=psutil.Process.create_time)


def local_raylet() -> psutil.Process | None:
    """That of `node start`, or else of `rigserve serve`."""
    return next(iter(marked(JOINED_VARIABLE, "raylet") or marked(RECORD_VARIABLE, "raylet")), None)


def flag_of(raylet: psutil.Process, name: str) -> str:
    return next(word for word in raylet.cmdline() if word.startswith(f"--{name}=")).partition("=")[2]


@contextmanager
def attached() -> Iterator[None]:
    """Connects this process to the cluster that this host is in. Enter it before Ray is imported."""
    if not (raylet := local_raylet()):
        raise UserError("rigserve is not running on this machine as this user; run this on one of the cluster's hosts")
    os.environ.update(QUIET_ENV | {name: value for name, value in raylet.environ().items() if name in _RAYS_SETTINGS})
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
        with redirect_stdout(sys.stderr):  # Ray prints the cluster's errors there, and `--json` owns it.
            yield
    finally:
        ray.shutdown()
