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
    checkpoint_after: int = 0
    """For the prefix cache, the states after this many of its tokens are also stored in `checkpoint_slot`."""
    checkpoint_slot: int = 0


def sequences(step: Any) -> Iterator[_Sequence]:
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
            saves = step.checkpoint and (step.checkpoint.checkpoint_offsets, step.checkpoint.state_indices)
            slots = [int(step.non_spec_state_indices_tensor[index])]
            yield _Sequence(rows[start:end], slots, started, False, *(int(each[index]) for each in saves or ()))


def _convolve(layer: Any, inputs: Tensor, sequence: _Sequence) -> Tensor:
    """Return the causal convolution of `inputs`, which is [tokens, channels], and store the columns that it ends on."""
    windows, past = layer.kv_cache[0], layer.conv1d.weight.shape[-1] - 1
    windows = windows if is_conv_state_dim_first() else windows.mT
    stored = windows[sequence.slots[0]]
    before = stored[:, sequence.accepted - 1 :][:, :past] if sequence.accepted else stored.new_zeros(len(stored), past)
    columns = torch.cat([before, inputs.T], 1)
    kept = columns[:, 1:] if sequence.drafts else columns[:, -past:]
    stored[:, : kept.shape[1]] = kept
    if sequence.checkpoint_after:
        windows[sequence.checkpoint_slot, :, :past] = columns[:, sequence.checkpoint_after :][:, :past]
    return functional.silu(functional.conv1d(columns, layer.conv1d.weight, layer.conv1d.bias, groups=len(columns))).T


def _recur(states: Tensor, sequence: _Sequence, both: Tensor, values: Tensor, decays: Tensor, rates: Tensor) -> Tensor:
    """Return the outputs [tokens, heads, values], and store the states, which are [heads, values, keys].

    `both` is the queries and keys, [tokens, 2, heads, keys]. `decays` is [tokens, heads, 1 or keys].
    """
    queries, keys = (both * torch.rsqrt(both.square().sum(-1, keepdim=True) + 1e-6))[..., None].unbind(1)
    state = states[sequence.slots[sequence.accepted - 1]] if sequence.accepted else torch.zeros_like(states[0])
    outputs = torch.empty_like(values)
    for token, key in enumerate(keys):
        state = state * decays[token, :, None]
        state = state + (values[token, :, :, None] - state @ key) * rates[token, :, None, None] * key.mT
        outputs[token] = (state @ queries[token]).squeeze(-1) * both.shape[-1] ** -0.5
        states[sequence.slots[token if sequence.drafts else 0]] = state
        if token + 1 == sequence.checkpoint_after:
            states[sequence.checkpoint_slot] = state
    return outputs


def run_delta_rule(mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType) -> None:
    """Replace vLLM's `cpu_gdn_attention_core`: write each token's output, [heads, values], to `core_attn_out`."""
    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    heads, key_width = core_attn_out.shape[1], layer.key_dim // layer.tp_size
    for sequence in (each for each in sequences(context.attn_metadata[layer.prefix]) if len(each.rows)):
        rows, convolved = sequence.rows, _convolve(layer, mixed_qkv[sequence.rows], sequence)
        both = convolved[:, : 2 * key_width].unflatten(1, (2, -1, layer.head_k_dim))
        both = both.repeat_interleave(heads // both.shape[2], 2)
        values = convolved[:, 2 * key_width :].unflatten(1, (heads, -1))
        decays = torch.exp(-layer.A_log.exp() * functional.softplus(a[rows] + layer.dt_bias))[..., None]
        core_attn_out[rows] = _recur(layer.kv_cache[1], sequence, both, values, decays, b[rows].sigmoid())


def run_kda(layer: Any, qkv_proj_states: Tensor, g1: Tensor, beta: Tensor, core_attn_out: Tensor, g2: Tensor) -> None:
    """Replace the `_forward` of Flash's Kimi delta attention (KDA), which has a decay for each key channel."""
    step, shape = (get_forward_context().attn_metadata or {}).get(layer.prefix), core_attn_out.shape[2:]
    core_attn_out.zero_()
    for sequence in (each for each in (sequences(step) if step else ()) if len(each.rows)):
        rows = sequence.rows
        convolved = _convolve(layer, qkv_proj_states[rows], sequence).unflatten(1, (3, *shape))
        gates = layer.A_log[0].exp() * (g1[0, rows] + layer.dt_bias.view(shape))
        rates = (torch.exp(layer.kda_lower_bound * gates.sigmoid()), beta[0, rows].sigmoid())
        core_attn_out[0, rows] = _recur(layer.kv_cache[1], sequence, convolved[:, :2], convolved[:, 2], *rates)
