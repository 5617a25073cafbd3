"""Readies the checkpoint, and checks and tunes the cards, on all of a replica's hosts in parallel before the load."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rigserve.cluster.checks import readiness
from rigserve.cluster.checks.readiness import TUNING_LIMIT_S, Announce, ModelNeeds
from rigserve.cluster.checks.self_checks import LIMIT_S
from rigserve.cluster.host.node import Node
from rigserve.cluster.runtime.survey import ask_each, require_shards
from rigserve.cluster.runtime.weights import FETCHING, fetch_weights, require_one_checkpoint
from rigserve.common.errors import HostError, UserError, file_errors
from rigserve.placement.launch.settings import Launch
from rigserve.placement.models.config import config_from_folder
from rigserve.placement.models.exl3 import KEY
from rigserve.placement.models.recognise import planned_family
from rigserve.placement.models.shards import INDEX, companions
from rigserve.placement.plan import Layout
from rigserve.placement.tuning.workload import KernelShapes, kernel_shapes_of
from rigserve.serve_apps.protocol.service import Model

_ANSWER_S = 60
PREPARING_LIMIT_S = LIMIT_S + TUNING_LIMIT_S + 2 * _ANSWER_S
"""The checks and the tuning of one workload take at most this long together."""


def require_weights(settings: Model, launch: Launch, nodes: Mapping[str, Node], announce: Announce) -> None:
    """Fetch what is missing if the config names a source. Then require every host's shards of the planned model."""
    if settings.source:
        announce(FETCHING)
        fetch_weights(launch, nodes, settings.source)
        announce("checking the model")
    require_shards(launch, nodes, settings.vllm_args)
    require_one_checkpoint(launch, nodes, settings.checkpoint)


def _read_companions(model: str) -> dict[str, bytes]:
    folder = Path(model).expanduser()
    with file_errors("read"):
        return {name: (folder / name).read_bytes() for name in companions(folder) if name != INDEX}


def copy_companions(source: Node, model: str, target: Path) -> None:
    """Copy the config, the tokenizer and the other small files of the folder `model` from the host `source`."""
    host = source.host.name
    answers = ask_each(_read_companions, {host: (source, model)})
    if host in answers.errors:
        raise HostError({host: f"Host {host}: {answers.errors[host]}."})
    with file_errors("write"):
        for name, content in answers[host].items():
            (target / name).write_bytes(content)


def read_model_config(model: str) -> dict[str, Any]:
    """Return the config of `model`, which is a folder on this host or a Hugging Face id."""
    if Path(model).is_dir():
        return config_from_folder(Path(model))
    from huggingface_hub import snapshot_download  # Imported late, so that it sees the host's `env`.

    return config_from_folder(Path(snapshot_download(model, allow_patterns=["config.json", "hf_quant_config.json"])))


def needs_of(config: Mapping[str, Any], layout: Layout) -> ModelNeeds:
    """Return the kinds of kernel that the model needs, so that the hosts can check them."""
    quantised = bool(config.get("quantization_config")) and KEY not in config
    quantised_drafter = bool(layout.mtp) and layout.draft_weights != "bf16"
    needs = ModelNeeds(sparse="index_topk" in config, exl3=KEY in config, marlin=quantised or quantised_drafter)
    family = planned_family(config, layout)
    return needs._replace(sparse=False, family=family) if family and not family.portable else needs


def require_ready_hosts(
    launch: Launch, nodes: Mapping[str, Node], config: Mapping[str, Any], announce: Announce
) -> None:
    """Run each host's checks, and raise `HostError` naming every host that cannot run its stages."""
    needs = needs_of(config, launch.plan.layout)
    asked = {host: (node, node.host, launch.on_host(host), needs, announce) for host, node in nodes.items()}
    answers = ask_each(readiness.problems, asked, LIMIT_S + _ANSWER_S)
    found = answers | {host: [error] for host, error in answers.errors.items()}
    reasons = {host: " ".join(f"Host {host}: {each}." for each in found[host]) for host in asked if found[host]}
    if reasons:
        raise HostError(reasons)


def tune_hosts(
    launch: Launch, nodes: Mapping[str, Node], config: Mapping[str, Any], allowed: bool, announce: Announce
) -> list[str | None]:
    """Tune the kernels. For each stage, return None if it is tuned, and otherwise the reason.

    A failure to tune never stops the start.
    """
    layout, placements = launch.plan.layout, launch.plan.assignment.placements
    workloads = [KernelShapes()] * len(placements)
    with suppress(UserError):  # vLLM serves more models than the planner can read.
        workloads = [kernel_shapes_of(config, layout, stage) for stage in layout.stages]
    stages = {host: [index for index, placement in enumerate(placements) if placement.host == host] for host in nodes}
    asked = {
        host: (nodes[host], launch.on_host(host), [workloads[index] for index in own], allowed, announce)
        for host, own in stages.items()
    }
    answers = ask_each(readiness.tune, asked, len({each.key for each in workloads}) * TUNING_LIMIT_S + _ANSWER_S)
    outcomes = {index: why for host in answers for index, why in zip(stages[host], answers[host], strict=True)}
    outcomes |= {
        i: f"its host's tuning failed: {error}" for host, error in answers.errors.items() for i in stages[host]
    }
    return [outcomes[index] for index in range(len(placements))]
