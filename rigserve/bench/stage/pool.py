"""Check the planner's KV cache size by loading one rank of the eight-card plan in the memory of one CMP 170HX.

vLLM sizes the KV cache as it will on the rig, and a prompt then fills the context.
"""

import tempfile
from functools import partial
from typing import Any, NamedTuple

import torch

from rigserve.bench.ampere import run_as_ampere
from rigserve.bench.processes import in_own_processes
from rigserve.bench.stage.config import stage_config
from rigserve.bench.stage.engine import StageEngine, engine_config, one_card_launch, set_environment
from rigserve.placement.cost.memory import GIB, EngineSettings, MemoryModel, StageMemory
from rigserve.placement.cost.stage_config import stage_config_for
from rigserve.placement.hardware.groups import group_of
from rigserve.placement.hardware.rig import Host
from rigserve.placement.hardware.topology import Topology
from rigserve.placement.models.config import shape_from_config
from rigserve.placement.models.presets import PRESETS
from rigserve.placement.options import PlanOptions
from rigserve.placement.plan import BLOCK_TOKENS, Layout, Stage

CONTEXT = 524288
HOST = Host(name="cmp", gpu="cmp-170hx", topology=Topology.uniform(2), p2p=True, memory_utilization=0.97)
_MIDDLE_LAYERS, _LAST_LAYERS = range(22, 42), range(62, 78)
_ENGINE = EngineSettings(mtp=2, max_seqs=8, draft_weights="int8")
_SMALL_VOCABULARY = 1024
"""A middle stage has no embedding or head. At this size the two take as much memory as its receive buffer."""


class Rehearsal(NamedTuple):
    """A rehearsal sets the planner's figures for a stage beside those that were measured."""

    card: str
    layers: int
    planned_tokens: int
    pool_tokens: int
    prompt_tokens: int
    prompt_s: float
    free_gib: float
    """A CMP 170HX would have this much memory left for NCCL's buffers after the prompt."""
    planned_gib: dict[str, float]
    measured_gib: dict[str, float]

    def __str__(self) -> str:
        return (
            f"Measured on {self.card}: one TP2 rank's share of {self.layers} layers, in a CMP 170HX's memory.\n"
            f"The KV cache holds {self.pool_tokens:,} tokens, and the planner says {self.planned_tokens:,} "
            f"({self.pool_tokens / self.planned_tokens - 1:+.1%}).\n"
            f"A prompt of {self.prompt_tokens:,} tokens took {self.prompt_s:.0f} s, "
            f"and left {self.free_gib:.2f} GiB free."
        )


def planned_stage(last: bool) -> StageMemory:
    """Return the planner's memory figures for the real model's last or middle stage, on two cards."""
    shape, layers = shape_from_config(PRESETS["glm-5.3"]), _LAST_LAYERS if last else _MIDDLE_LAYERS
    stage = stage_config_for(group_of(HOST, (0, 1)), shape, PlanOptions(kv_cache="int8"), eight_bit=True)
    return MemoryModel(shape, stage, _ENGINE).stage(layers.start, layers.stop, CONTEXT)


def stand_in(last: bool) -> tuple[dict[str, Any], Layout]:
    """Return the config and layout of a one-stage model that holds as much as one rank of the real stage."""
    count = len(_LAST_LAYERS if last else _MIDDLE_LAYERS)
    stage = Stage(gpu="local", layers=count, kv_cache="int8", kernels="portable")
    drafting = {"mtp": _ENGINE.mtp, "draft_weights": _ENGINE.draft_weights} if last else {}
    config = stage_config(count) | ({} if last else {"vocab_size": _SMALL_VOCABULARY})
    return config, Layout(tp=1, stages=(stage,), context=CONTEXT, max_seqs=_ENGINE.max_seqs, **drafting)


def _graph_sizes_with_a_drafter() -> list[str]:
    """Return the flags that make a middle stage capture the CUDA graphs of an engine with a drafter, as on the rig."""
    config, layout = stand_in(last=True)
    with tempfile.TemporaryDirectory() as folder:
        graphs = engine_config(one_card_launch(folder, layout, 1), config, "ours", []).compilation_config
    return ["--cudagraph-capture-sizes", *map(str, graphs.cudagraph_capture_sizes)]


def rehearse(last: bool, as_ampere: bool) -> Rehearsal:
    """Load the last stage or a middle one in a new process, fill its context, and report its memory."""
    return in_own_processes(partial(_rehearse, as_ampere=as_ampere), [last])[0]


def _rehearse(last: bool, as_ampere: bool) -> Rehearsal:
    if as_ampere:
        run_as_ampere()
    (config, layout), planned = stand_in(last), planned_stage(last)
    with tempfile.TemporaryDirectory() as folder:
        set_environment(one_card_launch(folder, layout, 1, bool(HOST.p2p)), ours=True)
        total = torch.cuda.mem_get_info()[1]
        ballast = torch.empty(max(total - planned.card, 0), dtype=torch.uint8, device="cuda")
        launch = one_card_launch(folder, layout, planned.budget / total, bool(HOST.p2p))
        vllm_config = engine_config(launch, config, "ours", [] if last else _graph_sizes_with_a_drafter())
        # If the KV cache is too small, this makes vLLM shorten the context instead of stopping.
        vllm_config.model_config.original_max_model_len = -1
        engine = StageEngine(vllm_config)
        worker, prompt_tokens = engine.worker, vllm_config.model_config.max_model_len - BLOCK_TOKENS
        prompt_s = engine.prefill_us(prompt_tokens) / 1e6
        free = torch.cuda.mem_get_info()[0]
        del ballast
    weights = worker.model_runner.model_memory_usage
    measured = {
        "weights": weights,
        "buffers": worker.total_consumed - weights,
        "activations": worker.peak_activation_memory - worker.cudagraph_memory_estimate,
        "graphs": worker.cudagraph_memory_estimate,
        "kv": worker.available_kv_cache_memory_bytes,
    }
    sizes = {"weights": planned.weights, "buffers": planned.buffers, "kv": planned.room}
    return Rehearsal(
        card=torch.cuda.get_device_name(),
        layers=layout.stages[0].layers,
        planned_tokens=planned.tokens,
        pool_tokens=(worker.cache_config.num_gpu_blocks - 1) * BLOCK_TOKENS,  # vLLM keeps one page back.
        prompt_tokens=prompt_tokens,
        prompt_s=prompt_s,
        free_gib=free / GIB,
        planned_gib={name: size / GIB for name, size in sizes.items()},
        measured_gib={name: size / GIB for name, size in measured.items()},
    )
