"""List the cluster's hosts, and run functions on them as Ray tasks."""

import os
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rigserve.cluster.host.installed import installed
from rigserve.cluster.host.node import HOST_LABEL, RECORD_VARIABLE, Node
from rigserve.common.errors import UserError
from rigserve.placement.launch.settings import Launch
from rigserve.placement.models.shards import shard_faults, stages_by_host, summary

_ANSWER_S = 60
_SHARDS_S = 600  # It opens every shard, perhaps over NFS.
_LOST = (ray.exceptions.TaskUnschedulableError, ray.exceptions.NodeDiedError, ray.exceptions.WorkerCrashedError)

_known: dict[str, Node] = {}  # A node's record never changes: restarted, it gets a new id.


def _run_on(node_id: str, function: object, *args: object) -> ray.ObjectRef:
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=there)(function).remote(*args)


def _record() -> str:
    return os.environ[RECORD_VARIABLE]


def _holds_model(path: str) -> bool:
    # Anything else is a Hugging Face id, which the host fetches for itself.
    return not path.startswith(("/", "~")) or (Path(path).expanduser() / "config.json").is_file()


def joined_nodes() -> list[Node]:
    """Return every live node that rigserve started, sorted by host name. A node that does not answer is left out."""
    alive = [node["NodeID"] for node in ray.nodes() if node["Alive"] and HOST_LABEL in node["Labels"]]
    asked = {node_id: _run_on(node_id, _record) for node_id in alive if node_id not in _known}
    for node_id, record in _answers(asked).items():
        _known[node_id] = Node.model_validate_json(str(record)).model_copy(update={"id": node_id})
    nodes = sorted((_known[node_id] for node_id in alive if node_id in _known), key=lambda node: node.host.name)
    for first, second in pairwise(nodes):
        if first.host.name == second.host.name:
            raise UserError(f"two hosts have joined as {first.host.name!r}; restart one with another --name")
    return nodes


def holding_model(nodes: list[Node], paths: Mapping[str, str]) -> list[Node]:
    """Return the nodes that have the model at their entry in `paths`, which is keyed by host name."""
    found = _answers({node.id: _run_on(node.id, _holds_model, paths[node.host.name]) for node in nodes})
    return [node for node in nodes if found.get(node.id)]


def require_shards(launch: Launch, nodes: Mapping[str, Node], vllm_args: Sequence[str]) -> None:
    """Raise a `UserError` that names each host that lacks a shard of its stages, or holds a truncated one."""
    if any(arg.replace("_", "-").startswith("--load-format") for arg in vllm_args):
        return  # Another loader may need other files.
    asked = {
        host: _run_on(nodes[host].id, shard_faults, launch.host_settings[host].model_path, launch.plan.layout, stages)
        for host, stages in stages_by_host(launch.plan.assignment).items()
    }
    answers = _answers(asked, _SHARDS_S)
    found = {host: answers.get(host, [f"it did not list its shards within {_SHARDS_S} s"]) for host in asked}
    if reports := [f"Host {host} cannot load its stages: {summary(each)}." for host, each in found.items() if each]:
        raise UserError(" ".join([*reports, "`rigserve checkpoint shards` lists the files that each host needs."]))


def installed_on(launch: Launch, nodes: Mapping[str, Node]) -> list[dict[str, Any]]:
    """Return the package versions, the driver version and the checkpoint hash of each host of the launch."""
    asked = {host: (nodes[host], settings.model_path) for host, settings in launch.host_settings.items()}
    return [{"host": host, **answer} for host, answer in ask_each(installed, asked, _SHARDS_S).items()]


def ask_each(function: object, asked: Mapping[str, tuple[Any, ...]], limit_s: float = _ANSWER_S) -> dict[str, Any]:
    """Run `function` on several nodes at once, and return its results under the keys of `asked`.

    Each value of `asked` is a node followed by the arguments for it. A node that does not answer in time is left out.
    """
    return _answers({key: _run_on(node.id, function, *args) for key, (node, *args) in asked.items()}, limit_s)


def _answers(asked: dict[str, ray.ObjectRef], limit_s: float = _ANSWER_S) -> dict[str, Any]:
    ready, _ = ray.wait(list(asked.values()), num_returns=len(asked), timeout=limit_s) if asked else ([], [])
    answers = {}
    for key, reply in asked.items():
        try:
            if reply in ready:
                answers[key] = ray.get(reply)
            else:
                ray.cancel(reply, force=True)  # Otherwise each call to a hung driver would leave a stuck worker.
        except _LOST:
            continue  # The node has died since it was listed.
    return answers
