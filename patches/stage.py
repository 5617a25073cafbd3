"""This module tells a rank which pipeline stage it belongs to."""

from vllm.distributed import get_world_group

from rigserve.placement.launch.settings import Launch


def own_stage(launch: Launch) -> int:
    """Return the index of this rank's stage.

    The rank in vLLM's pipeline group would not do: while vLLM builds the drafter, that group has only one stage.
    """
    return int(get_world_group().rank) // launch.plan.layout.tp
