"""Turns the layouts in published.yaml into pipelines that the cost model can predict."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import yaml

from rigserve.common.errors import UserError
from rigserve.placement.constants import Constants
from rigserve.placement.cost.memory import GIB, EngineSettings
from rigserve.placement.cost.pipeline import Pipeline
from rigserve.placement.cost.speed import Work, first_draft_share, tokens_per_step
from rigserve.placement.cost.stage_config import stage_config_for
from rigserve.placement.hardware.groups import groups_of
from rigserve.placement.hardware.rig import Host, Network
from rigserve.placement.models.config import shape_from_config
from rigserve.placement.models.families.glm5 import GLM_5, HYBRID
from rigserve.placement.models.presets import PRESETS
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.options import PlanOptions
from rigserve.validate.share import read_shared

PUBLISHED = yaml.safe_load(Path(__file__).with_name("published.yaml").read_text(encoding="utf-8"))
RECIPE_GATHERED_CONTEXTS = 4
"""The recipes' indexer gathers keys for four contexts. Ours gathers none."""
_SHARED_QUANTITIES = {
    "pool": "kv_pool_tokens",
    "decode": "decode_tok_s",
    "streams": "streams_tok_s",
    "prefill": "prefill_tok_s",
}
_FLASH_NVFP4 = {"quant_algo": "NVFP4", "exclude_modules": ["self_attn", "shared_experts"]}


@dataclass(frozen=True)
class Figure:
    """One published figure, with a function that predicts it from a set of constants."""

    layout: dict[str, Any]
    quantity: str
    detail: str
    quoted: float
    predict: Callable[[Constants], float]

    @property
    def family(self) -> str:
        """Return the name under which related layouts are left out of the fit together."""
        return self.layout.get("family", self.layout["name"])

    @property
    def hybrid(self) -> bool:
        """Return whether this is a run of GLM-5.3's hybrid checkpoint, on which the error bars rest."""
        return "checkpoint" not in self.layout

    @property
    def comparable(self) -> bool:
        """Return whether the run's engine is like the one that we would start. If not, `differs` says how."""
        return "differs" not in self.layout


@cache
def _shape(checkpoint: str) -> ModelShape:
    """Return a checkpoint's shape. The formats other than the hybrid are approximated from their names."""
    int4 = {"targets": ["experts"], "weights": {"num_bits": 4, "group_size": 128}}
    configs = {
        "hybrid": {"quantization_config": HYBRID},
        "int4-int8": {"quantization_config": HYBRID | {"config_groups": HYBRID["config_groups"] | {"experts": int4}}},
        "awq": {"quantization_config": HYBRID | {"config_groups": {"experts": int4}}},
        "glm-5.1-nvfp4": {
            "index_topk_freq": 1,
            "quantization_config": {"config_groups": {"experts": HYBRID["config_groups"]["experts"]}},
        },
    }
    if checkpoint in configs:
        return shape_from_config(GLM_5 | configs[checkpoint])
    variants = {
        "flash-nvfp4": ("glm-5.3-flash", {"quantization_config": _FLASH_NVFP4}),
        "deepseek-v4-0731": ("deepseek-v4-flash", {"dspark_block_size": 5}),
    }
    preset, changes = variants.get(checkpoint, (checkpoint, {}))
    return shape_from_config(PRESETS[preset] | changes)


def _host(name: str, gpus: int, near: str, **keys: Any) -> Host:
    links = [["X" if a == b else near if a // 4 == b // 4 else "SYS" for b in range(gpus)] for a in range(gpus)]
    return Host.model_validate({"name": name, "topology": {"links": links}, **keys})


def pipeline_of(layout: dict[str, Any]) -> Pipeline:
    rig, tp = PUBLISHED["rigs"][layout["rig"]], layout["tp"]
    p2p, blackwell_stages = layout.get("p2p", rig.get("p2p", False)), layout.get("bw_stages", 0)
    groups = []
    if blackwell_stages:
        near, utilization = ("PIX", 0.95) if "cmp" in rig else ("NODE", layout.get("utilization", 1))
        groups += groups_of(
            _host("bw", rig["bw"], near, gpu="rtx-pro-6000", p2p=p2p, memory_utilization=utilization), tp
        )
    if "cmp" in rig:
        keys = {"pcie": rig["pcie"], "power_cap_w": rig.get("power_cap_w"), "p2p": p2p}
        keys["gpu"] = rig.get("gpu", "cmp-170hx")
        host = _host("cmp", rig["cmp"], "PIX", memory_utilization=layout.get("utilization", 1), **keys)
        groups += groups_of(host, tp)
    groups = groups[: len(layout["layers"])]
    shape = _shape(layout.get("checkpoint", "hybrid"))
    cache = layout.get("kv_cache", "int8" if shape.sparse else None)
    options = PlanOptions(kv_cache=cache, all_reduce=layout.get("all_reduce"), estimate=True)
    engine = EngineSettings(
        layout.get("mtp", 0),
        layout.get("max_seqs", 8),
        layout.get("batched_tokens", 2048),
        gathered_contexts=RECIPE_GATHERED_CONTEXTS if shape.sparse else None,
        kv_bytes=layout.get("fixed_gib", 0) * GIB or None,
    )
    return Pipeline(
        shape,
        Network(gbit_s=100, rdma=True),
        engine,
        tuple(groups),
        tuple(stage_config_for(group, shape, options, eight_bit=True) for group in groups),
        (0, *accumulate(layout["layers"])),
    )


def _pool(pipeline: Pipeline, layout: dict[str, Any]) -> float:
    """Return the pool without flooring it to whole blocks, so that the fit has a slope to follow.

    Where the source gives each stage's weights, they replace ours, which come from a guess at the checkpoint's format.
    """
    stages = pipeline.memory(layout["context"])
    weights = [size * GIB for size in layout.get("weights_gib", ())] or [stage.weights for stage in stages]
    rooms = (stage.room + stage.weights - size for stage, size in zip(stages, weights, strict=True))
    return min(
        (pipeline.engine.kv_bytes or room) / stage.token_bytes for stage, room in zip(stages, rooms, strict=True)
    )


def _pipespec_tok_s(pipeline: Pipeline, layout: dict[str, Any]) -> float:
    engine, constants = replace(pipeline.engine, pipespec=True), pipeline.constants
    if "pipespec_accepted" in layout:
        constants = replace(constants, acceptance=first_draft_share(2 * engine.mtp + 1, layout["pipespec_accepted"]))
    return replace(pipeline, engine=engine, constants=constants).decode_tok_s()


def _figures(layout: dict[str, Any]) -> Iterator[Figure]:
    pipeline = pipeline_of(layout)

    def figure(quantity: str, detail: str, quoted: float, predict: Callable[[Pipeline], float]) -> Figure:
        return Figure(layout, quantity, detail, quoted, lambda trial: predict(replace(pipeline, constants=trial)))

    if "pool" in layout:
        yield figure("kv_pool_tokens", "", layout["pool"], lambda p: _pool(p, layout))
    for stage, gib in enumerate(layout.get("kv_gib", ())):
        yield figure("kv_gib", str(stage), gib, lambda p, stage=stage: p.memory(layout["context"])[stage].room / GIB)
    if "step_ms" in layout:
        yield figure("step_ms", "", layout["step_ms"], Pipeline.step_ms)
    for context, ms in layout.get("long_step_ms", {}).items():
        yield figure("step_ms", f"at {context:,}", ms, lambda p, context=context: p.step_ms(context))
    if "pipespec_tok_s" in layout:
        yield figure("pipespec_tok_s", "", layout["pipespec_tok_s"], lambda p: _pipespec_tok_s(p, layout))
    one_stream = pipeline.speed.decode(1, len(pipeline.groups))
    for stage, ms in enumerate(layout.get("stage_ms", ())):
        yield figure("stage_ms", str(stage), ms, lambda p, stage=stage: 1e3 * sum(p.stage_terms(one_stream)[stage]))
    for tokens, rate in layout.get("prefill", {}).items():
        yield figure("prefill_tok_s", f"{tokens:,}", rate, lambda p, tokens=tokens: p.prefill_tok_s(tokens))
    scale = layout["accepted"] / tokens_per_step(pipeline.engine.mtp) if "accepted" in layout else 1
    for streams, rate in layout.get("streams", {}).items():
        yield figure("streams_tok_s", str(streams), rate, lambda p, streams=streams: scale * p.decode_tok_s(streams))


def figures() -> list[Figure]:
    return [figure for layout in PUBLISHED["layouts"] for figure in _figures(layout)]


def shared_figures(paths: Iterable[Path]) -> list[Figure]:
    """Return the figures in files from `rigserve validate --share`. Each file is one layout."""
    found = []
    for path in paths:
        run = read_shared(path)
        if not (pipeline := run.deployed.pipeline()):
            raise UserError(
                f"{path} is from the CPU engine or from cards without speed figures, so it cannot be fitted"
            )
        layout = {"name": path.stem, "source": "V"} | ({} if pipeline.shape.sparse else {"checkpoint": "other"})
        for each in run.figures:
            predict = partial(each.measurement.predict, pipeline)
            detail = f"{each.size:,}" if each.kind in ("streams", "prefill") else ""
            found.append(Figure(layout, _SHARED_QUANTITIES[each.kind], detail, each.measured, predict))
    return found


def kernel_figures() -> list[Figure]:
    """Return timings of single kernels. They separate terms that whole layouts show only as a sum."""
    one, two = (pipeline_of({"rig": "d", "tp": tp, "layers": [78]}) for tp in (1, 2))
    layout, quoted = {"name": "kernels"}, PUBLISHED["kernels"]

    def head_us(constants: Constants) -> float:
        return 1e6 * sum(replace(one, constants=constants).speed.head(one.stage_configs[0], 1))

    def attention_ms(constants: Constants) -> float:
        speed = replace(two, constants=constants).speed
        return 1e3 * speed.layer(two.stage_configs[0], two.shape.blocks[3], speed.prefill(65_536).work).attention

    def each_token_us(constants: Constants) -> float:
        speed, layer = replace(two, constants=constants).speed, two.shape.blocks[3]
        few, many = (speed.layer(two.stage_configs[0], layer, Work(tokens, 1, 1)) for tokens in (1, 4))
        return 1e6 * (many.experts + many.arithmetic - few.experts - few.arithmetic) / 3

    return [
        Figure(layout, "kernel", "experts", (quoted["experts_us"][4] - quoted["experts_us"][1]) / 3, each_token_us),
        Figure(layout, "kernel", "head", quoted["head_us"], head_us),
        Figure(layout, "kernel", "attention", quoted["attention_chunk_ms"], attention_ms),
    ]
