"""This module makes vLLM's CPU platform work without the compiled extension, which the CUDA wheel lacks."""

from types import SimpleNamespace
from typing import Any

from triton.backends import backends


class _InterpreterDriver:
    """A Triton driver that is active and has no device, which vLLM's linear attention takes to mean a CPU."""

    @staticmethod
    def is_active() -> bool:
        return True


# vLLM turns Triton off unless exactly one driver is active, and the interpreter has none. This must precede vLLM.
backends.clear()
backends["interpreter"] = SimpleNamespace(compiler=None, driver=_InterpreterDriver)

from vllm.platforms.cpu import CpuPlatform  # noqa: E402


class CpuEnginePlatform(CpuPlatform):
    ray_device_key = "GPU"  # Ranks claim logical GPUs, so that bundles are the same as in production.
    device_control_env_var = "CUDA_VISIBLE_DEVICES"

    @classmethod
    def import_kernels(cls) -> None:
        """Do nothing, because the wheel has no CPU kernels."""

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if attn_selector_config.use_mla:
            raise ValueError("the CPU engine runs latent attention only for sparse models, such as GLM-5")
        return "rigserve.patches.cpu.attention.DenseBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        # Not super(): it turns off async scheduling, chunked prefill and prefix caching, which production uses.
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        # Not super(): it shrinks blocks for triton-cpu, and more blocks make the interpreter slower.
        import vllm.v1.worker.cpu.shm  # noqa: F401  Stubs streams and pinned memory, before the runner is imported.
        from vllm.triton_utils.dispatcher import register_kernels

        from rigserve.patches.cpu.bookkeeping import BOOKKEEPING
        from rigserve.patches.cpu.embedding import EMBEDDING
        from rigserve.patches.cpu.helpers import HELPERS

        register_kernels(BOOKKEEPING | EMBEDDING | HELPERS)


def register_models() -> None:
    """Register the CUDA model classes. Off CUDA, vLLM would fall back to generic code that production never runs."""
    from vllm import ModelRegistry

    import rigserve.patches.cpu.quantised  # noqa: F401  It registers itself.

    package = "vllm.models.deepseek_v32.nvidia"
    for architecture in ("GlmMoeDsaForCausalLM", "DeepseekV32ForCausalLM"):
        ModelRegistry.register_model(architecture, f"{package}.model:DeepseekV32ForCausalLM")
    ModelRegistry.register_model("DeepseekV32MTPModel", f"{package}.mtp:DeepseekV32MTP")
