"""This check starts a process on each card as serving would, and tests the all-reduce and the hops with a deadline."""

import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from rigserve.placement.launch.advice import BROKEN_LINK_ADVICE, HUNG_LINK_WARNING
from rigserve.placement.launch.settings import Launch

STEP_S = 45
"""Connecting, the all-reduce and the hops may each take this long."""
_OTHERS_S = 2
"""Once one rank has failed, the others get this long to end by themselves."""


def check(launch: dict[str, Any], step_s: int = STEP_S) -> Iterator[tuple[str, str]]:
    """Yield one finding for all the cards. `launch` is a dumped `Launch` that holds only this host's stages."""
    own, spawn = Launch.model_validate(launch), multiprocessing.get_context("spawn")
    ranks = range(own.plan.layout.ranks)
    with tempfile.TemporaryDirectory(prefix="rigserve-") as folder:
        processes = [spawn.Process(target=_run_rank, args=(own, rank, Path(folder), step_s)) for rank in ranks]
        for process in processes:
            process.start()
        while (running := [each.sentinel for each in processes if each.is_alive()]) and not _any_failed(processes):
            wait(running)  # Each rank ends itself at its deadline, and the caller limits the whole check.
        time.sleep(_OTHERS_S * _any_failed(processes))
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
        faults: dict[str, list[str]] = {}
        for rank in (rank for rank in ranks if codes[rank]):
            said = path.read_text() if (path := Path(folder, str(rank))).exists() else "starting failed"
            fault = f"{said} did not end within {step_s} s" if codes[rank] == -signal.SIGALRM else said
            faults.setdefault(fault, []).append(str(own.plan.gpu_of(rank)))
    if faults:
        found = "; ".join(f"on GPU {', '.join(gpus)}, {fault}" for fault, gpus in faults.items())
        yield "fail", f"{found}. {BROKEN_LINK_ADVICE}" + f". {HUNG_LINK_WARNING}" * (-signal.SIGALRM in codes)
    else:
        yield "ok", f"the all-reduces and hops of {len(ranks)} cards give exact results"


def _any_failed(processes: list[Any]) -> bool:
    return any(process.exitcode for process in processes)


def _run_rank(launch: Launch, rank: int, folder: Path, step_s: int) -> None:
    """Run one rank's steps. Its file in `folder` names the step that it is in, or says how that step failed."""
    os.environ.update(launch.rank_env(rank), CUDA_VISIBLE_DEVICES=launch.visible_cards(rank))
    import torch
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config

    from rigserve.patches.worker import links

    layout, local_rank = launch.plan.layout, launch.local_rank(rank)
    device = torch.device("cpu") if launch.on_cpu else torch.device("cuda", local_rank)
    if not launch.on_cpu:
        torch.cuda.set_device(device)
    config = VllmConfig()
    # The deadlines start once every rank has imported vLLM, which takes a slow host a minute.
    torch.distributed.FileStore(str(folder / "imported"), layout.ranks).set(str(rank), "")
    torch.distributed.FileStore(str(folder / "imported"), layout.ranks).wait(list(map(str, range(layout.ranks))))

    def connect() -> None:
        distributed.set_custom_all_reduce(launch.plan.stage_of(rank).all_reduce == "custom")
        backend = "gloo" if launch.on_cpu else "nccl"
        distributed.init_distributed_environment(layout.ranks, rank, f"file://{folder}/store", local_rank, backend)
        distributed.initialize_model_parallel(layout.tp, len(layout.stages))

    steps = {
        "connecting": connect,
        "the all-reduce": lambda: links.check_all_reduce(device),
        "a hop": lambda: links.check_hops(device),
        "waiting for the others": lambda: distributed.get_world_group().barrier(),
    }
    for name, step in steps.items():
        (folder / str(rank)).write_text(name)
        signal.alarm(step_s)  # Its default action ends the process even inside a call that never returns.
        try:
            with set_current_vllm_config(config):
                step()
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:200]
            corrupt = isinstance(error, links.CorruptLinkError)
            (folder / str(rank)).write_text(cause if corrupt else f"{name} failed ({cause})")
            os._exit(1)
    os._exit(0)  # Tearing NCCL down can wait on ranks that have gone.
