"""Run EXL3 experts as a vLLM quantisation method.

Experts differ in size, so they are not torch parameters. Our loader passes their tensors to each layer's method, which
packs the layer onto the card when its last tensor arrives.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from rigserve.common.errors import UserError
from rigserve.patches.kernels.experts.exl3 import portable, reference
from rigserve.placement.models import exl3
from rigserve.placement.models.exl3 import PROJECTIONS, Exl3Tensor
from rigserve.placement.models.shards import layer_of

Key = tuple[int | None, str, str]
"""A key gives the expert (None for a vector that all share), the projection and the kind of tensor."""
_HIDDEN_SIDE = (("gate_proj", "suh"), ("up_proj", "suh"), ("down_proj", "svh"))
_WIDTH_SIDE = (("gate_proj", "svh"), ("up_proj", "svh"), ("down_proj", "suh"))


class Exl3Method(FusedMoEMethodBase):
    def __init__(self, moe: Any, format: exl3.Exl3) -> None:
        super().__init__(moe)
        if moe.moe_parallel_config.use_ep:
            raise UserError("EXL3 experts are cut for tensor parallelism, and cannot run with expert parallelism")
        self._owners = [None] if format.shared else list(range(moe.num_experts))
        self._arrived: dict[Key, Tensor] = {}
        self.experts: reference.Experts | None = None

    def create_weights(
        self, layer: Any, num_experts: int, hidden_size: int, intermediate_size_per_partition: int, **unused: Any
    ) -> None:
        """Record the dtypes and shapes that each of the layer's tensors may have. Nothing is allocated yet."""
        hidden, width = hidden_size, intermediate_size_per_partition
        if hidden % exl3.BLOCK or width % exl3.BLOCK:
            raise UserError(f"EXL3 slices must be multiples of {exl3.BLOCK} on both sides, not {hidden} x {width}")
        self._device, self._name = torch.get_default_device(), layer.layer_name
        self._expected: dict[Key, list[tuple[torch.dtype, tuple[int, ...]]]] = {
            (owner, *vector): [(torch.float16, (hidden,))] for owner in self._owners for vector in _HIDDEN_SIDE
        }
        for expert in range(num_experts):
            for projection, kind in _WIDTH_SIDE:
                tiles = (hidden // exl3.TILE, width // exl3.TILE)[:: -1 if projection == "down_proj" else 1]
                self._expected[expert, projection, kind] = [(torch.float16, (width,))]
                self._expected[expert, projection, "mcg"] = [(torch.int32, ()), (torch.int32, (1,))]
                self._expected[expert, projection, "trellis"] = [(torch.int16, (*tiles, 16 * n)) for n in exl3.BITS]

    def take(self, name: str, part: Exl3Tensor, tensor: Tensor) -> None:
        """Check and keep one tensor from the checkpoint, and pack the layer if it was the last."""
        key = (part.expert, part.projection, part.kind)
        if part.kind == "mul1" or (part.kind == "mcg" and (tensor.long() & 0xFFFFFFFF != exl3.MULTIPLIER).any()):
            raise UserError(f"{name} marks a codebook other than mcg, which is the only one that rigserve decodes")
        if key not in self._expected:
            raise UserError(f"the checkpoint has {name}, which its {exl3.KEY} block and rotation_layout do not allow")
        if (tensor.dtype, tuple(tensor.shape)) not in self._expected[key]:
            wanted = " or ".join(f"{dtype} {list(shape)}" for dtype, shape in self._expected[key])
            raise UserError(f"{name} is {tensor.dtype} {list(tensor.shape)}, and should be {wanted}")
        self._arrived[key] = tensor
        if len(self._arrived) == len(self._expected):
            self._pack()

    def _pack(self) -> None:
        parts, ids, self._arrived = self._arrived, range(self.moe.num_experts), {}

        def stacked(owners: Any, vectors: Any) -> Tensor:
            return torch.stack([torch.stack([parts[owner, *each] for each in vectors]) for owner in owners])

        trellises = [parts[expert, projection, "trellis"] for expert in ids for projection in PROJECTIONS]
        outer = stacked(self._owners, _HIDDEN_SIDE).to(self._device)
        middle = stacked(ids, _WIDTH_SIDE).to(self._device)
        self.experts = reference.Experts.pack(trellises, outer[:, :2], middle, outer[:, 2])

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.experts is None:
            expert, projection, kind = next(key for key in self._expected if key not in self._arrived)
            owner = "shared_h" if expert is None else expert
            raise UserError(f"the checkpoint lacks {self._name}.{owner}.{projection}.rank{self.moe.tp_rank}.{kind}")

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **unused: Any) -> Tensor:
        assert self.experts is not None
        kernels = portable if x.is_cuda else reference
        return kernels.run_experts(x, topk_weights.contiguous(), topk_ids.contiguous(), self.experts)


def is_for_rank(tensor: str, rank: int) -> bool:
    """Return whether the tensor of this name is needed by TP rank `rank`. Only other ranks' EXL3 slices are not."""
    part = exl3.part_of(tensor)
    return part is None or part.rank in (None, rank)


def hand_over(weights: Iterator[tuple[str, Tensor]], model: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Give each EXL3 tensor to its layer, and yield the rest for vLLM. `weights` must hold no other rank's slices."""
    methods = {
        layer_of(module.layer_name): module.quant_method
        for module in model.modules()
        if isinstance(getattr(module, "quant_method", None), Exl3Method)
    }
    for name, tensor in weights:
        if (part := exl3.part_of(name)) and part.layer in methods:
            methods[part.layer].take(name, part, tensor)
        elif part or (".mlp.experts." in name and layer_of(name) in methods):
            raise UserError(f"the checkpoint has {name}; a layer's experts must be all EXL3, with a {exl3.KEY} block")
        else:
            yield name, tensor
