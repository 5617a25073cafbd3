"""This module starts the ranks and the engine core before the replica imports vLLM, so that all import it at once.

Importing it imports no vLLM.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rigserve.common.imports import without_gc
from rigserve.patches import rebind
from rigserve.patches.executor.engine_process import waiting_process
from rigserve.patches.executor.rank import Rank
from rigserve.placement.launch.settings import EXECUTOR_CLASS, Launch

OWN_VARIABLES = {"VLLM_HOST_IP", "VLLM_HOST_PORT", "VLLM_NIXL_SIDE_CHANNEL_HOST"}
"""These variables of vLLM describe the process that has them, so no rank inherits them."""


@contextmanager
def start_early(launch: Launch, group: PlacementGroup) -> Iterator[list[Any]]:
    """Start the processes for an engine that this block builds. Yield the ranks, which live as long as that list."""
    ours = [name.rpartition(".")[0] for name in (EXECUTOR_CLASS, launch.scheduler_class)]
    with waiting_process(["vllm.v1.engine.core", *ours]):
        ranks = start_ranks(launch, group)
        with without_gc():
            rebind.apply("early engine")
        yield ranks


def start_ranks(launch: Launch, group: PlacementGroup) -> list[Any]:
    """Return each rank's actor, and start those that do not exist. They live as long as the first caller's list."""
    # vLLM passes some settings on through VLLM_ variables. The rest of our environment is specific to our host.
    inherited = {name: os.environ[name] for name in os.environ.keys() - OWN_VARIABLES if name.startswith("VLLM_")}
    # A rank asks Ray for no GPU. The claim has reserved the cards, perhaps in another group than this one.
    return [
        ray.remote(Rank)
        .options(
            num_cpus=0,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, launch.bundles[rank]),
            runtime_env={"env_vars": inherited | launch.rank_env(rank)},
            name=f"rank-{rank}",
            namespace=group.id.hex(),
            get_if_exists=True,
        )
        .remote(launch.visible_cards(rank), launch.worker_class)
        for rank in range(launch.plan.layout.ranks)
    ]
