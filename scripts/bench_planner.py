"""Times `rigserve plan`, start-up included, on the ten-card example and on two rigs of a hundred cards.

python -m scripts.bench_planner [--runs N]
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rigserve.placement.hardware.rig import Host, Network, Rig, dump_rig

ROOT = Path(__file__).parents[1]


def _host(name: str, gpu: str, gpus: int, per_switch: int, **keys: object) -> Host:
    def link(a: int, b: int) -> str:
        return "X" if a == b else "PIX" if a // per_switch == b // per_switch else "NODE" if a // 4 == b // 4 else "SYS"

    links = [[link(a, b) for b in range(gpus)] for a in range(gpus)]
    return Host.model_validate({"name": name, "gpu": gpu, "topology": {"links": links}, **keys})


def hundred_cards(varied: bool) -> Rig:
    """Return a rig of twelve hosts with eight cards and one with four. If `varied`, no two hosts are alike."""
    types = ("cmp-170hx", "a100", "rtx-4090", "cmp-170hx")
    hosts = [
        _host(f"h{n}", types[n % 4], 8, 2 + n % 3, p2p=n % 5 > 0, power_cap_w=150 + 8 * n)
        if varied
        else _host(f"h{n}", "cmp-170hx", 8, 4, p2p=True)
        for n in range(12)
    ]
    return Rig(hosts=(*hosts, _host("bw", "rtx-pro-6000", 4, 2, p2p=True)), network=Network(gbit_s=100, rdma=True))


def _run(rig: Path, goal: str) -> tuple[float, float, dict]:
    command = [Path(sys.executable).with_name("rigserve"), "plan", rig, "--model", "glm-5.3", "--context", "524288"]
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run([*command, "--optimize", goal, "--json"], stdout=subprocess.PIPE, check=True, timeout=300)
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder:
        rigs = {"10 cards": ROOT / "ray_configs/rigs/cmp8-blackwell2.yaml"}
        for name, varied in (("100 cards, 2 kinds of host", False), ("100 cards, 13 kinds of host", True)):
            rigs[name] = Path(folder, f"{varied}.yaml")
            rigs[name].write_text(dump_rig(hundred_cards(varied)), encoding="utf-8")
        print("| Rig | Goal | Median wall, s | Median CPU, s | Plan |\n|---|---|--:|--:|---|")
        for name, rig in rigs.items():
            for goal in ("latency", "throughput", "prefill", "context"):
                walls, cpus, plans = zip(*(_run(rig, goal) for _ in range(runs)), strict=True)
                shape = f"TP{plans[0]['tp']} x PP{len(plans[0]['stages'])}"
                print(
                    f"| {name} | {goal} | {statistics.median(walls):.1f} | {statistics.median(cpus):.1f} | {shape} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
