"""Check a checkpoint against its manifest, its config and, if one is given, its source."""

import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from blake3 import blake3
from rich.console import Console

from rigserve.checkpoint.convert import open_source
from rigserve.checkpoint.folder import CheckpointFolder
from rigserve.checkpoint.manifest import Digest, Manifest
from rigserve.checkpoint.progress import Limits, run_jobs
from rigserve.checkpoint.rewrite import outputs_of
from rigserve.checkpoint.scales import is_scale, scale_fault
from rigserve.checkpoint.schema import INT4_GROUP, INT8_GROUP, NVFP4_GROUP, Module, Schema, Storage
from rigserve.common.errors import UserError, file_errors
from rigserve.patches.loader.reader import Reader
from rigserve.placement.models import exl3
from rigserve.placement.models.headers import Entry
from rigserve.placement.models.quantization import Quantization
from rigserve.placement.models.shards import CONFIG, summary

if TYPE_CHECKING:
    from rigserve.checkpoint.compare import Difference

_STORAGE: dict[tuple[int, int], Storage] = {
    (16, 0): "plain",
    (8, INT8_GROUP): "int8",
    (4, NVFP4_GROUP): "nvfp4",
    (4, INT4_GROUP): "int4",
}


@dataclass
class VerifyReport:
    shards: int
    tensors: int
    hashed: int = 0
    """This many files were checked against the manifest."""
    faults: list[str] = field(default_factory=list)
    differences: dict[str, "Difference"] = field(default_factory=dict)
    """The keys are the tensors' names in the source."""


def _storage_by_config(folder: CheckpointFolder, schema: Schema) -> Callable[[Module], Storage]:
    """Return a function that tells how the folder's config says that a module is stored."""
    if folder.config.get(exl3.KEY):
        raise UserError(f"{folder.path} has EXL3 experts, which cannot be verified; each is checked as it loads")
    if not folder.method:
        return lambda module: "plain"
    modelopt = "nvfp4" in folder.method or folder.method.startswith("modelopt")
    if not modelopt and folder.method != "compressed-tensors":
        raise UserError(f"{folder.path} is in the {folder.method!r} format, which cannot be verified")
    if modelopt and not schema.is_flash:
        return lambda module: module.source
    try:
        block = folder.quantization.get("quantization", folder.quantization)
        quantization = Quantization(schema.family.model_copy(update={"quantization_config": block}).quantization())
    except ValueError as error:
        raise UserError(f"{folder.path / CONFIG}: {error}") from None

    @cache
    def storage_of(module: Module) -> Storage:
        form = quantization.format_of(*dict.fromkeys((module.name, schema.family.standard_name(module.name))))
        if module.name.endswith(("embed_tokens", ".gate", "weights_proj", "eh_proj")):
            return "plain"  # vLLM builds these unquantised, whatever the config says.
        if (form.bits, form.group) not in _STORAGE:
            raise UserError(
                f"{folder.path} holds {form.bits}-bit weights in groups of {form.group}, which cannot be verified"
            )
        storage = _STORAGE[form.bits, form.group]
        return "modelopt" if modelopt and storage == "nvfp4" else storage

    return storage_of


class _Scan:
    """Check each file's hash, scales and stored shapes in one pass. Without a hash, read only the scales and shapes."""

    def __init__(self, folder: CheckpointFolder, schema: Schema, digests: dict[str, Digest]) -> None:
        self._folder, self._modules, self._digests = folder, schema.modules, digests
        self.names = sorted({*digests, *folder.shards})

    def _scales_and_shapes(self, name: str) -> Iterator[tuple[str, Entry]]:
        for tensor, entry in self._folder.shards.get(name, {}).items():
            if is_scale(tensor, entry.dtype) or (tensor.endswith(".weight_shape") and entry[:2] == ("I64", (2,))):
                yield tensor, entry

    def nbytes(self, name: str) -> int:
        """Return how many bytes `faults` will read from this file."""
        digest = self._digests.get(name)
        return digest.bytes if digest else sum(entry.nbytes for _, entry in self._scales_and_shapes(name))

    def faults(self, name: str, reader: Reader) -> list[str]:
        path, digest, hasher = self._folder.path / name, self._digests.get(name), blake3()
        if not path.is_file():
            return [f"{path} is missing"]
        size, position, found = path.stat().st_size, 0, []
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # Check the disk, not the page cache.
            # The empty last entry makes the loop hash the bytes after the last scale.
            for tensor, entry in (*self._scales_and_shapes(name), ("", Entry("", (), size, size))):
                for data in reader.chunks(file, position if digest else entry.start, entry.start):
                    hasher.update(data)
                for data in reader.chunks(file, entry.start, position := entry.end):
                    hasher.update(data)
                    if entry.dtype != "I64":
                        found.append(scale_fault(tensor, entry.dtype, data))
                    elif (module := self._modules.get(tensor.rpartition(".")[0])) and (
                        (stored := data.view("<i8").tolist()) != [module.rows, module.columns]
                    ):
                        found.append(f"{tensor} says {stored}, and the config gives {[module.rows, module.columns]}")
        faults = [f"in {path}, {fault}" for fault in dict.fromkeys(found) if fault]
        if digest and digest != Digest(bytes=size, blake3=hasher.hexdigest()):
            faults.insert(0, f"{path} does not match its hash in the manifest")
        return faults


def _compare_shard(
    hybrid: CheckpointFolder,
    source: CheckpointFolder,
    schema: Schema,
    storage_of: Callable[[Module], Storage],
    shard: str,
    reader: Reader,
) -> dict[str, "Difference"]:
    from rigserve.checkpoint.compare import Comparison, Difference

    comparison, differences = Comparison(hybrid, source, reader), {}
    for tensor, entry in source.tensors_in(shard).items():
        module = schema.modules.get(tensor.removesuffix(".weight"))
        if module and module.source == "plain" and storage_of(module) != "plain":
            differences[tensor] = comparison.quantised(module, storage_of(module))
            continue
        # Any other tensor must be a copy or a reciprocal, even one that our own conversion would have quantised.
        for output in outputs_of(tensor, entry, {} if module and module.source == "plain" else schema.modules):
            present = output.name in hybrid.tensors
            differences[tensor] = comparison.copied(output) if present else Difference("missing", 1, False)
    return differences


@file_errors("read")
def verify(
    path: Path, source_path: Path | None, only: Collection[str] | None, limits: Limits, console: Console
) -> VerifyReport:
    """Check the checkpoint at `path`. If it holds just one host's files, `only` names those files."""
    if (manifest := Manifest.load(path)) and manifest.was_fetched and only is None and not source_path:
        only = manifest.files
    folder = CheckpointFolder(path, only)
    schema = Schema(folder)
    storage_of = _storage_by_config(folder, schema)
    source = source_path and _matching_source(source_path, folder, schema)
    digests = {
        name: each for name, each in (manifest.files if manifest else {}).items() if only is None or name in only
    }
    report = VerifyReport(
        len(folder.shards), len(folder.tensors), len(digests), folder.faults + schema.faults(storage_of)
    )
    comparable = not report.faults
    if schema.family.drafter_layers and not schema.has_mtp:
        console.print("The config names an MTP layer that the checkpoint lacks, so it cannot propose draft tokens.")
    if manifest:
        report.faults += [f"{path / shard} is not in the manifest" for shard in folder.shards if shard not in digests]
    report.faults += [f"{path / name} is missing" for name in only or () if not (path / name).is_file()]

    scan = _Scan(folder, schema, digests)
    found = run_jobs("Checking", scan.faults, scan.names, sum(map(scan.nbytes, scan.names)), limits, console)
    report.faults = list(dict.fromkeys(report.faults + [fault for faults in found.values() for fault in faults]))
    if source and comparable:
        import torch

        torch.set_num_threads(1)
        job = partial(_compare_shard, folder, source, schema, storage_of)
        total = sum(entry.nbytes for each in (folder, source) for entry in each.tensors.values())
        for differences in run_jobs("Comparing", job, source.shards, total, limits, console).values():
            report.differences |= differences
        report.faults += [
            f"the source's {tensor} is missing"
            if each.kind == "missing"
            else f"{tensor} differs from the source by more than the format explains ({each.relative_error:.2g})"
            for tensor, each in report.differences.items()
            if not each.ok
        ]
    return report


def _matching_source(path: Path, hybrid: CheckpointFolder, schema: Schema) -> CheckpointFolder:
    """Open the source, and raise UserError unless the hybrid has each of its modules in the same shape."""
    if hybrid.method != "compressed-tensors":
        raise UserError(f"{hybrid.path} is not a hybrid checkpoint; give the converted folder first, then --source")
    source, source_schema = open_source(path)
    if differing := [name for name, module in source_schema.modules.items() if schema.modules.get(name) != module]:
        raise UserError(f"{path} is not the source of {hybrid.path}: they differ in {summary(differing)}")
    return source
