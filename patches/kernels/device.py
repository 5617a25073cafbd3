"""Choose between the Triton kernels and their PyTorch references by device."""

from types import ModuleType

import torch

from rigserve.patches.kernels import portable, portable_flash, reference, reference_flash


def kernels_for(device: torch.device) -> ModuleType:
    return portable if device.type == "cuda" else reference


def flash_kernels_for(device: torch.device) -> ModuleType:
    return portable_flash if device.type == "cuda" else reference_flash
