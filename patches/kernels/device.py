"""Choose between the Triton kernels and their PyTorch references by device."""

from types import ModuleType

import torch

from rigserve.patches.kernels import portable, reference


def kernels_for(device: torch.device) -> ModuleType:
    return portable if device.type == "cuda" else reference
