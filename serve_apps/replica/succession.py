"""Asks Serve whether a replica will come for the cards that another has left, or is about to leave them."""

from typing import Any

import ray

from rigserve.cluster.state.replicas import read_records

_CONTROLLER, _NAMESPACE = "SERVE_CONTROLLER_ACTOR", "serve"
_ANSWER_S = 10


def _details(application: str, deployment: str) -> dict[str, Any]:
    """Ask the controller as Serve's own dashboard does, because `serve.status` leaves out the replicas wanted."""
    gone = {"replicas": [], "target_num_replicas": 0}
    try:
        controller = ray.get_actor(_CONTROLLER, _NAMESPACE)
    except ValueError:
        return gone
    applications = ray.get(controller.get_serve_instance_details.remote(), timeout=_ANSWER_S)["applications"]
    return dict(applications.get(application, {}).get("deployments", {}).get(deployment) or gone)


def is_replica_expected(application: str, deployment: str) -> bool:
    """Return whether the deployment has fewer running replicas than Serve wants. Raises if Serve does not answer.

    That is so after a crash or a changed setting, and not after a downscale or `serve shutdown`.
    """
    details = _details(application, deployment)
    # Serve takes a moment to notice a dead replica, so only those that still hold cards count.
    running = {replica["replica_id"] for replica in details["replicas"] if replica["state"] == "RUNNING"}
    return bool(len(running & {record.name for record in read_records()[0]}) < details["target_num_replicas"])


def is_replica_stopping(application: str, deployment: str) -> bool:
    """Return whether Serve is known to be stopping one of the deployment's replicas."""
    try:
        return any(replica["state"] == "STOPPING" for replica in _details(application, deployment)["replicas"])
    except ray.exceptions.RayError:
        return False
