import pytest
import torch

from patches.kernels import portable
from patches.self_check import kernels, peers


@pytest.mark.parametrize("idle", [None, "write_index_keys"])
def test_a_kernel_that_silently_does_nothing_is_found(monkeypatch, idle):
    if idle:
        monkeypatch.setattr(portable, idle, lambda *args: None)
    assert {level for level, _ in kernels.check()} == {"fail" if idle else "ok"}


def test_one_wrong_byte_in_a_copy_is_found(monkeypatch):
    def flip(target, source):
        target.copy_(source)[-1] ^= 1

    monkeypatch.setattr(peers, "_SIZES", (4096,))
    copies = (torch.Tensor.copy_, flip, lambda *args: None)
    assert [peers.wrong_bytes("cpu", "cpu", copy) for copy in copies] == [0, 1, 4096]
