"""This module lists every name that we replace inside vLLM or Triton, because no subclass or registry reaches it.

A new vLLM must fail here, at start-up, rather than silently compute something else. To upgrade vLLM, check each row
against the new source, then change VLLM_VERSION.
"""

import inspect
from collections.abc import Iterable
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Literal, NamedTuple

VLLM_VERSION = "0.35.0"
ABSENT = "nothing"
_FLASH = "vllm.models.glm5next.common"

Use = Literal[
    "portable", "flash", "marlin", "plain all-reduce", "early engine", "cpu", "cpu hybrid", "cpu flash", "cpu queues"
]


class Rebinding(NamedTuple):
    """A process that applies `use` sets `name` in the module `owner` to `replacement`."""

    use: Use
    owner: str
    name: str
    parameters: str
    """The original must have these parameters, in order and separated by spaces. It must be absent for ABSENT."""
    replacement: str


REBINDINGS = (
    # The decoder layer, which the target and the drafter share, names its attention class directly.
    Rebinding(
        "portable",
        "vllm.models.deepseek_v32.nvidia.model",
        "DeepseekV32Attention",
        "vllm_config config prefix topk_indices_buffer attn_backend index_group_builder",
        "rigserve.patches.attention.layer:PortableAttention",
    ),
    # The target and the drafter each name the decoder layer's class directly.
    *(
        Rebinding(
            "portable",
            f"vllm.models.deepseek_v32.nvidia.{module}",
            "DeepseekV32DecoderLayer",
            "vllm_config prefix config topk_indices_buffer index_group_builder",
            "rigserve.patches.attention.decoder:PortableDecoderLayer",
        )
        for module in ("model", "mtp")
    ),
    # GLM-5.3-Flash's model names these three classes directly.
    Rebinding(
        "flash",
        f"{_FLASH}.model",
        "Glm5NextMLAAttention",
        "vllm_config config hidden_size num_heads qk_nope_head_dim qk_rope_head_dim v_head_dim q_lora_rank "
        "kv_lora_rank max_position_embeddings cache_config quant_config prefix topk_indices_buffer input_size "
        "skip_rope shardq_eligible",
        "rigserve.patches.flash.attention:SparseAttention",
    ),
    Rebinding(
        "flash",
        f"{_FLASH}.model",
        "Glm5NextDecoderLayer",
        "vllm_config config layer_idx prefix topk_indices_buffer is_mtp_layer kwargs",
        "rigserve.patches.flash.model:MixingLayer",
    ),
    Rebinding(
        "flash", f"{_FLASH}.model", "Glm5NextModel", "vllm_config prefix", "rigserve.patches.flash.model:StageModel"
    ),
    # Its outer classes lack what a pipeline needs. vLLM has chosen them before a worker could register subclasses.
    *(
        Rebinding(
            "flash",
            f"{_FLASH}.model:{model}",
            "make_empty_intermediate_tensors",
            ABSENT,
            "rigserve.patches.flash.model:empty_streams",
        )
        for model in ("Glm5NextForCausalLM", "Glm5NextForConditionalGeneration")
    ),
    Rebinding(
        "flash",
        f"{_FLASH}.mtp:Glm5NextMTP",
        "load_weights",
        "self weights",
        "rigserve.patches.flash.model:load_drafter_with_embedding",
    ),
    # vLLM takes FlashInfer's top-k wherever that package is installed.
    Rebinding(
        "flash",
        "vllm.model_executor.layers.logits_processor",
        "_flashinfer_topk",
        "",
        "rigserve.patches.flash.model:no_flashinfer_top_k",
    ),
    # These two functions each hold two or three copies of a layer's experts while they repack them.
    Rebinding(
        "marlin",
        "vllm.model_executor.layers.fused_moe.oracle.nvfp4",
        "prepare_nvfp4_moe_layer_for_marlin",
        "layer w13 w13_scale w13_scale_2 w2 w2_scale w2_scale_2 is_act_and_mul",
        "rigserve.patches.weights.repack:repack_nvfp4",
    ),
    Rebinding(
        "marlin",
        "vllm.model_executor.layers.fused_moe.oracle.int_wna16",
        "_process_weights_marlin",
        "layer num_bits pack_factor group_size w13_qweight w2_qweight w13_scales w2_scales w13_qzeros w2_qzeros "
        "w13_bias w2_bias",
        "rigserve.patches.weights.repack:repack_integers",
    ),
    # On Hopper and B200, models that fuse the all-reduce into a norm ignore VLLM_ALLREDUCE_USE_FLASHINFER=0.
    Rebinding(
        "plain all-reduce",
        "vllm.model_executor.layers.fused_allreduce_gemma_rms_norm",
        "_max_token_num",
        "tp_size hidden_size dtype",
        "rigserve.patches.worker.links:no_fused_all_reduce",
    ),
    # vLLM has only GPU kernels for Flash's linear attention.
    Rebinding(
        "cpu flash",
        f"{_FLASH}.kda:Glm5NextLinearAttention",
        "_forward",
        "self qkv_proj_states g1 beta core_attn_out g2",
        "rigserve.patches.cpu.delta_rule:run_kda",
    ),
    # A DFlash drafter calls these two compiled operators directly.
    Rebinding(
        "cpu flash", "vllm._custom_ops", "rms_norm", "out input weight epsilon", "rigserve.patches.cpu.dflash:rms_norm"
    ),
    Rebinding(
        "cpu flash",
        "vllm._custom_ops",
        "rotary_embedding",
        "positions query key head_size cos_sin_cache is_neox rope_dim_offset inverse",
        "rigserve.patches.cpu.dflash:rotate_keys",
    ),
    # The CUDA wheel lacks the CPU extension that these three call.
    Rebinding(
        "cpu hybrid",
        "vllm.model_executor.layers.mamba.ops.cpu.gdn_attention",
        "cpu_gdn_attention_core",
        "mixed_qkv b a core_attn_out layer_name",
        "rigserve.patches.cpu.delta_rule:run_delta_rule",
    ),
    Rebinding(
        "cpu",
        "vllm.model_executor.layers.fused_moe.experts.cpu_moe",
        "cpu_fused_moe",
        "out input w13 w2 w13_bias w2_bias topk_weights topk_ids act isa skip_weighted",
        "rigserve.patches.cpu.experts:run_experts",
    ),
    Rebinding(
        "cpu",
        "vllm.model_executor.layers.fused_moe.experts.cpu_moe",
        "cpu_prepack_moe_weight",
        "weight isa",
        "rigserve.patches.cpu.experts:keep_weight",
    ),
    # This function's kernel crashes Triton's interpreter.
    Rebinding(
        "cpu",
        "vllm.v1.sample.ops.topk_topp_sampler",
        "apply_top_k_top_p_triton",
        "logits k p mask_value has_topp_only_rows",
        "rigserve.patches.cpu.helpers:mask_unlikely_tokens",
    ),
    # The next two names are Triton's. Its interpreter has no libdevice, which the rejection sampler calls.
    Rebinding("cpu", "triton.language.extra.libdevice", "log1p", "arg0", "rigserve.patches.cpu.helpers:log1p"),
    # This function takes most of a small kernel's time in the interpreter.
    Rebinding(
        "cpu",
        "triton.runtime.interpreter",
        "_patch_lang",
        "fn",
        "rigserve.patches.kernels.interpreter:patch_language_once",
    ),
    # vLLM launches the engine core only once it has a config, and takes no process that is already running.
    Rebinding(
        "early engine",
        "vllm.v1.engine.utils",
        "get_mp_context",
        "",
        "rigserve.patches.executor.engine_process:get_mp_context",
    ),
    # No setting stops a queue's reader from spinning.
    Rebinding(
        "cpu queues",
        "vllm.distributed.device_communicators.shm_broadcast",
        "SpinCondition",
        "is_reader context notify_address busy_loop_s",
        "rigserve.patches.cpu.pipeline:SleepingCondition",
    ),
    Rebinding(
        "cpu queues",
        "vllm.distributed.device_communicators.shm_broadcast",
        "sched_yield",
        "",
        "rigserve.patches.cpu.pipeline:nap",
    ),
    # Unlike the GPU worker, the CPU worker names its runner class directly.
    Rebinding(
        "cpu",
        "vllm.v1.worker.cpu_worker",
        "CPUModelRunner",
        "vllm_config device",
        "rigserve.patches.worker.choice:make_runner",
    ),
    # The runner names its handler class directly.
    Rebinding(
        "cpu",
        "vllm.v1.worker.gpu.model_runner",
        "PPHandler",
        "max_num_reqs num_speculative_steps device",
        "rigserve.patches.cpu.pipeline:GlooHandler",
    ),
)

_applied: set[Use] = set()
"""These uses have been applied. A forked rank inherits the set from its parent, along with the rebindings."""


class IncompatibleVllmError(RuntimeError):
    pass


def check(rebindings: Iterable[Rebinding] = REBINDINGS) -> None:
    """Raise `IncompatibleVllmError` unless vLLM's version and each name's parameters are the expected ones."""
    if (installed := version("vllm").partition("+")[0]) != VLLM_VERSION:
        raise IncompatibleVllmError(f"rigserve needs vLLM {VLLM_VERSION}, and this host has {installed}")
    for row in rebindings:
        original = getattr(resolve_name(row.owner), row.name, None)
        found = ABSENT if original is None else " ".join(inspect.signature(original).parameters)
        if found != row.parameters:
            raise IncompatibleVllmError(f"{row.owner}.{row.name} should take ({row.parameters}); found ({found})")


def apply(*uses: Use) -> None:
    """Check and apply the rebindings for `uses`, each only once. Call it before building a runner or a queue."""
    chosen = [row for row in REBINDINGS if row.use in uses and row.use not in _applied]
    _applied.update(uses)
    check(chosen)
    for row in chosen:
        setattr(resolve_name(row.owner), row.name, resolve_name(row.replacement))
