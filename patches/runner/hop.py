"""A decode step crosses from stage to stage as one message.

vLLM sends pickled shapes over TCP, then each tensor, then gathers halves on the far side. That suits a prompt's
megabytes. For a few tokens it is all latency, and both ends already know the shapes.
"""

import math
from collections import deque
from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.distributed.pp_transport import PPTransport, row_specs
from vllm.sequence import IntermediateTensors
from vllm.v1.worker.gpu_worker import AsyncIntermediateTensors


class PackedHop(PPTransport):
    def __init__(self, expected: IntermediateTensors | None) -> None:
        """`expected` holds the buffers that this stage receives into. The first stage has none."""
        self.group = get_pp_group()
        self.rows = _widest_first(row_specs(expected.tensors)) if expected is not None else []
        self.tokens = 0
        """In the next message received."""
        self._sending: deque[tuple[Any, torch.Tensor]] = deque()
        self._described = self._checked = False

    def send(self, tensors: dict[str, torch.Tensor], pp_group: Any) -> None:
        rows = _widest_first(row_specs(tensors))
        if not self._described:
            self.group.send_object(rows, self.group.rank_in_group + 1)
            self._described = True
        # The copy also frees the graph's output buffers for the chunk behind.
        message = torch.cat([tensors[name].reshape(-1).view(torch.uint8) for name, _ in rows])
        self._sending.append((torch.distributed.isend(message, self.group.next_rank, self.group.device_group), message))
        while len(self._sending) > 2 * self.group.world_size:  # More than can be in flight.
            self._sending.popleft()[0].wait()

    def recv(self, pp_group: Any) -> IntermediateTensors:
        if not self._checked:
            if (sent := self.group.recv_object(self.group.rank_in_group - 1)) != self.rows:
                raise RuntimeError(f"the previous stage sends {sent}, and this one expects {self.rows}")
            self._checked = True
        sizes = [self.tokens * math.prod(shape) * dtype.itemsize for _, (dtype, shape) in self.rows]
        message = torch.empty(sum(sizes), dtype=torch.uint8, device=self.group.device)
        arrival = torch.distributed.irecv(message, self.group.prev_rank, self.group.device_group)
        parts = zip(self.rows, message.split(sizes), strict=True)
        return AsyncIntermediateTensors(
            {name: part.view(dtype).view(self.tokens, *shape) for (name, (dtype, shape)), part in parts}, [arrival]
        )

    def discard(self) -> None:
        """Take a message of the same size as the last, and leave it unread."""
        self.recv(self.group).wait_for_comm()


def _widest_first(rows: dict[str, Any]) -> list[Any]:
    """So that every part of a message is aligned."""
    return sorted(rows.items(), key=lambda row: (-row[1][0].itemsize, row[0]))
