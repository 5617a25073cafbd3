"""Pack the running rigserve as a wheel, so that every host gets the very code that wrote its configs."""

import base64
import hashlib
import io
import os
import zipfile
from collections.abc import Iterator
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path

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


def pack_wheel() -> bytes:
    """The same code gives the same bytes, by which a host knows a release that it already has."""
    contents, record = dict(_contents()), ""
    for name, data in contents.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        record += f"{name},sha256={digest},{len(data)}\n"
    contents[f"{_INFO}/RECORD"] = f"{record}{_INFO}/RECORD,,\n".encode()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as wheel:
        for name, data in contents.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()
