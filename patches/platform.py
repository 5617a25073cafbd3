"""vLLM's CUDA platform, for a host that may have lost a card."""

from vllm.platforms.cuda import CudaPlatform


class GpuPlatform(CudaPlatform):
    @classmethod
    def log_warnings(cls) -> None:
        """vLLM's own asks NVML for every card's name, and a card that has fallen off the bus raises.

        It would only advise setting CUDA_DEVICE_ORDER, which the launch sets.
        """
