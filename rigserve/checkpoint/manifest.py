"""The manifest records the size and hash of each file in a converted or fetched checkpoint.

Users keep their checkpoints across releases, so a field may be added but never changed.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Self

from blake3 import blake3
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, field_validator

from rigserve.checkpoint.folder import read_json
from rigserve.common.errors import UserError
from rigserve.common.files import refuse_later_version
from rigserve.common.invalid import InvalidValue
from rigserve.patches.loader.reader import Reader
from rigserve.placement.models.shards import MANIFEST, is_plain_name

VERSION = 1


class Digest(BaseModel):
    model_config = ConfigDict(frozen=True)

    bytes: NonNegativeInt
    blake3: str = Field(pattern=r"^[0-9a-f]{64}$")

    @classmethod
    def of(cls, path: Path, reader: Reader) -> Self:
        """Sync a file to the disk, and return its size and hash."""
        hasher, size = blake3(), path.stat().st_size
        with path.open("rb") as file:
            os.fsync(file.fileno())
            for data in reader.chunks(file, 0, size):
                hasher.update(data)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return cls(bytes=size, blake3=hasher.hexdigest())

    def matches(self, path: Path, reader: Reader) -> bool:
        """Return whether the file on the disk has this size and hash. One that cannot be read through does not."""
        if not path.is_file() or path.stat().st_size != self.bytes:
            return False
        hasher = blake3()
        with path.open("rb") as file, suppress(UserError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # Check the disk, not the page cache.
            for data in reader.chunks(file, 0, self.bytes):
                hasher.update(data)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return hasher.hexdigest() == self.blake3


class Manifest(BaseModel):
    version: int = Field(ge=1)
    source: str
    """This is the source checkpoint's fingerprint, or for a fetched one its repository and commit."""
    files: dict[str, Digest] = Field(min_length=1)

    @field_validator("files")
    @classmethod
    def _inside_the_folder(cls, files: dict[str, Digest]) -> dict[str, Digest]:
        for name in files:
            if not is_plain_name(name):
                raise ValueError(f"{name[:120]!r} is not a file in that folder")
        return files

    @property
    def was_fetched(self) -> bool:
        """A fetched checkpoint may have only some of the shards, and its manifest lists only those."""
        return "@" in self.source

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """Return the folder's manifest, or None if it has none. Raise UserError if it is damaged or too new."""
        if not (path := folder / MANIFEST).exists():
            return None
        data = read_json(path)
        refuse_later_version(data, VERSION, path)
        try:
            return cls.model_validate(data)
        except ValidationError as invalid:
            raise UserError(f"{path} is damaged at {InvalidValue(invalid)}") from None
