"""The folder that a conversion fills, kept so that it can be cut off at any moment.

Files are built in a hidden sub-folder, and a shard gets a receipt once it is on the disk. The manifest is built last
and moved up first; the config is moved up last, and until then nothing takes the folder for a model.
"""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from blake3 import blake3
from pydantic import BaseModel, ValidationError

from rigserve.checkpoint.folder import WORK
from rigserve.checkpoint.manifest import MANIFEST, Digest, Manifest
from rigserve.checkpoint.units import format_size
from rigserve.common.errors import UserError
from rigserve.placement.models.shards import CONFIG

_FLUSH_BYTES = 64 << 20
_SPARE_BYTES = 1 << 20
"""For the manifest and the folders themselves."""
_SPARE_BYTES_A_FILE = 8192
"""A receipt's block, and the file's own last one."""


class _Receipt(BaseModel):
    source: str
    stamp: str
    digest: Digest


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Destination:
    def __init__(self, path: Path, fingerprint: str) -> None:
        self.path, self._fingerprint = path, fingerprint
        self._files, self._receipts = path / WORK / "files", path / WORK / "receipts"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder if need be. If it is still empty at the end, it goes again."""
        made = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                made = False
                raise UserError(f"another conversion is writing to {self.path}") from None
            if any(path.is_symlink() for path in (self.path / WORK, self._files, self._receipts)):
                raise UserError(f"{self.path / WORK} is or holds a link, which no conversion made; name a new folder")
            yield
        finally:
            if made:
                with suppress(OSError):
                    self.path.rmdir()
            os.close(descriptor)

    def built(self) -> Manifest | None:
        """The manifest, if an earlier run built every file. Raises `UserError` if the folder is someone else's."""
        manifest = Manifest.of(self.path)
        if manifest and manifest.source != self._fingerprint:
            raise UserError(f"{self.path} holds the conversion of another checkpoint; name a new folder")
        if not manifest and (others := {path.name for path in self.path.iterdir()} - {WORK, "lost+found"}):
            raise UserError(f"{self.path} is not empty (it holds {min(others)!r}); name a new folder")
        return manifest

    def _stamp(self, origin: Path) -> str:
        """Changes when the source shard, its output or the converter does."""
        stats = origin.stat(), (self._files / origin.name).stat()
        return " ".join([version("rigserve"), *(f"{stat.st_size}@{stat.st_mtime_ns}" for stat in stats)])

    def finished(self, origins: Iterable[Path]) -> dict[str, Digest]:
        """The shards that an earlier run made of these very files."""
        done, sources = {}, set()
        for origin in origins:
            # A power cut can leave a receipt torn, and then its shard is simply made again.
            with suppress(FileNotFoundError, ValidationError):
                receipt = _Receipt.model_validate_json((self._receipts / origin.name).read_bytes())
                sources.add(receipt.source)
                if receipt.stamp == self._stamp(origin):
                    done[origin.name] = receipt.digest
        if not done and self._fingerprint not in sources and any(self._receipts.glob("*")):
            raise UserError(f"{self.path} holds an unfinished conversion of another checkpoint; name a new folder")
        return done

    def make_room(self, done: Iterable[str], sizes: list[int]) -> None:
        """Deletes what earlier runs left half made, and checks that files of these sizes will fit."""
        for path in set(self._files.glob("*")) - {self._files / name for name in done}:
            path.unlink()
        needed = sum(sizes) + _SPARE_BYTES_A_FILE * len(sizes) + _SPARE_BYTES
        if needed > (free := shutil.disk_usage(self.path).free):
            raise UserError(
                f"{self.path} needs {format_size(needed)}, and its disk has {format_size(free)} free; "
                f"free {format_size(needed - free)} or name a folder on another disk"
            )
        for folder in (self._files, self._receipts):
            folder.mkdir(parents=True, exist_ok=True)

    def write(self, name: str, pieces: Iterable[Any]) -> Digest:
        hasher, unflushed = blake3(), 0
        with (self._files / name).open("xb") as file:
            for piece in pieces:
                hasher.update(piece)
                unflushed += file.write(piece)
                if unflushed >= _FLUSH_BYTES:
                    # Starts writing to the disk now, and drops what is already there from the page cache.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                    unflushed = 0
            file.flush()
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return Digest(bytes=file.tell(), blake3=hasher.hexdigest())

    def acknowledge(self, origin: Path, digest: Digest) -> None:
        receipt = _Receipt(source=self._fingerprint, stamp=self._stamp(origin), digest=digest)
        (self._receipts / origin.name).write_text(receipt.model_dump_json())

    def publish(self, manifest: Manifest) -> None:
        """May be called again after a cut, or on a folder that is already whole."""
        if not (self.path / MANIFEST).exists():
            self.write(MANIFEST, [manifest.model_dump_json(indent=2).encode()])
            _sync(self._files)
            self._move_up(MANIFEST)
            _sync(self.path)
        for name in sorted(manifest.files, key=lambda name: name == CONFIG):
            if name == CONFIG:
                _sync(self.path)
            if (self._files / name).exists():
                self._move_up(name)
            if not (self.path / name).is_file() or (self.path / name).stat().st_size != manifest.files[name].bytes:
                raise UserError(f"{self.path / name} has changed or gone since it was converted; name a new folder")
        _sync(self.path)
        if (self.path / WORK).exists():
            shutil.rmtree(self.path / WORK)

    def _move_up(self, name: str) -> None:
        if os.path.lexists(self.path / name):
            raise UserError(f"{self.path / name} is not this conversion's; move it away, then run this command again")
        (self._files / name).rename(self.path / name)
