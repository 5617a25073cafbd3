import pytest
import torch
from triton.runtime import interpreter

from rigserve.patches.kernels.interpreter import patch_language_once
from tests.patches.batches import DEVICE, ON_GPU

if not ON_GPU:
    interpreter._patch_lang = patch_language_once


@pytest.fixture
def seeded_device():
    torch.manual_seed(0)
    with torch.device(DEVICE):
        yield
