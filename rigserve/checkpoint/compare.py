"""Measure how far each tensor of a hybrid checkpoint is from its source."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rigserve.checkpoint.folder import CheckpointFolder
from rigserve.checkpoint.hybrid import as_tensor
from rigserve.checkpoint.rewrite import OutputTensor, reciprocal
from rigserve.checkpoint.schema import INT8_GROUP, Module, Storage
from rigserve.patches.loader.reader import CHUNK_BYTES, Reader
from rigserve.patches.weights.packed import dequantize_integers, dequantize_nvfp4, int8_steps
from rigserve.placement.models.headers import Entry

_MAX_STEPS = 1.01
"""Rounding an INT8 value costs up to half a step, and rounding its scale to BF16 up to 127/256 of a step."""
_MAX_NVFP4_ERROR = 0.15
"""Normally distributed weights have a relative error of about 0.095."""
_MAX_RECIPROCAL_ERROR = 1e-6


class Difference(NamedTuple):
    kind: str
    """This is `kept`, `reciprocal`, `int8`, `nvfp4` or `missing`."""
    relative_error: float
    """This is norm(difference) / norm(source), or for a kept tensor the fraction of bytes that differ."""
    ok: bool
    """The format explains an error of this size."""


def _read(folder: CheckpointFolder, tensor: str, reader: Reader, start: int, nbytes: int) -> np.ndarray:
    with (folder.path / folder.index[tensor]).open("rb") as file:
        return reader.read(file, folder.tensors[tensor].start + start, nbytes)


def _same_type_and_shape(a: Entry, b: Entry) -> bool:
    return a.dtype == b.dtype and (a.shape == b.shape or {a.shape, b.shape} == {(), (1,)})


class Comparison:
    """Compare a hybrid's tensors with the source's. Both folders must already match their configs."""

    def __init__(self, hybrid: CheckpointFolder, source: CheckpointFolder, reader: Reader) -> None:
        self._hybrid, self._source, self._reader = hybrid, source, reader

    def _chunk_pairs(self, output: OutputTensor) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, output.nbytes, CHUNK_BYTES):
            span = self._reader, start, min(CHUNK_BYTES, output.nbytes - start)
            yield _read(self._hybrid, output.name, *span), _read(self._source, output.source_name, *span)

    def copied(self, output: OutputTensor) -> Difference:
        """Compare a tensor that the conversion copies, or replaces by its reciprocal."""
        kind = "kept" if output.operation == "copy" else "reciprocal"
        if not _same_type_and_shape(self._hybrid.tensors[output.name], output.source):
            return Difference(kind, 1, False)
        if kind == "kept":
            changed = sum(int(np.count_nonzero(hybrid != source)) for hybrid, source in self._chunk_pairs(output))
            return Difference(kind, changed / max(1, output.nbytes), not changed)
        hybrid, source = next(self._chunk_pairs(output))
        found, expected = hybrid.view("<f4").item(), reciprocal(source).view("<f4").item()
        error = abs(found / expected - 1) if expected else math.inf
        return Difference(kind, error, error <= _MAX_RECIPROCAL_ERROR)

    def _rows(self, folder: CheckpointFolder, tensor: str, rows: range) -> Tensor:
        entry = folder.tensors[tensor]
        width = entry.nbytes // entry.shape[0]
        data = _read(folder, tensor, self._reader, rows.start * width, len(rows) * width)
        return as_tensor(data, entry.dtype).view(len(rows), -1)

    def quantised(self, module: Module, storage: Storage) -> Difference:
        """Dequantise a weight of the hybrid, and compare it with the source's unquantised weight."""
        multiplier = 1.0
        if storage == "nvfp4":
            divisor = _read(self._hybrid, f"{module.name}.weight_global_scale", self._reader, 0, 4)
            multiplier = reciprocal(divisor).view("<f4").item()
        noise, signal, within_steps, height = 0.0, 0.0, True, max(1, CHUNK_BYTES // (2 * module.columns))
        for first in range(0, module.rows, height):
            rows = range(first, min(first + height, module.rows))
            exact = self._rows(self._source, f"{module.name}.weight", rows).float()
            parts = [self._rows(self._hybrid, f"{module.name}.weight_{part}", rows) for part in ("packed", "scale")]
            delta = (
                dequantize_integers(*parts) if storage == "int8" else dequantize_nvfp4(parts[0], parts[1], multiplier)
            ) - exact
            noise, signal = noise + delta.square().sum().item(), signal + exact.square().sum().item()
            if storage == "int8":
                steps = int8_steps(exact.view(-1, INT8_GROUP))
                within_steps &= bool((delta.view(-1, INT8_GROUP).abs() <= _MAX_STEPS * steps).all())
        error = math.sqrt(noise / (signal or 1))
        return Difference(storage, error, within_steps if storage == "int8" else error <= _MAX_NVFP4_ERROR)
