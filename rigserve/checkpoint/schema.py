"""List the tensors that a config of GLM-5 or GLM-5.3-Flash calls for, in each format that we read or write."""

import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from rigserve.checkpoint.folder import CheckpointFolder
from rigserve.common.errors import UserError
from rigserve.placement.models.quantization import INT8, NVFP4
from rigserve.placement.models.recognise import family_of
from rigserve.placement.models.shards import CONFIG, layer_of

INT4_GROUP, INT8_GROUP, NVFP4_GROUP = 128, INT8.group, NVFP4.group
MAX_TENSORS = 1_000_000
"""GLM-5.3 has under a quarter of this."""
FLOATS = ("BF16", "F16", "F32")

Storage = Literal["plain", "modelopt", "nvfp4", "int8", "int4"]
"""`modelopt` and `nvfp4` hold the same values under different names."""

_TO_INT8 = re.compile(r"self_attn\.\w+$|mlp\.(shared_experts\.)?\w+_proj$")
_SCALAR = ((), (1,))
_BIASES = ("bias", "e_score_correction_bias")
_NAMES = {"plain": "unquantised", "modelopt": "ModelOpt's NVFP4", "nvfp4": "NVFP4", "int8": "INT8", "int4": "INT4"}
GLM_5, FLASH = "glm_moe_dsa", "glm5_next"


class Module(NamedTuple):
    """A module is one weight matrix, named without the `.weight` suffix."""

    name: str
    rows: int
    columns: int
    hybrid: Storage
    """The hybrid format stores the weight in this way."""

    @property
    def source(self) -> Storage:
        """Return how the source checkpoint stores the weight."""
        return "modelopt" if self.hybrid == "nvfp4" else "plain"


class TensorSpec(NamedTuple):
    """This lists the dtypes and shapes that a tensor may have."""

    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    optional: bool = False


def parts_of(module: Module, storage: Storage) -> dict[str, TensorSpec]:
    """Return the tensors that hold a module in this storage format, keyed by the suffix of their names."""
    rows, columns = module.rows, module.columns
    if storage == "plain":
        return {"weight": TensorSpec(FLOATS, ((rows, columns),))}
    if storage == "int8":
        return {
            "weight_packed": TensorSpec(("I32",), ((rows, columns // 4),)),
            "weight_scale": TensorSpec(FLOATS, ((rows, columns // INT8_GROUP),)),
            "weight_shape": TensorSpec(("I64",), ((2,),)),
        }
    if storage == "int4":
        groups = columns // INT4_GROUP
        return {
            "weight_packed": TensorSpec(("I32",), ((rows, columns // 8),)),
            "weight_scale": TensorSpec(FLOATS, ((rows, groups),)),
            "weight_zero_point": TensorSpec(("I32",), ((-(-rows // 8), groups),), optional=True),
            "weight_shape": TensorSpec(("I64",), ((2,),)),
        }
    renamed = storage == "nvfp4"
    return {
        "weight_packed" if renamed else "weight": TensorSpec(("U8",), ((rows, columns // 2),)),
        "weight_scale": TensorSpec(("F8_E4M3",), ((rows, columns // NVFP4_GROUP),)),
        "weight_global_scale" if renamed else "weight_scale_2": TensorSpec(("F32",), _SCALAR),
        "input_global_scale" if renamed else "input_scale": TensorSpec(("F32",), _SCALAR, optional=True),
    }


class Schema:
    """Derive the expected tensors from a folder's config. Raise UserError for a model of another family."""

    def __init__(self, folder: CheckpointFolder) -> None:
        self._folder, where = folder, folder.path / CONFIG
        if (kind := folder.config.get("model_type")) not in (GLM_5, FLASH):
            raise UserError(f"{where} describes a {str(kind)[:40]!r} model; only GLM-5 and GLM-5.3-Flash are supported")
        self.family, self.is_flash = family_of(folder.config, where), kind == FLASH
        self._model = "model.language_model" if self.is_flash else "model"
        layers = self.family.num_hidden_layers
        if 12 * self.family.experts * layers > MAX_TENSORS:
            raise UserError(f"{where} calls for more than the limit of {MAX_TENSORS:,} tensors")
        self.has_mtp = self.family.drafter_layers > 0 and any(
            layer_of(self.family.standard_name(name)) == layers for name in folder.index
        )
        self._layers = range(layers + self.has_mtp)
        self.modules = {module.name: module for module in self._modules()}

    def _modules(self) -> Iterator[Module]:
        family = self.family
        for name in (f"{self._model}.embed_tokens", "lm_head")[: 1 if family.tie_word_embeddings else 2]:
            yield Module(name, family.vocab_size, family.hidden_size, "plain")
        for layer in self._layers:
            prefix, mtp = f"{self._model}.layers.{layer}.", layer == family.num_hidden_layers
            plain = family.plain_tensors(layer)
            for name, rows, columns, role, *_ in family.linears(layer):
                if role == "experts":
                    for expert in range(family.experts):
                        each = prefix + name.replace(".0.", f".{expert}.")
                        yield Module(each, rows, columns, "plain" if mtp else "nvfp4")
                elif rows and columns and name not in plain:
                    yield Module(prefix + name, rows, columns, "int8" if _TO_INT8.match(name) and not mtp else "plain")

    def plain_tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield the name and shape of every tensor that belongs to no module, such as a norm or a bias."""
        yield f"{self._model}.norm.weight", (self.family.hidden_size,)
        for layer in self._layers:
            for name, shape in self.family.plain_tensors(layer).items():
                yield f"{self._model}.layers.{layer}.{name}", shape

    def _fault(self, tensor: str, part: TensorSpec, storage: Storage) -> str | None:
        if tensor not in self._folder.index:
            return None if part.optional else f"the tensor {tensor} is missing"
        entry = self._folder.tensors.get(tensor)
        if entry and entry.dtype not in part.dtypes:
            return f"{tensor} is {entry.dtype[:20]}, and should be {_NAMES[storage]} ({' or '.join(part.dtypes)})"
        if entry and entry.shape not in part.shapes:
            return f"{tensor} has the shape {list(entry.shape)}, and the config gives {list(part.shapes[0])}"
        return None

    def faults(self, storage_of: Callable[[Module], Storage]) -> list[str]:
        """Describe the tensors that are missing, unexpected, or of the wrong dtype or shape.

        A tensor whose shard was not read is only looked up in the index.
        """
        found = [self._fault(name, TensorSpec(FLOATS, (shape,)), "plain") for name, shape in self.plain_tensors()]
        for module in self.modules.values():
            storage = storage_of(module)
            parts = parts_of(module, storage).items()
            # Report one fault per module, or a weight in the wrong format would also show as missing scales.
            each = (self._fault(f"{module.name}.{name}", part, storage) for name, part in parts)
            found.append(next(filter(None, each), None))
        for tensor in self._folder.index:
            name, _, part = tensor.rpartition(".")
            # vLLM fails on a tensor that it does not expect, and dropping it would change the model.
            if (owner := self.modules.get(name)) and part not in (*_BIASES, *parts_of(owner, storage_of(owner))):
                found.append(f"{tensor!r} is not part of a weight that is {_NAMES[storage_of(owner)]}")
        return [fault for fault in found if fault]
