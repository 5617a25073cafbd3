"""This module sends a decode step's hidden states from one stage to the next (a *hop*) as one message.

vLLM sends pickled shapes over TCP, then each tensor, then gathers the parts on the receiving side. That suits a
prompt's megabytes. For a few tokens it is all latency, and both ends already know the shapes.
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
    """Packs a step's tensors into one buffer. The two stages compare shapes once, with the first message."""

    def __init__(self, expected: IntermediateTensors | None) -> None:
        """`expected` holds the buffers that this stage receives into. The first stage has none."""
        self.group = get_pp_group()
        self.specs = _widest_first(row_specs(expected.tensors)) if expected is not None else []
        self.tokens = 0
        """The next message received holds this many tokens."""
        self._sending: deque[tuple[Any, torch.Tensor]] = deque()
        self._described = self._checked = False

    def send(self, tensors: dict[str, torch.Tensor], pp_group: Any) -> None:
        specs = _widest_first(row_specs(tensors))
        if not self._described:
            self.group.send_object(specs, self.group.rank_in_group + 1)
            self._described = True
        # The copy also frees the graph's output buffers for the next chunk.
        message = torch.cat([tensors[name].reshape(-1).view(torch.uint8) for name, _ in specs])
        self._sending.append((torch.distributed.isend(message, self.group.next_rank, self.group.device_group), message))
        while len(self._sending) > 2 * self.group.world_size:  # That many cannot all be in flight.
            self._sending.popleft()[0].wait()

    def recv(self, pp_group: Any) -> IntermediateTensors:
        if not self._checked:
            if (sent := self.group.recv_object(self.group.rank_in_group - 1)) != self.specs:
                raise RuntimeError(f"the previous stage sends {sent}, and this one expects {self.specs}")
            self._checked = True
        sizes = [self.tokens * math.prod(shape) * dtype.itemsize for _, (dtype, shape) in self.specs]
        message = torch.empty(sum(sizes), dtype=torch.uint8, device=self.group.device)
        arrival = torch.distributed.irecv(message, self.group.prev_rank, self.group.device_group)
        parts = zip(self.specs, message.split(sizes), strict=True)
        return AsyncIntermediateTensors(
            {name: part.view(dtype).view(self.tokens, *shape) for (name, (dtype, shape)), part in parts}, [arrival]
        )

    def discard(self) -> None:
        """Receive a message of the same size as the last one, and ignore its contents."""
        self.recv(self.group).wait_for_comm()


def _widest_first(specs: dict[str, Any]) -> list[Any]:
    """Sort the tensors by falling element size, so that every part of a message is aligned."""
    return sorted(specs.items(), key=lambda spec: (-spec[1][0].itemsize, spec[0]))
