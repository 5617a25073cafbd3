"""Request Ray's placement groups on given hosts, and use their names as locks."""

from collections.abc import Sequence

import ray
from ray.util import placement_group
from ray.util.placement_group import PlacementGroup

from rigserve.cluster.host.node import HOST_RESOURCE

TINY_BUNDLE = {HOST_RESOURCE: 0.001}


def request(bundles: Sequence[dict[str, float]], node_ids: Sequence[str], name: str = "") -> PlacementGroup:
    """Ask for each bundle on the node beside it. Without `node_ids`, Ray chooses the nodes."""
    selectors = [{"ray.io/node-id": node_id} for node_id in node_ids]
    return placement_group(list(bundles), name=name, bundle_label_selector=selectors or None)


def request_by_name(name: str, node_ids: Sequence[str] = ()) -> PlacementGroup | None:
    """Return a group with a tiny bundle on each node, or None if another process has a group of that name.

    Ray removes a group when its owner dies, so the name works as a lock.
    """
    try:
        return request([TINY_BUNDLE] * max(len(node_ids), 1), node_ids, name)
    except (ValueError, ray.exceptions.RaySystemError) as error:
        if "already exists" not in str(error):
            raise
        return None
