"""Write a conversion's output so that it can be interrupted at any moment and resumed.

Files are built in a hidden work folder, and each shard gets a receipt once it is synced to disk. The manifest is built
last and moved into the destination first. The config is moved last, so nothing takes a partial result for a model.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
from blake3 import blake3
from pydantic import BaseModel, ValidationError

from rigserve.checkpoint.folder import WORK_FOLDER
from rigserve.checkpoint.manifest import Digest, Manifest
from rigserve.checkpoint.units import format_size
from rigserve.common.errors import UserError
from rigserve.common.files import sync_folder
from rigserve.placement.models.shards import CONFIG, MANIFEST

_FLUSH_BYTES = 64 << 20
_SPARE_BYTES = 1 << 20
"""This much is reserved for the manifest and the folders themselves."""
_SPARE_BYTES_PER_FILE = 8192
"""Each file needs a disk block for its receipt, and its own last block may be partly empty."""


def require_space(folder: Path, sizes: list[int]) -> None:
    needed = sum(sizes) + _SPARE_BYTES_PER_FILE * len(sizes) + _SPARE_BYTES
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"{folder} needs {format_size(needed)}, and its disk has {format_size(free)} free; "
            f"free {format_size(needed - free)} or name a folder on another disk"
        )


def write_synced(path: Path, chunks: Iterable[Any]) -> Digest:
    hasher, unflushed = blake3(), 0
    with path.open("xb") as file:
        for chunk in chunks:
            hasher.update(chunk)
            unflushed += file.write(chunk)
            if unflushed >= _FLUSH_BYTES:
                # This starts writeback now, and drops the pages already written from the page cache.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                unflushed = 0
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return Digest(bytes=file.tell(), blake3=hasher.hexdigest())


class _Receipt(BaseModel):
    """A receipt records that one shard was converted, and from which source."""

    source: str
    stamp: str
    digest: Digest


class Destination:
    """Manage the output folder for the source that has this fingerprint."""

    def __init__(self, path: Path, fingerprint: str) -> None:
        self.path, self._work, self._fingerprint = path, path / WORK_FOLDER, fingerprint
        self._files, self._receipts = self._work / "files", self._work / "receipts"
        self._mended = self._work / "mended"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder against other conversions. Create it if necessary, and then remove it if it ends up empty."""
        created = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            # The lock is on the folder itself, because a lock file would be left among the checkpoint's files.
            if not filelock.lock_descriptor(descriptor, blocking=False):
                created = False
                raise UserError(f"another conversion is writing to {self.path}")
            if any(path.is_symlink() for path in (self._work, self._files, self._receipts, self._mended)):
                raise UserError(f"{self._work} is or holds a link, which no conversion made; name a new folder")
            yield
        finally:
            if created:
                with suppress(OSError):
                    self.path.rmdir()
            os.close(descriptor)

    def existing_manifest(self) -> Manifest | None:
        """Return the manifest if an earlier run built every file. Raise UserError if the folder holds other data."""
        manifest = Manifest.load(self.path)
        if manifest and manifest.source != self._fingerprint:
            raise UserError(f"{self.path} holds the conversion of another checkpoint; name a new folder")
        if not manifest and (others := {path.name for path in self.path.iterdir()} - {WORK_FOLDER, "lost+found"}):
            raise UserError(f"{self.path} is not empty (it holds {min(others)!r}); name a new folder")
        return manifest

    def _stamp(self, shard: Path) -> str:
        """Return a string that changes when the source shard, its output or rigserve's version changes."""
        stats = shard.stat(), (self._files / shard.name).stat()
        return " ".join([version("rigserve"), *(f"{stat.st_size}@{stat.st_mtime_ns}" for stat in stats)])

    def finished_shards(self, shards: Iterable[Path]) -> dict[str, Digest]:
        """Return the digests of the outputs that an earlier run made from these source shards, if still unchanged."""
        done, sources = {}, set()
        for shard in shards:
            # A power cut can leave a receipt half written. Its shard is then converted again.
            with suppress(FileNotFoundError, ValidationError):
                receipt = _Receipt.model_validate_json((self._receipts / shard.name).read_bytes())
                sources.add(receipt.source)
                if receipt.stamp == self._stamp(shard):
                    done[shard.name] = receipt.digest
        if not done and self._fingerprint not in sources and any(self._receipts.glob("*")):
            raise UserError(f"{self.path} holds an unfinished conversion of another checkpoint; name a new folder")
        return done

    def locate(self, name: str) -> Path:
        """Return where an output is: in the work folder until it is published, and then in the destination."""
        return self._files / name if (self._files / name).exists() else self.path / name

    def make_room(self, done: Iterable[str], sizes: list[int]) -> None:
        """Delete the work files that are not in `done`, and check that new files of these sizes will fit."""
        for path in set(self._files.glob("*")) - {self._files / name for name in done}:
            path.unlink()
        require_space(self.path, sizes)
        for folder in (self._files, self._receipts):
            folder.mkdir(parents=True, exist_ok=True)

    def make_room_to_mend(self, sizes: list[int]) -> None:
        """Delete what an interrupted mending left, and check that new files of these sizes will fit."""
        for path in self._mended.glob("*"):
            path.unlink()
        require_space(self.path, sizes)
        self._mended.mkdir(parents=True, exist_ok=True)

    def write(self, name: str, chunks: Iterable[Any]) -> Digest:
        """Write a new file in the work folder, sync it to disk, and return its size and hash."""
        return write_synced(self._files / name, chunks)

    def mend(self, name: str, chunks: Iterable[Any], wanted: Digest, keep_old: bool) -> None:
        """Replace a bad output, if the new one has the digest `wanted`. `keep_old` renames the bad one `NAME.old`."""
        new, old = self._mended / name, self.locate(name)
        if write_synced(new, chunks) != wanted:
            new.unlink()
            raise UserError(
                f"{old} does not come out as it did before, so the source or rigserve has changed since; "
                "restore the source's file, or name a new folder"
            )
        if keep_old:
            old.replace(f"{old}.old")
        new.replace(old)

    def write_receipt(self, shard: Path, digest: Digest) -> None:
        """Record that this source shard is converted, so that a later run can skip it."""
        receipt = _Receipt(source=self._fingerprint, stamp=self._stamp(shard), digest=digest)
        (self._receipts / shard.name).write_text(receipt.model_dump_json())

    def publish(self, manifest: Manifest) -> None:
        """Move the files out of the work folder. It is safe to repeat this after an interruption or a success."""
        if not (self.path / MANIFEST).exists():
            self.write(MANIFEST, [manifest.model_dump_json(indent=2).encode()])
            sync_folder(self._files)
            self._move_up(MANIFEST)
            sync_folder(self.path)
        for name in sorted(manifest.files, key=lambda name: name == CONFIG):
            if name == CONFIG:
                sync_folder(self.path)
            if (self._files / name).exists():
                self._move_up(name)
            if not (self.path / name).is_file() or (self.path / name).stat().st_size != manifest.files[name].bytes:
                raise UserError(f"{self.path / name} has changed or gone since it was converted; run this again")
        sync_folder(self.path)
        if self._work.exists():
            shutil.rmtree(self._work)

    def _move_up(self, name: str) -> None:
        if os.path.lexists(self.path / name):
            raise UserError(f"{self.path / name} is not this conversion's; move it away, then run this command again")
        (self._files / name).rename(self.path / name)
