"""What a stage has done, for the replica's metrics. Asking the ranks at each scrape would drain the pipeline."""

import json
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from ray.experimental import internal_kv
from vllm.v1.worker.gpu.async_utils import StepTimingCollector

_REPORT_S = 1


class _HostMark:
    """A CUDA event's part, for a CPU."""

    def record(self) -> None:
        self.at = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_HostMark") -> float:
        return 1e3 * (end.at - self.at)


class Activity(StepTimingCollector):
    """Time is taken on the card, from when a step's inputs have arrived. Nothing is kept until `report_to`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.on_card = device.type == "cuda"
        self.totals = {"busy_s": 0.0, "stood": 0, "dropped": 0}
        self._reporting = False
        self._began: Any = None
        self._spells: deque[tuple[Any, Any]] = deque()

    def _mark(self) -> Any:
        mark = torch.cuda.Event(enable_timing=True) if self.on_card else _HostMark()
        mark.record()
        return mark

    def forward_start(self) -> None:
        super().forward_start()
        self._began = self._mark() if self._reporting else None

    def rest(self) -> None:
        if self._began:
            self._spells.append((self._began, self._mark()))
            self._began = None

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._began = self._mark() if self._reporting else None
        yield
        self.rest()

    def count_bet(self, stood: bool) -> None:
        self.totals["stood" if stood else "dropped"] += 1

    def report_to(self, key: str) -> None:
        """Call after graphs are captured: another thread may not query events during a capture."""
        self._reporting = True
        device = torch.cuda.current_device() if self.on_card else -1
        threading.Thread(target=self._report, args=(key, device), name="rigserve-activity", daemon=True).start()

    def _report(self, key: str, device: int) -> None:
        if self.on_card:
            torch.cuda.set_device(device)
        reported = None
        while True:
            while self._spells and self._spells[0][1].query():
                began, ended = self._spells.popleft()
                self.totals["busy_s"] += began.elapsed_time(ended) / 1e3
            if (totals := json.dumps(self.totals)) != reported:
                internal_kv._internal_kv_put(key, reported := totals)
            time.sleep(_REPORT_S)
