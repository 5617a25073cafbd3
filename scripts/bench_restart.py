"""Time a restart that finds its weights on the card beside a start that reads them, and then time the disk cache.

    python -m scripts.bench_restart /a/folder/with/50GB --as-ampere

One stage of random weights is served with the product's defaults. It starts twice from the checkpoint, so that the
second start has warm compile caches. A restart is timed from killing the rank to the next token of a new request.
Any other argument goes to vLLM.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
import pynvml
from rich.console import Console

from rigserve import app
from rigserve.bench.ampere import run_as_ampere
from rigserve.cluster.host.this_host import visible_host
from rigserve.cluster.runtime.local import on_loopback
from rigserve.embedded import deploy, free_port, serving
from rigserve.models import read_shape
from rigserve.placement import planner
from rigserve.placement.hardware.logical import logical_host
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.launch.settings import DISK_CACHE_VARIABLE
from rigserve.placement.options import PlanOptions
from rigserve.serve_apps.protocol.service import Service

WAIT_S = 900
PREFILLS = 9
SHORT_PROMPT = list(range(64, 90))


class Site:
    """This is the client of one served model. It also reads the replica's record, and kills its rank."""

    def __init__(self, url: str) -> None:
        self._http = httpx.Client(base_url=url, trust_env=False, timeout=WAIT_S)

    def greedy(self, prompt: list[int], tokens: int) -> list[int]:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        reply = self._http.post("/v1/completions", json=body).raise_for_status()
        return list(reply.json()["choices"][0]["token_ids"])

    def first_token_s(self, prompt: list[int]) -> float:
        began = time.perf_counter()
        self.greedy(prompt, 1)
        return time.perf_counter() - began

    def record(self, other_than: str = "") -> Any:
        """Wait for a replica that serves, and forget the crashes, after which a restart would pause."""
        from rigserve.cluster.state.replicas import read_records

        deadline = time.monotonic() + WAIT_S
        while not (found := [each for each in read_records()[0] if each.serving and each.name != other_than]):
            if time.monotonic() > deadline:
                raise TimeoutError("no replica serves")
            time.sleep(0.2)
        for crash in read_records()[1]:
            crash.forget()
        return found[0]

    def pool_tokens(self) -> int:
        return int(self._http.get("/status.json").raise_for_status().json()["models"][0]["replicas"][0]["pool_tokens"])

    def restart(self) -> dict[str, Any]:
        """Kill the rank, and return the figures of the start that follows."""
        before, began = self.record().name, time.perf_counter()
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if "ray::Rank" in " ".join(process.cmdline()):
                    process.kill()
        self.greedy(SHORT_PROMPT, 1)
        took_s, record = time.perf_counter() - began, self.record(before)
        return {"next_token_s": took_s, "kept": bool(record.kept_stages), "phases_s": record.start_s}


def show(what: str, **figures: Any) -> None:
    print(what, json.dumps(json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 3))), flush=True)


def card_used_mib() -> int | None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used >> 20)
    return None


def long_prompt(seed: int, tokens: int) -> list[int]:
    return random.Random(seed).choices(range(64, 90), k=tokens)


def evict(file: Path) -> None:
    """Drop the file from the page cache, so that the next read comes from the disk."""
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain_read_mb_s(file: Path) -> float:
    evict(file)
    buffer, began = bytearray(4 << 20), time.perf_counter()
    with file.open("rb", buffering=0) as opened:
        while opened.readinto(buffer):
            pass
    return file.stat().st_size / 1e6 / (time.perf_counter() - began)


def time_restarts(site: Site, model: Path, count: int) -> None:
    answer = site.greedy(SHORT_PROMPT, 64)
    show("first start", phases_s=site.record().start_s, pool_tokens=site.pool_tokens(), used_mib=card_used_mib())
    for number in range(count + 1):
        if not number:
            (model / "config.json").touch()  # A changed checkpoint is read again.
        figures = site.restart()
        same = site.greedy(SHORT_PROMPT, 64) == answer
        show(f"restart {number}", **figures, same_tokens=same, pool_tokens=site.pool_tokens(), used_mib=card_used_mib())


def time_disk_cache(site: Site, service: Service, folder: Path, tokens: int, token_bytes: float) -> None:
    """Time prefills without the disk cache and with it, and then prefixes that come back from it after a restart.

    The cache holds `PREFILLS` prefixes. The next takes the slots of the first, as every prefix does in a full cache.
    """

    def prefill_s(prompts: list[list[int]]) -> list[float]:
        return [site.first_token_s(prompt) for prompt in prompts]

    last, *prompts = (long_prompt(seed, tokens) for seed in range(PREFILLS + 1))
    plain_s, before = prefill_s(prompts), site.record().name
    layout = service.layout.model_copy(update={"disk_cache_bytes": int((PREFILLS + 0.15) * tokens * token_bytes)})
    deploy(app.build(service.model_copy(update={"layout": layout}).model_dump()), verbose=False)
    show("changed setting", kept=bool(site.record(before).kept_stages))
    storing_s = prefill_s(prompts)
    slowdown = statistics.median(storing_s) / statistics.median(plain_s) - 1
    show("prefill", tokens=tokens, plain_s=plain_s, storing_s=storing_s, slowdown=slowdown)
    answer = site.greedy(last, 32)
    (pages,) = folder.glob("*.pages")
    show("restart with the disk cache", **site.restart(), file_mb=pages.stat().st_size / 1e6)
    for slots, prompt in zip(("fresh", "fresh", "reused"), (*prompts[-2:], last), strict=True):
        evict(pages)
        from_disk_s, from_card_s = prefill_s([prompt, prompt])
        ours, plain = tokens * token_bytes / 1e6 / (from_disk_s - from_card_s), plain_read_mb_s(pages)
        times = {"from_disk_s": from_disk_s, "from_card_s": from_card_s}
        show("prefix", slots=slots, **times, mb_s=ours, plain_mb_s=plain, share=ours / plain)
    show("prefix", mb=tokens * token_bytes / 1e6, same_tokens=site.greedy(last, 32) == answer)


def use_as_ampere(folder: Path) -> None:
    """Make this process and those that it starts take the card for an sm_80 one."""
    (folder / "sitecustomize.py").write_text("from rigserve.bench.ampere import run_as_ampere\nrun_as_ampere()\n")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    run_as_ampere()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="A `model` that is already in this folder is used as it is.")
    parser.add_argument("--layers", type=int, default=14)
    parser.add_argument("--read-mb-s", type=float, default=500)
    parser.add_argument("--restarts", type=int, default=10)
    parser.add_argument("--prefix", type=int, default=100_000, help="0 leaves out the disk cache.")
    parser.add_argument("--memory-utilization", type=float, default=0.7)
    parser.add_argument("--as-ampere", action="store_true")
    args, vllm_args = parser.parse_known_args()
    model, cache = args.folder.absolute() / "model", args.folder.absolute() / "kv-cache"
    if not model.exists():  # A process of its own leaves no CUDA context behind.
        writing = "import sys, pathlib, scripts.random_stage as s; s.write_stage(pathlib.Path(sys.argv[1]), %d)"
        subprocess.run([sys.executable, "-c", writing % args.layers, model], check=True)
    if args.as_ampere:
        use_as_ampere(model.parent)
    found = visible_host()
    if args.prefix and not found:
        parser.error("the disk cache is timed only on a card, so give --prefix 0")
    settings = {"read_mb_s": args.read_mb_s, "memory_utilization": args.memory_utilization}
    host = (found or logical_host("local", 1)).model_copy(update=settings | {"env": {DISK_CACHE_VARIABLE: str(cache)}})
    options = PlanOptions(tp=1, context=args.prefix + 1024, kv_cache="int8")
    proposal = planner.plan(Rig(hosts=(host,)), read_shape(str(model)), options)
    layout, router = proposal.plan.layout, {"port": free_port(0)}
    service = Service(served_name="m", model=str(model), layout=layout, vllm_args=vllm_args, router=router)
    show("checkpoint", gib=sum(file.stat().st_size for file in model.iterdir()) / 2**30)
    for stage in proposal.memory:
        show("plan", weights_gib=stage.weights / 2**30, pool_tokens=stage.tokens)
    with serving(service, on_loopback(host, found is None), service.router.port, Console(stderr=True)) as url:
        site = Site(url)
        time_restarts(site, model, args.restarts)
        if args.prefix:
            time_disk_cache(site, service, cache, args.prefix, proposal.memory[0].host_cache_token_bytes)


if __name__ == "__main__":
    main()
