"""This module runs a gated delta network's convolution and recurrence in PyTorch, in place of vLLM's CPU extension.

It keeps the states where vLLM's kernels do, so that the scheduler, prefix caching and draft tokens work as on a card.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name


class _Sequence(NamedTuple):
    rows: Tensor
    """These index the request's tokens in the step."""
    slots: list[int]
    """These hold its states. A request with draft tokens has one for each token, and any other request has one."""
    accepted: int
    """This many tokens of its last step were accepted, or none if it has no state yet."""
    drafts: bool


def _sequences(step: Any) -> Iterator[_Sequence]:
    every = torch.arange(step.num_actual_tokens)
    if step.num_spec_decodes:
        rows = step.spec_token_indx if step.num_prefills or step.num_decodes else every
        for index, (start, end) in enumerate(pairwise(step.spec_query_start_loc[: step.num_spec_decodes + 1].tolist())):
            slots, accepted = step.spec_state_indices_tensor[index].tolist(), int(step.num_accepted_tokens[index])
            yield _Sequence(rows[start:end], slots, accepted, drafts=True)
    if count := step.num_prefills + step.num_decodes:
        rows = step.non_spec_token_indx if step.num_spec_decodes else every
        for index, (start, end) in enumerate(pairwise(step.non_spec_query_start_loc[: count + 1].tolist())):
            started = step.has_initial_state is None or bool(step.has_initial_state[index])
            yield _Sequence(rows[start:end], [int(step.non_spec_state_indices_tensor[index])], started, drafts=False)


def _convolve(layer: Any, inputs: Tensor, sequence: _Sequence) -> Tensor:
    """Return the causal convolution of `inputs`, which is [tokens, channels], and store the columns that it ends on."""
    stored, past = layer.kv_cache[0][sequence.slots[0]], layer.conv_kernel_size - 1
    stored = stored if is_conv_state_dim_first() else stored.T
    before = stored[:, sequence.accepted - 1 :][:, :past] if sequence.accepted else stored.new_zeros(len(stored), past)
    columns = torch.cat([before, inputs.T], 1)
    kept = columns[:, 1:] if sequence.drafts else columns[:, -past:]
    stored[:, : kept.shape[1]] = kept
    return functional.silu(functional.conv1d(columns, layer.conv1d.weight, layer.conv1d.bias, groups=len(columns))).T


def run_delta_rule(mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType) -> None:
    """Replace vLLM's `cpu_gdn_attention_core`: write each token's output, [heads, values], to `core_attn_out`."""
    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    states, heads, key_width = layer.kv_cache[1], core_attn_out.shape[1], layer.key_dim // layer.tp_size
    for sequence in (each for each in _sequences(context.attn_metadata[layer.prefix]) if len(each.rows)):
        rows, convolved = sequence.rows, _convolve(layer, mixed_qkv[sequence.rows], sequence)
        both = convolved[:, : 2 * key_width].unflatten(1, (2, -1, layer.head_k_dim))
        both = both * torch.rsqrt(both.square().sum(-1, keepdim=True) + 1e-6)
        queries, keys = both.repeat_interleave(heads // both.shape[2], 2).unbind(1)
        values = convolved[:, 2 * key_width :].unflatten(1, (heads, -1))
        decays, rates = torch.exp(-layer.A_log.exp() * functional.softplus(a[rows] + layer.dt_bias)), b[rows].sigmoid()
        # The state is [heads, values, keys].
        state = states[sequence.slots[sequence.accepted - 1]] if sequence.accepted else torch.zeros_like(states[0])
        for token, row in enumerate(rows.tolist()):
            state, key = state * decays[token, :, None, None], keys[token, :, :, None]
            error = (values[token, :, :, None] - state @ key) * rates[token, :, None, None]
            state = state + error * key.mT
            core_attn_out[row] = (state @ queries[token, :, :, None]).squeeze(-1) * layer.head_k_dim**-0.5
            states[sequence.slots[token if sequence.drafts else 0]] = state
