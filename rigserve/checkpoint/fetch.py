"""Download the part of a checkpoint that one host needs, and convert each shard as it arrives.

A file is recorded in the manifest and then moved into the folder, so the folder only ever holds whole files. The config
comes last, so that nothing takes a first, unfinished fetch for a model.
"""

import errno
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import filelock
from rich.console import Console

from rigserve.checkpoint.convert import HybridFiles, load_torch, require_convertible
from rigserve.checkpoint.destination import require_space, write_synced
from rigserve.checkpoint.folder import CheckpointFolder
from rigserve.checkpoint.hub import Repository, Source
from rigserve.checkpoint.manifest import VERSION, Digest, Manifest
from rigserve.checkpoint.progress import Limits, run_jobs
from rigserve.checkpoint.units import format_size
from rigserve.common.errors import UserError
from rigserve.common.files import save_durably, sync_folder
from rigserve.patches.loader.reader import Reader
from rigserve.placement.models.config import config_from_folder
from rigserve.placement.models.families.glm5 import as_converted
from rigserve.placement.models.headers import Entry, read_entries
from rigserve.placement.models.shards import CONFIG, INDEX, MANIFEST, read_index

WORK_FOLDER = ".rigserve-fetching"
_LOCK_S = 48 * 3600
_HEADERS_AT_ONCE = 8

Choice = Callable[[Path], list[str]]
"""Given a folder with the checkpoint's config and index, this returns the shards to fetch."""


class _RemoteFolder(CheckpointFolder):
    """Has the small files on the disk, and the shards' headers from the hub."""

    def __init__(self, path: Path, headers: dict[str, dict[str, Entry]]) -> None:
        self._headers = headers
        super().__init__(path, index={tensor: shard for shard, own in headers.items() for tensor in own})

    def read_entries(self, shard: str) -> dict[str, Entry]:
        if shard not in self._headers:
            raise UserError(f"{shard} is missing")
        return self._headers[shard]


def all_shards(folder: Path) -> list[str]:
    return sorted(set(read_index(folder).values()))


def fetch(source: Source, target: Path, choose: Choice, limits: Limits, console: Console) -> Manifest:
    """Make `target` hold the chosen shards and every small file. If it does already, the hub is not asked."""
    try:
        with _locked(target, console):
            manifest = _earlier_manifest(target, source)
            if manifest and source.revision in (None, Source.parse(manifest.source).revision):
                source = Source.parse(manifest.source)  # A fetch goes on at the commit at which it began.
                if _holds(target, manifest, CONFIG) and all(
                    _holds(target, manifest, name) for name in {*choose(target), *_small_files(manifest)}
                ):
                    return manifest
            return _Fetch(Repository(source), target, manifest, limits, console).run(choose)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(f"the disk of {target} is full; free some space, and the fetch resumes") from None
        raise UserError(f"cannot fetch into {error.filename or target}: {error.strerror or error}") from None


@contextmanager
def _locked(target: Path, console: Console) -> Iterator[None]:
    """Lock the folder itself. Two replicas that share a host take turns."""
    target.mkdir(parents=True, exist_ok=True)
    descriptor, deadline_s = os.open(target, os.O_RDONLY | os.O_DIRECTORY), time.monotonic() + _LOCK_S
    try:
        if not filelock.lock_descriptor(descriptor, blocking=False):
            console.print(f"Waiting for another fetch into {target}.")
            while not filelock.lock_descriptor(descriptor, blocking=False):
                if time.monotonic() > deadline_s:
                    raise UserError(f"another fetch has held {target} for {_LOCK_S // 3600} hours")
                time.sleep(1)
        yield
    finally:
        os.close(descriptor)


def _earlier_manifest(target: Path, source: Source) -> Manifest | None:
    manifest = Manifest.load(target)
    if manifest and manifest.source.partition("@")[0] == source.repository:
        return manifest
    if {path.name for path in target.iterdir()} - {WORK_FOLDER, "lost+found", f".{MANIFEST}.partial"}:
        raise _holds_another(target, manifest, source)
    return None


def _holds_another(target: Path, manifest: Manifest | None, source: Source) -> UserError:
    held = manifest.source if manifest and manifest.was_fetched else "other files"
    return UserError(f"{target} holds {held}, and not {source}; name another folder, or delete that one")


def _small_files(manifest: Manifest) -> list[str]:
    return [name for name in manifest.files if not name.endswith(".safetensors")]


def _holds(target: Path, manifest: Manifest | None, name: str) -> bool:
    """Return whether an earlier run left this file. A small one may have been edited since, and stays as it is."""
    if not (manifest and name in manifest.files and (target / name).is_file()):
        return False
    return not name.endswith(".safetensors") or (target / name).stat().st_size == manifest.files[name].bytes


class _Fetch:
    def __init__(
        self, repository: Repository, target: Path, manifest: Manifest | None, limits: Limits, console: Console
    ) -> None:
        if manifest and manifest.source != str(repository.source):
            raise _holds_another(target, manifest, repository.source)
        self.repository, self.target, self.manifest = repository, target, manifest
        self.limits, self.console = limits, console
        self._downloads = target / WORK_FOLDER / str(repository.source.revision)
        self._outputs = target / WORK_FOLDER / "outputs"
        self._recording, self._disk_reader = threading.Lock(), Reader(limits.read_mb_s)
        self._hybrid: HybridFiles | None = None

    def run(self, choose: Choice) -> Manifest:
        files, remote_shards = self.repository.files, self.repository.shards
        shutil.rmtree(self._outputs, ignore_errors=True)
        for folder in (self._downloads, self._outputs):
            folder.mkdir(parents=True, exist_ok=True)
        small = [name for name in files if name not in remote_shards and name != MANIFEST]
        for name in small:
            self.repository.download(name, self._downloads / name, Reader(self.limits.read_mb_s))
        shards = choose(self._downloads) if INDEX in files else remote_shards
        if absent := set(shards) - set(remote_shards):
            raise UserError(f"{self.repository.source} lacks {min(absent)}, which its index lists")
        if as_converted(config_from_folder(self._downloads)):
            self._hybrid = self._plan_conversion()
            small = [CONFIG, INDEX, *self._hybrid.copied]

        todo = [name for name in shards if not _holds(self.target, self.manifest, name)]
        remaining = sum(files[name].size - self._downloaded(name) for name in todo)
        self._require_space(todo, small)
        converting = ", and converting each as it arrives" if self._hybrid else ""
        self.console.print(
            f"Downloading {format_size(remaining)} in {len(todo)} of {len(remote_shards)} shards from "
            f"{self.repository.endpoint}/{self.repository.source}{converting}."
        )
        if self._hybrid:
            load_torch()
        small = [name for name in small if not _holds(self.target, self.manifest, name)]
        for name in set(small) - {CONFIG}:
            self._place(name)
        run_jobs("Downloading", self._fetch_shard, todo, remaining, self.limits, self.console)
        if CONFIG in small:
            self._place(CONFIG)
        shutil.rmtree(self.target / WORK_FOLDER)
        assert self.manifest
        return self.manifest

    def _plan_conversion(self) -> HybridFiles:
        """Check the whole source before any weights are downloaded. The hybrid's index needs every header too."""
        shards = self.repository.shards
        with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
            headers = dict(zip(shards, pool.map(self.repository.entries, shards), strict=True))
        folder = _RemoteFolder(self._downloads, headers)
        return HybridFiles(folder, require_convertible(folder, str(self.repository.source)))

    def _downloaded(self, name: str) -> int:
        return path.stat().st_size if (path := self._downloads / name).exists() else 0

    def _require_space(self, shards: list[str], small: list[str]) -> None:
        """Require room for the results, and for the sources that are being converted at one time."""
        sizes = [self.repository.files[name].size for name in shards]
        if self._hybrid:
            sizes = [self._hybrid.rewrites[name].nbytes for name in shards] + sorted(sizes)[-self.limits.threads :]
        require_space(self.target, [*sizes, *map(self._downloaded, small), -sum(map(self._downloaded, shards))])

    def _fetch_shard(self, name: str, reader: Reader) -> None:
        self.repository.download(name, self._downloads / name, reader)
        if self._hybrid and read_entries(self._downloads / name) != self._hybrid.folder.shards[name]:
            raise UserError(f"the header of {name} was damaged on its way from the hub; the fetch resumes if run again")
        self._place(name)
        (self._downloads / name).unlink(missing_ok=True)

    def _place(self, name: str) -> None:
        """Move a downloaded file into the folder, converted if need be."""
        if self._hybrid:
            path = self._outputs / name
            digest = write_synced(path, self._hybrid.chunks(name, self._disk_reader))
        else:
            path = self._downloads / name
            digest = Digest.of(path, self._disk_reader)
        with self._recording:
            files = dict(sorted(((self.manifest.files if self.manifest else {}) | {name: digest}).items()))
            self.manifest = Manifest(version=VERSION, source=str(self.repository.source), files=files)
            save_durably(self.target / MANIFEST, self.manifest.model_dump_json(indent=2), 0o644)
        path.replace(self.target / name)
        sync_folder(self.target)
