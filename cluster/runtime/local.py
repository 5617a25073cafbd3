"""Run a private Ray cluster on this machine for the length of a `with` block."""

import os
import secrets
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from rigserve.cluster.host.node import OBJECT_STORE_BYTES, Node
from rigserve.cluster.runtime.privacy import QUIET_ENV, no_cloud_probe, temporary_env
from rigserve.placement.hardware.rig import Host

LOOPBACK = "127.0.0.1"
# Ray starts an idle worker for each CPU, and nothing of ours reserves one.
_RAYLET = {"num_cpus": 1, "object_store_memory": OBJECT_STORE_BYTES}
_STOP_S = 10


def on_loopback(host: Host, on_cpu: bool) -> Node:
    """Return a Node for the host at 127.0.0.1, whatever address and interface its entry gives."""
    return Node.at(LOOPBACK, host.model_copy(update={"interface": None}), on_cpu)


def use_loopback() -> None:
    """Set the variables that keep Ray on loopback and quiet. Call this before importing Ray, which reads them then."""
    assert "ray" not in sys.modules or os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == "0"
    os.environ.update(
        QUIET_ENV,
        # Despite its name, this makes Ray bind to loopback and skip its look-up of a route to a public resolver.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        # With no token at hand, Ray would write one to the user's home folder.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
    )


@contextmanager
def local_cluster(nodes: Sequence[Node], show_logs: bool = False) -> Iterator[Path]:
    """Start one raylet for each node, connect to the cluster, and yield Ray's log folder."""
    use_loopback()
    import ray
    from ray._private.node import Node as Raylet
    from ray._private.parameter import RayParams

    before = set(psutil.Process().children(recursive=True))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    try:
        with temporary_env(nodes[0].raylet_env()), no_cloud_probe():
            head = ray.init(
                address="local",
                include_dashboard=False,
                log_to_driver=show_logs,
                logging_level="ERROR",
                **_RAYLET | nodes[0].raylet_options(),
            ).address_info
        signal.signal(signal.SIGTERM, handlers[signal.SIGTERM])  # Ray has replaced it.
        for node in nodes[1:]:
            # `ray start` would join as well, but not before looking up a route to the internet.
            joining = RayParams(gcs_address=head["gcs_address"], node_manager_port=0, **_RAYLET | node.raylet_options())
            joining.update(include_log_monitor=False, dashboard_agent_listen_port=0)
            with temporary_env(node.raylet_env()):
                Raylet(joining, shutdown_at_exit=False)
        yield Path(head["session_dir"]) / "logs"
    finally:
        for number in handlers:
            signal.signal(number, signal.SIG_IGN)  # A second Ctrl-C must not leave ranks on the cards.
        # List them before the shutdown, since a process whose parent has gone is no longer our descendant.
        started = set(psutil.Process().children(recursive=True)) - before
        ray.shutdown()
        end_processes(list(started))
        for number, handler in handlers.items():
            signal.signal(number, handler)


def end_processes(processes: list[psutil.Process]) -> None:
    """Kill the processes, and wait up to 10 s for them to end."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=_STOP_S)
