"""List the cluster's hosts, and run functions on them as Ray tasks."""

import os
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import ray
from pydantic import ValidationError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rigserve.cluster.host.installed import installed
from rigserve.cluster.host.node import HOST_LABEL, RECORD_VARIABLE, Node
from rigserve.common.errors import HostError, UserError, file_errors
from rigserve.placement.launch.settings import Launch
from rigserve.placement.launch.vllm_flags import find_arguments
from rigserve.placement.models.shards import shard_faults, stages_by_host, summary

_ANSWER_S = 60
_SHARDS_S = 600  # It opens every shard, perhaps over NFS.
_FETCH_S = 10

_known: dict[str, Node] = {}  # A node's record never changes: restarted, it gets a new id.


class Answers(dict[str, Any]):
    """This holds the results of the hosts that answered. `errors` says why each other host did not."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: dict[str, str] = {}


def _run_on(node_id: str, function: object, *args: object) -> ray.ObjectRef:
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=there)(function).remote(*args)


def _record() -> str:
    return os.environ[RECORD_VARIABLE]


def _model_problem(path: str) -> str | None:
    """Return why this host cannot read the model at `path`, or None if it can."""
    if not path.startswith(("/", "~")):
        return None  # It is a Hugging Face id, which the host fetches for itself.
    folder = Path(path).expanduser()
    with file_errors("read"):
        if not (folder / "config.json").is_file():
            return f"there is no config.json in {path}"
        for file in folder.iterdir():
            if (file.name == "config.json" or file.suffix == ".safetensors") and file.is_file():
                os.close(os.open(file, os.O_RDONLY))
    return None


def roll_call() -> tuple[list[Node], dict[str, str]]:
    """Return the live nodes that rigserve started, sorted by host name, and why any other host is left out."""
    listed = (node for node in ray.nodes() if node["Alive"] and HOST_LABEL in node["Labels"])
    alive = {node["NodeID"]: node["Labels"][HOST_LABEL] for node in listed}
    records = _answers({node_id: _run_on(node_id, _record) for node_id in alive if node_id not in _known})
    left_out = {alive[node_id]: error for node_id, error in records.errors.items()}
    for node_id, record in records.items():
        try:
            _known[node_id] = Node.model_validate_json(record).model_copy(update={"id": node_id})
        except ValidationError:
            left_out[alive[node_id]] = "it joined with another release of rigserve. Run `ray up` again"
    nodes = sorted((_known[node_id] for node_id in alive if node_id in _known), key=lambda node: node.host.name)
    twice = {first.host.name for first, second in pairwise(nodes) if first.host.name == second.host.name}
    nodes = [node for node in nodes if node.host.name not in twice]
    for node in nodes:
        left_out.pop(node.host.name, None)  # Ray lists a host's old node for a while after it has restarted.
    return nodes, left_out | dict.fromkeys(twice, "two hosts have joined by this name. Restart one with another --name")


def joined_nodes() -> list[Node]:
    """Return the nodes that answer the roll call."""
    return roll_call()[0]


def model_problems(nodes: list[Node], paths: Mapping[str, str]) -> dict[str, str]:
    """Return why hosts cannot read the model at their entry in `paths`. Both mappings are keyed by host name."""
    answers = ask_each(_model_problem, {node.host.name: (node, paths[node.host.name]) for node in nodes})
    return {name: problem for name, problem in answers.items() if problem} | answers.errors


def require_shards(launch: Launch, nodes: Mapping[str, Node], vllm_args: Sequence[str]) -> None:
    """Raise a `HostError` that names each host that lacks a shard of its stages, or holds a truncated one."""
    if find_arguments(vllm_args, ["--load-format"]):
        return  # Another loader may need other files.
    asked = {
        host: _run_on(nodes[host].id, shard_faults, launch.host_settings[host].model_path, launch.plan.layout, stages)
        for host, stages in stages_by_host(launch.plan.assignment).items()
    }
    answers = _answers(asked, _SHARDS_S)
    found = {host: answers[host] if host in answers else [answers.errors[host]] for host in asked}
    if reasons := {host: f"Host {host} cannot load its stages: {summary(of)}." for host, of in found.items() if of}:
        raise HostError(reasons, "`rigserve checkpoint shards` lists the files that each host needs.")


def installed_on(launch: Launch, nodes: Mapping[str, Node]) -> list[dict[str, Any]]:
    """Return the package versions, the driver version and the checkpoint hash of each host of the launch."""
    asked = {host: (nodes[host], settings.model_path) for host, settings in launch.host_settings.items()}
    return [{"host": host, **answer} for host, answer in ask_each(installed, asked, _SHARDS_S).items()]


def ask_each(function: object, asked: Mapping[str, tuple[Any, ...]], limit_s: float = _ANSWER_S) -> Answers:
    """Run `function` on several nodes at once, and return its results under the keys of `asked`.

    Each value of `asked` is a node followed by the arguments for it. A node that fails or is late is left out.
    """
    return _answers({key: _run_on(node.id, function, *args) for key, (node, *args) in asked.items()}, limit_s)


def _answers(asked: dict[str, ray.ObjectRef], limit_s: float = _ANSWER_S) -> Answers:
    ready, _ = ray.wait(list(asked.values()), num_returns=len(asked), timeout=limit_s) if asked else ([], [])
    answers = Answers()
    for key, reply in asked.items():
        try:
            if reply in ready:
                answers[key] = ray.get(reply, timeout=_FETCH_S)
            else:
                answers.errors[key] = f"it did not answer within {limit_s:g} s. See whether its disk or driver hangs"
                ray.cancel(reply, force=True)  # Otherwise each call to a hung driver would leave a stuck worker.
        except ray.exceptions.RayError as error:
            answers.errors[key] = _reason(error)
    return answers


def _reason(error: ray.exceptions.RayError) -> str:
    """Say in one line why a task failed. Ray's own text of a task's error is a whole traceback."""
    cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
    text = str(cause).strip().partition("\n")[0][:500].rstrip(".")
    return text if isinstance(cause, UserError) else f"{type(cause).__name__}: {text}"
