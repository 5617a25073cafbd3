"""Check that a host can run its stages, and tune its cards. Both happen between a replica's claim and its load.

Each function runs on the host itself, and takes a Launch that holds only that host's stages. `announce` is called with
the name of a phase only when there is slow work to do.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from rigserve.cluster.checks import passed_checks
from rigserve.cluster.checks.card_checks import driver_problem
from rigserve.cluster.checks.plugin_process import PluginProcessError, run_plugin
from rigserve.cluster.checks.self_checks import SelfCheck, kernel_checks, peer_checks
from rigserve.cluster.host.installed import release
from rigserve.cluster.host.readings import card_name
from rigserve.cluster.host.toolkit import stock_problem
from rigserve.common.errors import UserError
from rigserve.placement.hardware.cards import GpuSpec
from rigserve.placement.hardware.rig import Host
from rigserve.placement.launch.settings import Launch
from rigserve.placement.models.family import ModelFamily
from rigserve.placement.tuning import tuning_file
from rigserve.placement.tuning.workload import KernelShapes

TUNING_LIMIT_S = 600
"""This limits one workload on one card. A host with a slow CPU needs several times as long as a fast one."""

Announce = Callable[[str], None]


class ModelNeeds(NamedTuple):
    """These flags say whether the model uses sparse attention, EXL3 experts and Marlin kernels."""

    sparse: bool
    exl3: bool
    marlin: bool
    family: ModelFamily | None = None
    """This is set for a family that has no choice of kernels once it is planned."""


def problems(host: Host, launch: Launch, needs: ModelNeeds, announce: Announce) -> list[str]:
    """Return the reasons why the host cannot run its stages. A slow check runs only until it has passed once."""
    env = launch.host_env(host.name)
    if found := list(dict.fromkeys(_software_problems(host, launch, needs, env))):
        return found
    passed, ours = passed_checks.passed(), needs.family is not None and needs.family.KERNELS == "portable"
    checks = (*kernel_checks(launch, needs.sparse or ours, needs.exl3), *peer_checks(launch))
    pending = {key: check for check in checks if (key := passed_checks.fingerprint(check, host.env)) not in passed}
    if not pending:
        return []
    announce("checking the cards")

    def run(key: str, check: SelfCheck) -> list[str]:
        faults = [f"the {check.name} check says that {each.message}" for each in check.run(env) if each.level != "ok"]
        if not faults:
            passed_checks.remember(key)
        return faults

    with ThreadPoolExecutor() as pool:
        return [fault for faults in pool.map(run, pending, pending.values()) for fault in faults]


def _software_problems(host: Host, launch: Launch, needs: ModelNeeds, env: Mapping[str, str]) -> Iterator[str]:
    for stage, placement in zip(launch.plan.layout.stages, launch.plan.assignment.placements, strict=True):
        card = host.cards[placement.gpus[0]]
        if needs.marlin and (problem := driver_problem(host, [card])):
            yield problem
        if needs.sparse and stage.kernels == "stock" and (problem := stock_problem(card, {**os.environ, **env})):
            yield (
                f"GPU {', '.join(map(str, placement.gpus))} cannot run the `stock` kernels: {problem}. "
                "To use ours, write the configs again with `--kernels auto`"
            )
        if needs.family and (problem := _family_problem(needs.family, card, {**os.environ, **env})):
            yield f"GPU {', '.join(map(str, placement.gpus))} cannot run vLLM's kernels for this model: {problem}"


def _family_problem(family: ModelFamily, card: GpuSpec, env: Mapping[str, str]) -> str | None:
    return family.card_problem(card.sm) or (stock_problem(card, env) if family.needs_nvcc(card.sm) else None)


def tune(launch: Launch, workloads: list[KernelShapes], allowed: bool, announce: Announce) -> list[str | None]:
    """Tune each model of card for its stages' workloads, where this release has not done so yet.

    Return one entry for each stage: None if it is tuned, and otherwise the reason why it is not.
    """
    (host,), placements = launch.host_settings, launch.plan.assignment.placements
    names = [card_name(placement.uuids[0]) for placement in placements]

    def tune_card(name: str) -> dict[str, str | None]:
        uuid, outcomes = placements[names.index(name)].uuids[0], dict[str, str | None]()
        for workload in (each for each, card in zip(workloads, names, strict=True) if card == name):
            if workload.key not in outcomes:
                outcomes[workload.key] = _tune_one(name, uuid, workload, launch.host_env(host), allowed, announce)
        return outcomes

    with ThreadPoolExecutor() as pool:
        by_card = dict(zip(dict.fromkeys(names), pool.map(tune_card, dict.fromkeys(names)), strict=True))
    return [by_card[name][workload.key] for name, workload in zip(names, workloads, strict=True)]


def _tune_one(
    card: str, uuid: str, workload: KernelShapes, env: Mapping[str, str], allowed: bool, announce: Announce
) -> str | None:
    """Return None if the workload is tuned, now or earlier, and otherwise the reason why it is not."""
    if not workload:
        return "it runs no kernel that can be tuned"
    try:
        if tuning_file.load(card).workloads.get(workload.key) == release():
            return None
        if not allowed:
            return "tuning is turned off"
        announce("tuning kernels")
        run_plugin("rigserve.patches.tuning", [workload.model_dump_json(), release()], [uuid], env, TUNING_LIMIT_S)
    except UserError as error:
        return str(error)
    except PluginProcessError as error:
        return f"tuning {error}"
    return None
