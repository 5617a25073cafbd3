"""This module measures a stage's busy time and counts PipeSpec's chunks, for the replica's metrics.

The totals go to Ray's key-value store, because asking the ranks at each scrape would drain the pipeline.
"""

import json
import threading
import time
from collections import deque
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from ray.experimental import internal_kv
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.async_utils import StepTimingCollector

_REPORT_S = 1


class _CpuEvent:
    """Stands in for a CUDA event on the CPU engine."""

    def record(self) -> None:
        self.at = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_CpuEvent") -> float:
        return 1e3 * (end.at - self.at)


class Activity(StepTimingCollector):
    """Times each step on the card, from when its inputs have arrived. It times nothing until `report_to` is called."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.on_card = device.type == "cuda"
        self.totals = {"busy_s": 0.0, "stood": 0, "dropped": 0, "context_drafted": 0, "context_accepted": 0}
        self._prefills: dict[str, tuple[int, int]] = {}
        """This holds the cached and the computed tokens of each prompt in its prefill. It is replaced, not changed."""
        self.times_forward = False
        self.forward_began: Any = None
        """While `times_forward` is set, this is the event at which the latest step's inputs had arrived."""
        self._reporting = False
        self._began: Any = None
        self._intervals: deque[tuple[Any, Any]] = deque()

    def record_event(self) -> Any:
        event = torch.cuda.Event(enable_timing=True) if self.on_card else _CpuEvent()
        event.record()
        return event

    def forward_start(self) -> None:
        super().forward_start()
        self.forward_began = self.record_event() if self.times_forward else None
        self._began = self.record_event() if self._reporting else None

    def end_interval(self) -> None:
        """End the busy interval that is open, if there is one."""
        if self._began:
            self._intervals.append((self._began, self.record_event()))
            self._began = None

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._began = self.record_event() if self._reporting else None
        yield
        self.end_interval()

    def count_chunk(self, accepted: bool) -> None:
        """Count a speculative chunk under its metric label: `stood` if accepted, `dropped` if rolled back."""
        self.totals["stood" if accepted else "dropped"] += 1

    def count_context_drafts(self, drafted: int, accepted: int) -> None:
        self.totals["context_drafted"] += drafted
        self.totals["context_accepted"] += accepted

    def follow_prefills(self, step: SchedulerOutput, running: Container[str]) -> None:
        """Note how far each prompt had come before this step. `running` has the ids of the step before."""
        if not (self._prefills or step.scheduled_new_reqs):
            return
        prefills = {name: tokens for name, tokens in self._prefills.items() if name in running}
        known = step.scheduled_cached_reqs
        for name, computed, outputs in zip(
            known.req_ids, known.num_computed_tokens, known.num_output_tokens, strict=True
        ):
            if (tokens := prefills.pop(name, None)) and not outputs:
                prefills[name] = tokens[0], computed
        self._prefills = prefills | {new.req_id: (new.num_computed_tokens,) * 2 for new in step.scheduled_new_reqs}

    def report_to(self, key: str) -> None:
        """Start a thread that publishes the totals under `key`.

        Call it after CUDA graphs are captured, because another thread may not query events during a capture.
        """
        self._reporting = True
        device = torch.cuda.current_device() if self.on_card else -1
        threading.Thread(target=self._report, args=(key, device), name="rigserve-activity", daemon=True).start()

    def _report(self, key: str, device: int) -> None:
        if self.on_card:
            torch.cuda.set_device(device)
        reported = None
        while True:
            while self._intervals and self._intervals[0][1].query():
                began, ended = self._intervals.popleft()
                self.totals["busy_s"] += began.elapsed_time(ended) / 1e3
            if (totals := json.dumps({**self.totals, "prefills": self._prefills})) != reported:
                internal_kv._internal_kv_put(key, reported := totals)
            time.sleep(_REPORT_S)
