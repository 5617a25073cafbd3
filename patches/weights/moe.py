"""Run a decode step's experts on routing that our router has already done, with the weights of vLLM's MoE layer."""

from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

from rigserve.patches.kernels.experts import four_bit
from rigserve.patches.kernels.formats import Router, Routing
from rigserve.patches.weights import projections
from rigserve.patches.weights.experts import TunedExperts, expert_kernel
from rigserve.patches.weights.streams import in_parallel


def router_of(moe: Any, dtype: torch.dtype) -> Router | None:
    """Return the layer's router, or None if vLLM would do more for this layer than `route` and `run_experts` do."""
    runner: Any = getattr(moe, "experts", None)
    if type(getattr(runner, "router", None)) not in (GroupedTopKRouter, CPURouter):
        return None
    router, config, gate = runner.router, runner.moe_config, moe.gate
    same_routing = (
        (router.num_expert_group, router.scoring_func, router.renormalize) == (1, "sigmoid", True)
        and router.e_score_correction_bias is not None
        and router.eplb_state is router.capture_fn is None
        and (gate.weight.dtype, moe.router_dtype) == (dtype, torch.float32)
    )
    same_experts = (
        moe.shared_experts is not None
        and not (runner.is_monolithic or config.is_lora_enabled)
        and runner.routed_experts.quant_method.topk_indices_dtype in (None, torch.int32)
        and config.ep_size == config.dp_size == config.pcp_size == runner.routed_scaling_factor == 1
        and gate.weight.shape == (config.num_experts, config.hidden_dim)
        and (config.skip_final_all_reduce or config.tp_size == 1)
    )
    if same_routing and same_experts:
        return Router(gate.weight, router.e_score_correction_bias, router.top_k, router.routed_scaling_factor)
    return None


def run_experts(moe: Any, routing: Routing) -> torch.Tensor:
    """Return this rank's part of the sum of the routed experts and the shared one, before the all-reduce."""
    routed, tokens = moe.experts.routed_experts, routing.normed
    routed._ensure_moe_quant_config_init()
    batch, kernel = (tokens, routing.topk_weights, routing.topk_ids), expert_kernel(routed)
    run = partial(routed.forward_modular, *batch)
    if isinstance(kernel, TunedExperts) and (variants := kernel.variants(len(tokens))):
        weights = kernel.packed(routed.w13_weight, routed.w2_weight)
        run = partial(four_bit.run_experts, *batch, weights, variants, torch.empty_like(tokens), routing.pairs)
        up, down = map(projections.int8_weight, (moe.shared_experts.gate_up_proj, moe.shared_experts.down_proj))
        alike = up and up.scales.shape[1] == weights[0].scales.shape[2] and weights[0].limit is None
        if up and down and alike and moe.n_shared_experts == 1:
            return run((up, down))
    routed_sum, shared = in_parallel(run, partial(moe.shared_experts, tokens), tokens)
    return routed_sum + shared
