"""This module holds a CPU worker that imitates the rig's published step times, scaled up, and its acceptance rate.

A rank does all the real work. Just before it sends anything, it sleeps until the card would have finished.
"""

import time
from collections.abc import Callable
from typing import Any

import torch

from rigserve.patches.cpu.worker import CpuWorker

STAGE_MS, TOKEN_MS, HOP_MS, HEAD_MS, DRAFT_MS = 6.3, 0.95, 0.6, 1.5, 2.8
WIDE_TOKEN_MS, NARROW_TOKENS = 1.5, 3
"""Each token of a chunk beyond the first few costs this instead of `TOKEN_MS`, because it touches more experts."""


def stage_ms(tokens: int, is_chunk: bool) -> float:
    """Return a stage's time with its hop. A step that is not a chunk has a few tokens from each of its requests."""
    wide = max(tokens - NARROW_TOKENS, 0) if is_chunk else 0
    return HOP_MS + STAGE_MS + TOKEN_MS * (tokens - wide - 1) + WIDE_TOKEN_MS * wide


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

    def activity_totals(self) -> dict[str, float]:
        """Return this rank's counters, of which vLLM's own runner has none."""
        return dict(self.model_runner.activity.totals) if hasattr(self.model_runner, "activity") else {}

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
            return self._scripted(states, positions + 1)

        def paced_send(drafts: torch.Tensor) -> None:
            self._wait()
            send(drafts)

        runner.sample, runner.speculator.sample_draft = paced_sample, scripted_draft
        runner.pp_handler.broadcast_drafts = paced_send
        if hasattr(runner, "chunk"):
            for name in ("propose", "draft_more"):
                setattr(runner.speculator, name, self._then_wait_in_a_chunk(getattr(runner.speculator, name)))
        return super().compile_or_warm_up_model()

    def _then_wait_in_a_chunk(self, drafting: Callable[..., Any]) -> Callable[..., Any]:
        """Make a chunk's result wait for the drafter. Most chunks broadcast nothing, so nothing else would."""

        def paced(*args: Any, **kwargs: Any) -> Any:
            drafts = drafting(*args, **kwargs)
            if (chunk := self.model_runner.chunk) and not chunk.resumes_broadcast:
                self._wait()
            return drafts

        return paced

    def _scripted(self, states: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Return the draft token for each request, given its index in the runner and the token's position."""
        return self.script[self.model_runner.req_states.all_token_ids.gpu[states, 0], positions]

    def _begin_stage(self, model: Any, args: Any, inputs: dict[str, Any]) -> None:
        self._done_at = max(self._done_at, time.perf_counter())
        self._spend(stage_ms(len(inputs["positions"]), bool(getattr(self.model_runner, "chunk", None))))

    def _spend(self, ms: float) -> None:
        self._done_at += self.scale * ms / 1e3
        self._paced_s += self.scale * ms / 1e3

    def _wait(self) -> None:
        early = self._done_at - time.perf_counter()
        time.sleep(max(early, 0))
        self._overrun_s += max(-early, 0)
        self._done_at += max(-early, 0)
