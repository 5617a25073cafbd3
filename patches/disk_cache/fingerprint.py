"""This module hashes all that decides the bytes of a rank's pages, besides their tokens."""

import hashlib
import json
from pathlib import Path
from typing import Any

import vllm

from rigserve import patches
from rigserve.patches.kernels import tuning
from rigserve.placement.launch.settings import Launch

_LAYOUT_FIELDS = {"tp", "dcp", "stages", "mtp", "drafter", "draft_weights"}
_MODEL_FIELDS = ("model", "revision", "dtype", "quantization", "max_model_len", "disable_sliding_window")
_CACHE_FIELDS = ("cache_dtype", "mamba_cache_dtype", "mamba_ssm_cache_dtype", "block_size")


def _weight_files(folder: str) -> list[tuple[str, int, int]]:
    """A changed tensor shows in its file's time, which is far quicker to read than hundreds of gigabytes."""
    files = sorted(path for suffix in ("safetensors", "bin", "json") for path in Path(folder).glob(f"*.{suffix}"))
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def _plugin_source() -> str:
    files = sorted(Path(patches.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def fingerprint_of(vllm_config: Any, rank: int, part_bytes: list[int]) -> bytes:
    """Call this on the rank, once its tuning is active. `part_bytes` gives the size of each part of a page."""
    layout, model, cache = Launch.of(vllm_config).plan.layout, vllm_config.model_config, vllm_config.cache_config
    folders = [model.model, layout.drafter.path] if layout.drafter else [model.model]
    facts = {
        "weights": [*map(_weight_files, folders), getattr(model.hf_config, "_commit_hash", None)],
        "model": [model.hf_text_config.to_json_string(), *(getattr(model, name) for name in _MODEL_FIELDS)],
        "loader": vllm_config.load_config.load_format,
        "layout": [rank, layout.model_dump(mode="json", include=_LAYOUT_FIELDS)],
        "cache": [part_bytes, vllm_config.attention_config.backend, *(getattr(cache, name) for name in _CACHE_FIELDS)],
        "index keys": tuning.index_format(getattr(model.hf_text_config, "index_n_heads", 0)),
        "code": [vllm.__version__, _plugin_source()],
    }
    return hashlib.sha256(json.dumps(facts, default=str).encode()).digest()
