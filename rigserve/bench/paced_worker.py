"""This module holds a CPU worker that imitates the rig's published step times, scaled up, and its acceptance rate.

A rank does all the real work. Just before it sends anything, it sleeps until the card would have finished.
"""

import time
from typing import Any

import torch

from rigserve.patches.cpu.worker import CpuWorker

STAGE_MS, TOKEN_MS, HOP_MS, HEAD_MS, DRAFT_MS = 6.3, 0.95, 0.6, 1.5, 2.8


class PacedWorker(CpuWorker):
    scale = 0.0
    script: torch.Tensor
    """This holds the draft token to propose, indexed by the prompt's first token and then by position."""

    def pace(self, scale: float, script: list[list[int]]) -> None:
        """Start a run that is `scale` times slower than the rig, and whose drafter proposes the tokens in `script`."""
        self.scale, self.script = scale, torch.tensor(script)
        self._done_at = self._paced_s = self._overrun_s = 0.0

    def overrun(self) -> float:
        """Return how late the CPU was in all, as a share of this rank's paced time."""
        return self._overrun_s / self._paced_s

    def compile_or_warm_up_model(self) -> Any:
        runner, last = self.model_runner, self.model_runner.is_last_pp_rank
        runner.model.register_forward_pre_hook(self._begin_stage, with_kwargs=True)
        if not last:
            runner.model.register_forward_hook(lambda *_: self._wait())
            return super().compile_or_warm_up_model()
        sample, draft, send = runner.sample, runner.speculator.sample_draft, runner.pp_handler.broadcast_drafts

        def paced_sample(*args: Any) -> Any:
            self._spend(HEAD_MS)
            return sample(*args)

        def scripted_draft(hidden: torch.Tensor, positions: torch.Tensor, states: torch.Tensor, *args: Any) -> Any:
            self._spend(DRAFT_MS)
            draft(hidden, positions, states, *args)
            return self.script[runner.req_states.all_token_ids.gpu[states, 0], positions + 1]

        def paced_send(drafts: torch.Tensor) -> None:
            self._wait()
            send(drafts)

        runner.sample, runner.speculator.sample_draft = paced_sample, scripted_draft
        runner.pp_handler.broadcast_drafts = paced_send
        return super().compile_or_warm_up_model()

    def _begin_stage(self, model: Any, args: Any, inputs: dict[str, Any]) -> None:
        self._done_at = max(self._done_at, time.perf_counter())
        self._spend(HOP_MS + STAGE_MS + TOKEN_MS * (len(inputs["positions"]) - 1))

    def _spend(self, ms: float) -> None:
        self._done_at += self.scale * ms / 1e3
        self._paced_s += self.scale * ms / 1e3

    def _wait(self) -> None:
        early = self._done_at - time.perf_counter()
        time.sleep(max(early, 0))
        self._overrun_s += max(-early, 0)
        self._done_at += max(-early, 0)
