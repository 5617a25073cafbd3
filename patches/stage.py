"""Which stage this rank belongs to."""

from vllm.distributed import get_world_group

from rigserve.placement.launch.settings import Launch


def own_stage(launch: Launch) -> int:
    """Not the rank in the pipeline's group: while vLLM builds the drafter, that group has one stage."""
    return int(get_world_group().rank) // launch.plan.layout.tp
