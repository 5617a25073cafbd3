"""Convert a ModelOpt NVFP4 checkpoint to the hybrid format, in one pass over its shards."""

import errno
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from blake3 import blake3
from rich.console import Console

from rigserve.checkpoint.destination import Destination
from rigserve.checkpoint.folder import CheckpointFolder
from rigserve.checkpoint.manifest import VERSION, Digest, Manifest
from rigserve.checkpoint.progress import Limits, run_jobs
from rigserve.checkpoint.rewrite import ShardRewrite, is_dropped
from rigserve.checkpoint.schema import INT8_GROUP, NVFP4_GROUP, Schema
from rigserve.checkpoint.units import format_size
from rigserve.common.errors import UserError
from rigserve.patches.loader.reader import Reader
from rigserve.placement.models import exl3
from rigserve.placement.models.families.glm5 import CONVERTED_METHODS
from rigserve.placement.models.shards import CONFIG, INDEX, MANIFEST, companions, summary

_NOT_COPIED = (CONFIG, INDEX, "hf_quant_config.json", MANIFEST)
_CONFIG_BYTES = 1 << 16
"""This much is reserved for the quantization_config, which is built only after the free space has been checked."""


def open_source(path: Path) -> tuple[CheckpointFolder, Schema]:
    """Open a source checkpoint. Raise UserError unless it is complete and in the format that `convert` takes."""
    folder = CheckpointFolder(path)
    return folder, require_convertible(folder, path)


def require_convertible(folder: CheckpointFolder, path: object) -> Schema:
    """Return the source's schema. `path` names the source in an error."""
    if folder.config.get(exl3.KEY):
        raise UserError(f"{path} has EXL3 experts, which need no conversion; serve it as it is")
    schema = Schema(folder)
    if schema.is_flash:
        raise UserError(f"{path} is a GLM-5.3-Flash, which is served as it was downloaded; only GLM-5 is converted")
    if (method := folder.method) not in CONVERTED_METHODS:
        found = f"is in the {method!r} format" if method else "is not quantised"
        raise UserError(f"{path} {found}; the source must have NVFP4 experts from ModelOpt")
    if faults := folder.faults or schema.faults(lambda module: module.source):
        raise UserError(f"{path} is not a complete NVFP4 checkpoint: {summary(faults)}")
    for module in schema.modules.values():
        if module.columns % (group := {"int8": INT8_GROUP, "nvfp4": NVFP4_GROUP}.get(module.hybrid, 1)):
            raise UserError(f"{module.name} has {module.columns} columns, which do not divide into groups of {group}")
    return schema


def _fingerprint(folder: CheckpointFolder, schema: Schema) -> str:
    """Identify a checkpoint cheaply, by its config, its headers and the first 64 bytes of each weight to quantise."""
    hasher = blake3(json.dumps(folder.config, sort_keys=True).encode())
    for shard, entries in folder.shards.items():
        hasher.update(json.dumps([shard, entries]).encode())
        with (folder.path / shard).open("rb") as file:
            for tensor, entry in entries.items():
                if (module := schema.modules.get(tensor.removesuffix(".weight"))) and module.hybrid == "int8":
                    hasher.update(os.pread(file.fileno(), 64, entry.start))
    return hasher.hexdigest()


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def load_torch() -> None:
    """Import torch, which takes seconds and so waits until the checks have passed."""
    import torch

    torch.set_num_threads(1)  # Each shard gets one thread, so that `--threads` limits the total.


class HybridFiles:
    """Makes each file of the hybrid from the source's file of the same name, and from every shard's header."""

    def __init__(self, folder: CheckpointFolder, schema: Schema) -> None:
        self.folder, self.schema, source = folder, schema, folder.path
        self.copied = [name for name in companions(source) if name not in _NOT_COPIED]
        self.rewrites = {
            shard: ShardRewrite(source / shard, self.folder.tensors_in(shard), self.schema.modules)
            for shard in self.folder.shards
        }

    def _index(self) -> bytes:
        shards = {output.name: shard for shard, rewrite in self.rewrites.items() for output in rewrite.outputs}
        total = sum(rewrite.tensor_bytes for rewrite in self.rewrites.values())
        return _json({"metadata": {"total_size": total}, "weight_map": dict(sorted(shards.items()))})

    def _config(self) -> bytes:
        from rigserve.checkpoint.hybrid import quantization_config

        layers, mtp_layers = self.schema.family.num_hidden_layers, self.schema.family.drafter_layers
        changes: dict[str, Any] = {"quantization_config": quantization_config(layers, mtp_layers)}
        if mtp_layers and not self.schema.has_mtp:
            changes["num_nextn_predict_layers"] = 0  # Otherwise vLLM would build an MTP layer with no weights.
        return _json(self.folder.config | changes)

    def _notes(self) -> list[str]:
        """Tell the user what the source lacks, and what the conversion leaves out."""
        kept = {*self.rewrites, *self.copied, *_NOT_COPIED}
        skipped = sorted(repr(each.name) for each in self.folder.path.glob("[!.]*") if each.name not in kept)
        dropped = sum(map(is_dropped, self.folder.tensors))
        notes = {
            "The source has no MTP layer, so the result cannot propose draft tokens.": not self.schema.has_mtp,
            "The source has no tokenizer.": not any(name.startswith("tokenizer") for name in self.copied),
            f"Left out {dropped} scales of an FP8 KV cache, which the hybrid format does not use.": dropped,
            f"Left out {summary(skipped)}.": skipped,
        }
        return [note for note, applies in notes.items() if applies]

    def chunks(self, name: str, reader: Reader) -> Iterator[Any]:
        """Yield the bytes of the output that has this name."""
        if name in (CONFIG, INDEX):
            yield self._config() if name == CONFIG else self._index()
            return
        with (self.folder.path / name).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
            if rewrite := self.rewrites.get(name):
                yield from rewrite.stream(file, reader)
            else:
                yield from reader.chunks(file, 0, os.fstat(file.fileno()).st_size)
            # A container's memory limit counts the page cache, and this file is not read again.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class _Conversion(HybridFiles):
    def __init__(self, source: Path, target: Path) -> None:
        super().__init__(*open_source(source))
        self.fingerprint = _fingerprint(self.folder, self.schema)
        self.destination = Destination(target, self.fingerprint)

    def _convert_shard(self, shard: str, reader: Reader) -> Digest:
        digest = self.destination.write(shard, self.chunks(shard, reader))
        self.destination.write_receipt(self.rewrites[shard].path, digest)
        return digest

    def _damaged(self, files: dict[str, Digest], limits: Limits, console: Console) -> list[str]:
        """Read the outputs back, and return the names of those that are missing or do not have their digests."""

        def intact(name: str, reader: Reader) -> bool:
            return files[name].matches(self.destination.locate(name), reader)

        total = sum(digest.bytes for digest in files.values())
        return [name for name, ok in run_jobs("Checking", intact, files, total, limits, console).items() if not ok]

    def mend(self, manifest: Manifest, limits: Limits, console: Console) -> None:
        """Make each file again that does not match the manifest of an earlier run."""
        target, files = self.destination.path, manifest.files
        if unlisted := sorted({*self.rewrites, CONFIG, INDEX} - files.keys()):
            raise UserError(f"{target / MANIFEST} does not list {summary(unlisted)}; restore it, or name a new folder")
        if not (bad := self._damaged(files, limits, console)):
            return
        self.destination.make_room_to_mend([files[name].bytes for name in bad])
        console.print(f"Making {len(bad)} of {len(files)} files again: {summary(bad)}.")
        # A small file that differs may be the owner's edit.
        edited = [n for n in bad if n not in self.rewrites and self.destination.locate(n) == target / n]
        edited = [name for name in edited if (target / name).is_file()]

        def make_again(name: str, reader: Reader) -> None:
            self.destination.mend(name, self.chunks(name, reader), files[name], keep_old=name in edited)
            if name in edited:
                console.print(f"The changed {name} is kept as {name}.old.")

        load_torch()
        total = sum(self.rewrites[name].read_bytes for name in bad if name in self.rewrites)
        run_jobs("Converting", make_again, bad, total, limits, console)

    def build(self, limits: Limits, console: Console) -> Manifest:
        """Write every file that is not yet in the destination's work folder, and return their manifest."""
        source, index = self.folder.path, self._index()
        files = self.destination.finished_shards(rewrite.path for rewrite in self.rewrites.values())
        for shard in self._damaged(files, limits, console):
            del files[shard]
        todo = {shard: rewrite for shard, rewrite in self.rewrites.items() if shard not in files}
        sizes = [(source / name).stat().st_size for name in (*self.copied, CONFIG)] + [len(index), _CONFIG_BYTES]
        self.destination.make_room(files, sizes + [rewrite.nbytes for rewrite in todo.values()])
        resumed = f"Resuming: {len(files)} of {len(self.rewrites)} shards are done. " if files else ""
        writing = sum(rewrite.nbytes for rewrite in todo.values())
        console.print(f"{resumed}Writing {format_size(writing)} in {len(todo)} shards.", *self._notes(), sep="\n")

        load_torch()
        for name in (CONFIG, INDEX, *self.copied):
            files[name] = self.destination.write(name, self.chunks(name, Reader(limits.read_mb_s)))
        total = sum(rewrite.read_bytes for rewrite in todo.values())
        files |= run_jobs("Converting", self._convert_shard, todo, total, limits, console)
        return Manifest(version=VERSION, source=self.fingerprint, files=dict(sorted(files.items())))


def convert(source: Path, target: Path, limits: Limits, console: Console) -> Manifest:
    """Convert `source` into the folder `target`, and return the manifest.

    An unfinished conversion of the same source is resumed. In a finished one, only bad files are made again.
    """
    try:
        if Path(os.path.realpath(target)).is_relative_to(os.path.realpath(source)):
            raise UserError(f"{target} is or lies in the source, which is never written to; name a folder outside it")
        if os.path.lexists(target) and not target.is_dir():
            raise UserError(f"{target} is not a folder; name a new folder")
        conversion = _Conversion(source, target)
        with conversion.destination.locked():
            if manifest := conversion.destination.existing_manifest():
                conversion.mend(manifest, limits, console)
            else:
                manifest = conversion.build(limits, console)
            conversion.destination.publish(manifest)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(f"the disk of {target} is full; free some space, and the same command resumes") from None
        raise UserError(f"cannot convert: {error.filename or target}: {error.strerror}") from None
    return manifest
