import pytest
import torch

from tests.patches.batches import DEVICE


@pytest.fixture
def seeded_device():
    torch.manual_seed(0)
    with torch.device(DEVICE):
        yield
