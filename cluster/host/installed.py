"""Identify what is installed on this host: the packages, the driver and the checkpoint."""

import hashlib
import platform
from functools import cache
from importlib.metadata import distributions
from importlib.resources import files
from pathlib import Path
from typing import Any

from rigserve.cluster.host.readings import driver_version

_PACKAGES = ("rigserve", "vllm", "ray", "torch", "triton", "transformers", "nvidia-nccl")
_SAMPLES, _SAMPLE_BYTES = 4, 64 << 10


@cache
def versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that must match across a replica's hosts."""
    # Of two copies on the path, Python imports the first.
    found = {each.name.lower().replace("_", "-"): each.version for each in reversed(list(distributions()))}
    ours = {name: found[name] for name in sorted(found) if name.partition("-cu")[0] in _PACKAGES}
    return {"python": platform.python_version(), **ours}


@cache
def release() -> str:
    """Return an id of the code that runs on the cards. It hashes the plugin's source and the packages' versions."""
    digest = hashlib.sha256(repr([each for each in versions().items() if each[0] != "python"]).encode())
    for path in sorted(Path(str(files("rigserve.patches"))).rglob("*.py")):
        digest.update(path.read_bytes())
    return f"{versions()['rigserve']}+{digest.hexdigest()[:12]}"


def checkpoint_hash(folder: Path) -> str | None:
    """Hash the config and a few samples of each shard, or return None if the folder holds no shard.

    This tells checkpoints apart without reading hundreds of gigabytes. It does not show that one is intact.
    """
    if not (shards := sorted(folder.glob("*.safetensors"))):
        return None
    digest = hashlib.sha256((folder / "config.json").read_bytes())
    for shard in filter(Path.is_file, shards):
        size = shard.stat().st_size
        digest.update(f"{shard.name} {size}".encode())
        with shard.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(sample * max(0, size - _SAMPLE_BYTES) // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def installed(model_path: str) -> dict[str, Any]:
    """Return this host's package versions, driver version and checkpoint hash."""
    folder = Path(model_path).expanduser()
    return {"versions": versions(), "driver": driver_version(), "checkpoint_sha256": checkpoint_hash(folder)}
