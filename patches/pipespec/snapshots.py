"""This module rolls recurrent states back on the stages before the last, which run chunks before they are verified.

A step of k + 1 tokens leaves the state after each token in a *slot* of its own, and the next step starts from the slot
of the last token that was kept. A speculative chunk overwrites those slots, the convolution's window and the ring of
raw index keys. So a stage first copies them to a *snapshot*, and copies them back if the chunk was invalid.

vLLM moves a request's slots when it enters a new block. The scheduler does not speculate across that point.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import get_layers_from_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager, MambaManager

from rigserve.patches.kernels.device import flash_kernels_for
from rigserve.patches.kernels.formats import StateParts

_WORD_BYTES = 4


class StateSnapshots:
    """Holds one snapshot for each speculative chunk that can be in flight."""

    def __init__(self, runner: Any) -> None:
        """Allocate them. Call this before vLLM measures how much memory is left for the KV cache."""
        self._runner, self._slots, config = runner, runner.num_speculative_steps + 1, runner.vllm_config
        self._layers = {
            name: layer
            for name, layer in get_layers_from_vllm_config(config, AttentionLayerBase).items()
            if layer.get_kv_cache_config(config).manager_cls in (MambaManager, CircularBufferManager)
        }
        words = sum(map(self._bytes_of, self._layers.values())) // _WORD_BYTES
        count = config.parallel_config.pipeline_parallel_size - 1
        self.saved = torch.empty(count, words, dtype=torch.int32, device=runner.device)
        self._owners: dict[int, tuple[int, torch.Tensor]] = {}
        """For each snapshot, this holds its request's index and the blocks that it came from."""

    def _bytes_of(self, layer: Any) -> int:
        if not isinstance(layer, MambaBase):
            return int(layer.get_kv_cache_config(self._runner.vllm_config).spec.page_size_bytes)
        sizes = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
        window, state = (math.prod(shape) * dtype.itemsize for shape, dtype in sizes)
        return int(window + self._slots * state)

    def _tensors_of(self, layer: Any) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield each slot to save, with a tensor that has a row for each block. Only the first slot has a window."""
        if isinstance(layer, MambaBase):
            yield 0, layer.kv_cache[0]
            yield from ((slot, layer.kv_cache[1]) for slot in range(self._slots))
        else:
            yield 0, layer.kv_cache

    def locate_states(self) -> None:
        """Find each state's place in the KV cache. Call this once vLLM has allocated that."""
        self._groups: list[tuple[int, bool]] = []
        """This holds the number of each of vLLM's groups to save, and whether it has states and not rings."""
        rows, first_block, place = [], 0, 0
        for number, group in enumerate(self._runner.kv_cache_config.kv_cache_groups):
            if not (layers := [self._layers[name] for name in group.layer_names if name in self._layers]):
                continue
            for slot, tensor in (each for layer in layers for each in self._tensors_of(layer)):
                elements = (tensor.storage_offset(), tensor.stride(0), tensor[0].numel())
                start, stride, size = (count * tensor.itemsize // _WORD_BYTES for count in elements)
                assert tensor[0].is_contiguous(), "the kernel copies a state as one run of words"
                rows.append((first_block + slot, slot, start, stride, size, place))
                place += size
            self._groups.append((number, has_states := isinstance(layers[0], MambaBase)))
            first_block += self._slots if has_states else 1
        assert place == self.saved.shape[1], "the states have the sizes that their layers declared"
        self._parts = StateParts.of(self.saved.new_empty(0).set_(tensor.untyped_storage()), rows, self._slots)

    def save(self, snapshot: int, index: int, position: int) -> None:
        """Save the states of request `index`, and let its next chunk start after all of its last one.

        `position` may be any in the request's current block.
        """
        tables, column = self._runner.block_tables.block_tables, position // self._runner.cache_config.mamba_block_size
        columns = {True: slice(column, column + self._slots), False: slice(1)}
        blocks = torch.cat([tables[number].gpu[index, columns[has_states]] for number, has_states in self._groups])
        self._owners[snapshot] = index, blocks
        flash_kernels_for(blocks.device).copy_states(self._parts, blocks, self.saved[snapshot], None)
        self.start_after(index, self._slots)

    def restore(self, snapshot: int, kept: torch.Tensor) -> None:
        """Go back to the state after `kept` tokens of the saved chunk. Any more than it has are the next chunk's.

        `kept` is int32 [1] and stays on the card, so that the host need not wait for the last stage.
        """
        index, blocks = self._owners[snapshot]
        flash_kernels_for(blocks.device).copy_states(self._parts, blocks, self.saved[snapshot], kept)
        self.start_after(index, (kept - 1) % self._slots + 1)

    def start_after(self, index: int, kept: torch.Tensor | int) -> None:
        """Have the request's next step start from the state after `kept` tokens of the chunk in its slots."""
        self._runner.model_state.num_accepted_tokens_gpu[index : index + 1] = kept
