"""Time `rigserve checkpoint convert` against `cp` on the same files, and measure its peak memory.

    python -m scripts.bench_convert --gib 1 10 --folder /a/disk/with/room

The source has GLM-5.3's expert size, and the same proportions of experts, weights to quantise and other bytes. Every
run starts with the source out of the page cache. `convert` syncs its files, so `cp` is timed with and without `sync`.
"""

import argparse
import json
import math
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from rigserve.placement.models.families.glm5 import GLM_5

SHARD_BYTES = 512 << 20
"""This is a third of a published shard's size, so that the 1 GiB source still has work for two threads."""
# These sizes give about 1 GiB per layer. The embedding and the head supply the bytes that are copied unchanged.
LAYER = {"n_routed_experts": 44, "n_shared_experts": 0, "num_attention_heads": 9, "index_topk_freq": 1}
VOCABULARY_PER_LAYER = 1500


class Run(NamedTuple):
    seconds: float
    peak_mib: float


def write_source(folder: Path, gib: int) -> None:
    """Write a random NVFP4 checkpoint of about `gib` GiB."""
    import torch
    from safetensors.torch import save_file

    from rigserve.checkpoint.folder import CheckpointFolder
    from rigserve.checkpoint.hybrid import DTYPES
    from rigserve.checkpoint.schema import Schema, parts_of
    from rigserve.placement.models.shards import INDEX

    sizes = {"num_hidden_layers": gib, "vocab_size": VOCABULARY_PER_LAYER * gib, "first_k_dense_replace": 0}
    config = GLM_5 | LAYER | sizes | {"num_nextn_predict_layers": 0, "quantization_config": {"quant_algo": "NVFP4"}}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / INDEX).write_text(json.dumps({"weight_map": {"none yet": "none.safetensors"}}))
    schema = Schema(CheckpointFolder(folder))
    tensors = [(name, "BF16", shape, "plain") for name, shape in schema.plain_tensors()]
    for module in schema.modules.values():
        for name, part in parts_of(module, module.source).items():
            tensors.append((f"{module.name}.{name}", part.dtypes[0], part.shapes[0], module.hybrid))

    torch.manual_seed(0)
    nbytes: Counter[str] = Counter()
    index: dict[str, str] = {}
    shard, count = {}, 0
    for position, (name, dtype, shape, storage) in enumerate(tensors, 1):
        if dtype == "U8":
            shard[name] = torch.empty(math.prod(shape) // 8, dtype=torch.int64).random_().view(torch.uint8).view(shape)
        else:
            shard[name] = (torch.randn(shape) if dtype == "BF16" else torch.rand(shape) + 1).to(DTYPES[dtype])
        nbytes[storage] += shard[name].nbytes
        if nbytes.total() >= (count + 1) * SHARD_BYTES or position == len(tensors):
            save_file(shard, folder / f"model-{count:05}.safetensors")
            index |= dict.fromkeys(shard, f"model-{count:05}.safetensors")
            shard, count = {}, count + 1
    (folder / INDEX).write_text(json.dumps({"weight_map": index}))
    parts = ", ".join(f"{size / nbytes.total():.1%} {storage}" for storage, size in nbytes.most_common())
    print(f"\n{nbytes.total() / 2**30:.2f} GiB in {count} shards; by format in the hybrid: {parts}", flush=True)


def timed(*command: object) -> Run:
    began = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        stderr = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(stderr.decode())
    return Run(time.perf_counter() - began, usage.ru_maxrss / 1024)


def start_cold(source: Path, target: Path) -> None:
    """Delete the target, and drop the source from the page cache."""
    shutil.rmtree(target, ignore_errors=True)
    timed("sync", "--file-system", source)
    for path in source.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(source: Path, target: Path, threads: int, rounds: int) -> None:
    runs: dict[str, list[Run]] = {name: [] for name in ("cp", "cp and sync", "convert", "its imports")}
    for _ in range(rounds):
        start_cold(source, target)
        runs["cp"].append(copied := timed("cp", "--recursive", "--reflink=never", source, target))
        runs["cp and sync"].append(copied._replace(seconds=copied.seconds + timed("sync", *target.iterdir()).seconds))
        start_cold(source, target)
        convert = ("checkpoint", "convert", source, target, "--threads", threads)
        runs["convert"].append(timed(sys.executable, "-m", "rigserve", *convert))
        runs["its imports"].append(timed(sys.executable, "-c", "import rigserve.cli.main, rigserve.checkpoint.hybrid"))
    seconds = {name: statistics.median(run.seconds for run in each) for name, each in runs.items()}
    for name, each in runs.items():
        spread = f"{min(each).seconds:.1f} to {max(each).seconds:.1f}"
        peak = "" if name.startswith("cp") else f", peak {max(run.peak_mib for run in each):.0f} MiB"
        print(f"  {name:12} {seconds[name]:6.1f} s ({spread}){peak}")
    for peer in ("cp", "cp and sync"):
        whole, after = seconds["convert"], seconds["convert"] - seconds["its imports"]
        print(f"  speed relative to {peer}: {seconds[peer] / whole:.2f}, or {seconds[peer] / after:.2f} after imports")
    print(f"  load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gib", type=int, nargs="+", default=[1, 10], help="the sizes of the sources, in GiB")
    parser.add_argument("--folder", type=Path, help="where to work; it needs twice the largest size free")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for gib in args.gib:
        with tempfile.TemporaryDirectory(dir=args.folder, prefix="bench-convert-") as scratch:
            # A child's peak memory starts at its parent's, so this process must stay small.
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(write_source, (Path(scratch, "source"), gib))
            measure(Path(scratch, "source"), Path(scratch, "target"), args.threads, args.rounds)


if __name__ == "__main__":
    main()
