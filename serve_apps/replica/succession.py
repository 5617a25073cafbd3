"""Asks Serve whether a replica will come for the cards that another has left."""

import ray

from rigserve.cluster.state.replicas import read_records

_CONTROLLER, _NAMESPACE = "SERVE_CONTROLLER_ACTOR", "serve"
_ANSWER_S = 10


def is_replica_expected(application: str, deployment: str) -> bool:
    """Return whether the deployment has fewer running replicas than Serve wants. Raises if Serve does not answer.

    That is so after a crash or a changed setting, and not after a downscale or `serve shutdown`. `serve.status` leaves
    out the number wanted, so this asks the controller as Serve's own dashboard does.
    """
    try:
        controller = ray.get_actor(_CONTROLLER, _NAMESPACE)
    except ValueError:
        return False
    applications = ray.get(controller.get_serve_instance_details.remote(), timeout=_ANSWER_S)["applications"]
    if not (details := applications.get(application, {}).get("deployments", {}).get(deployment)):
        return False
    # Serve takes a moment to notice a dead replica, so only those that still hold cards count.
    running = {replica["replica_id"] for replica in details["replicas"] if replica["state"] == "RUNNING"}
    return bool(len(running & {record.name for record in read_records()[0]}) < details["target_num_replicas"])
