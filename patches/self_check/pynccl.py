"""This check loads NCCL as vLLM does, because vLLM hides a failure and goes on without its fast collectives."""

from collections.abc import Iterator

from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary


def check() -> Iterator[tuple[str, str]]:
    try:
        yield "ok", f"NCCL {NCCLLibrary().ncclGetVersion()} loads"
    except (OSError, AttributeError, ValueError) as error:
        yield (
            "fail",
            f"vLLM cannot load NCCL ({error}). Unset VLLM_NCCL_SO_PATH, and keep other NCCLs off LD_LIBRARY_PATH",
        )
