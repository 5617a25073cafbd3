"""This module lists what decides a rank's weights, so that nothing made from other weights is used again."""

import hashlib
import json
from pathlib import Path
from typing import Any

import vllm

from rigserve.placement.launch.settings import Launch

_MODEL_FIELDS = ("model", "revision", "dtype", "quantization")


def _weight_files(folder: str) -> list[tuple[str, int, int]]:
    """A changed tensor shows in its file's time, which is far quicker to read than hundreds of gigabytes."""
    files = sorted(path for suffix in ("safetensors", "bin", "json") for path in Path(folder).glob(f"*.{suffix}"))
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def _plugin_source() -> str:
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def fingerprint(vllm_config: Any, rank: int, **more_facts: object) -> bytes:
    """Return a hash of the checkpoint, the rank's part of it, the code that loads it, and `more_facts`."""
    layout, model = Launch.of(vllm_config).plan.layout, vllm_config.model_config
    folders = [model.model, layout.drafter.path] if layout.drafter else [model.model]
    facts = {
        "weights": [*map(_weight_files, folders), getattr(model.hf_config, "_commit_hash", None)],
        "model": [model.hf_text_config.to_json_string(), *(getattr(model, name) for name in _MODEL_FIELDS)],
        "loader": vllm_config.load_config.load_format,
        "layout": [rank, layout.weight_settings],
        "code": [vllm.__version__, _plugin_source()],
    }
    return hashlib.sha256(json.dumps(facts | more_facts, default=str).encode()).digest()
