"""Pack the running rigserve as a wheel, so that every host gets exactly the code that wrote its configs."""

import io
import os
import zipfile
from collections.abc import Iterator
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path

from installer.records import Hash, RecordEntry
from installer.utils import Scheme, construct_record_file, copyfileobj_with_hashing

from rigserve import __version__

WHEEL_NAME = f"rigserve-{__version__}-py3-none-any.whl"

_INFO = f"rigserve-{__version__}.dist-info"


def _contents() -> Iterator[tuple[str, bytes]]:
    package = Path(str(files("rigserve")))
    # In a checkout some sub-packages are links, which `Path.rglob` would not follow.
    paths = (Path(folder, name) for folder, _, names in os.walk(package, followlinks=True) for name in names)
    for path in sorted(paths):
        if "__pycache__" not in path.parts:
            yield path.relative_to(package.parent).as_posix(), path.read_bytes()
    for name in ("METADATA", "WHEEL", "entry_points.txt"):
        yield f"{_INFO}/{name}", (distribution("rigserve").read_text(name) or "").encode()


def _record(contents: dict[str, bytes]) -> bytes:
    entries = [RecordEntry(f"{_INFO}/RECORD", None, None)]
    for name, data in contents.items():
        digest, size = copyfileobj_with_hashing(io.BytesIO(data), io.BytesIO(), "sha256")
        entries.append(RecordEntry(name, Hash("sha256", digest), size))
    return construct_record_file((Scheme("purelib"), entry) for entry in entries).read()


def pack_wheel() -> bytes:
    """Return the wheel. The same code gives the same bytes, so a host recognises a release that it already has."""
    contents, packed = dict(_contents()), io.BytesIO()
    with zipfile.ZipFile(packed, "w") as wheel:
        for name, data in (contents | {f"{_INFO}/RECORD": _record(contents)}).items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()
