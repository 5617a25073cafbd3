"""This module adapts vLLM's CUDA platform to a host that may have lost a card."""

from vllm.platforms.cuda import CudaPlatform


class GpuPlatform(CudaPlatform):
    @classmethod
    def log_warnings(cls) -> None:
        """Do nothing: vLLM's version asks NVML for every card's name, which raises if one has fallen off the bus.

        Its only warning advises setting CUDA_DEVICE_ORDER, which the launch already sets.
        """
