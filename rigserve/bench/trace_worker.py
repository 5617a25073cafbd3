"""This module holds a paced worker whose model is made to give the answers of a trace."""

from typing import Any

import torch

from rigserve.bench.paced_worker import PacedWorker

_CERTAIN = 1e4


class TraceWorker(PacedWorker):
    """A request's id must start with the number of its row in `texts`, and a dash."""

    texts: torch.Tensor
    _prefilling = False

    def replay(self, scale: float, texts: list[list[int]], scripts: list[list[int]]) -> None:
        """Start a run in which the model continues each of `texts`, and MTP drafts the same row of `scripts`."""
        self.pace(scale, scripts)
        self.texts = torch.tensor(texts)

    def compile_or_warm_up_model(self) -> Any:
        runner = self.model_runner
        prepare, compute = runner.prepare_inputs, runner.model_state.compute_sample_logits

        def remembered(*args: Any) -> Any:
            self._batch = prepare(*args)
            self._prefilling = self._batch.has_prefill
            return self._batch

        runner.prepare_inputs = remembered
        runner.model_state.compute_sample_logits = lambda hidden: self._forced(compute(hidden))
        return super().compile_or_warm_up_model()

    def _forced(self, logits: torch.Tensor) -> torch.Tensor:
        """Make the text's next token certain. After a wrong input it is a wrong one, so a faulty roll-back shows."""
        batch = self._batch
        rows, positions = self._rows(batch.expanded_idx_mapping), batch.positions[batch.logits_indices]
        wrong = batch.input_ids[batch.logits_indices] != self.texts[rows, positions]
        logits[torch.arange(len(logits)), self.texts[rows, positions + 1] ^ wrong] = _CERTAIN
        return logits

    def _rows(self, states: torch.Tensor) -> torch.Tensor:
        names = self.model_runner.req_states.index_to_req_id
        return torch.tensor([int(names[state].partition("-")[0]) for state in states.tolist()])

    def _scripted(self, states: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return self.script[self._rows(states), positions]

    def _spend(self, ms: float) -> None:
        """Leave prefill unpaced, since only decoding is timed."""
        if not self._prefilling:
            super()._spend(ms)

    def _wait(self) -> None:
        if not self._prefilling:
            super()._wait()
