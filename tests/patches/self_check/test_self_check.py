"""These tests check that the self-checks pass on sound kernels and copies, and catch broken ones."""

import re

import pytest
import torch

from rigserve.common.errors import UserError
from rigserve.patches.kernels import portable, portable_flash
from rigserve.patches.kernels.experts.exl3 import products
from rigserve.patches.self_check import kernels, peers


@pytest.mark.interpreted
def test_sound_kernels_pass():
    assert {level for level, _ in kernels.check(flash=True)} == {"ok"}


@pytest.mark.interpreted
def test_each_kernel_that_silently_does_nothing_is_found(monkeypatch):
    def idle_on_nvfp4(*arguments):
        *first, slots, kv_cache = arguments
        return write(*first, None if kv_cache == "nvfp4" else slots, kv_cache)

    write, multiply, route = portable.write_latents, products.multiply, portable.route
    monkeypatch.setattr(portable, "write_latents", idle_on_nvfp4)
    monkeypatch.setattr(portable, "write_index_keys", lambda *args: None)
    monkeypatch.setattr(portable, "route", lambda *args: route(*args)._replace(topk_ids=torch.zeros(3, 4).int()))
    monkeypatch.setattr(portable, "choose_keys", lambda *args: None)
    monkeypatch.setattr(portable_flash, "expand_pools", lambda *args: None)
    monkeypatch.setattr(products, "multiply", lambda *args: multiply(*args).zero_())
    level, message = next(kernels.check(flash=True))
    named = re.findall(r"[,;] ([\w ]+?) (?:is off|has)", message)
    assert (level, named) == (
        "fail",
        [
            "attention on nvfp4 rows",
            "the indexer",
            "the router",
            "context parallelism",
            "an EXL3 layer",
            "pooling and stream mixing",
        ],
    )


def test_tuning_stops_at_a_winner_that_computes_something_else():
    from rigserve.patches.tuning.results import require_agreement

    want = torch.randn(3, 64)
    require_agreement("INT8 output", want.bfloat16(), want)
    for wrong in (want * 0, want * torch.nan, want.flip(0)):
        with pytest.raises(UserError, match=r"INT8 output .* Nothing was stored"):
            require_agreement("INT8 output", wrong, want)


def test_one_wrong_byte_in_a_copy_is_found(monkeypatch):
    def flip(target, source):
        target.copy_(source)[-1] ^= 1

    monkeypatch.setattr(peers, "_SIZES", (4096,))
    copies = (torch.Tensor.copy_, flip, lambda *args: None)
    assert [peers.wrong_bytes("cpu", "cpu", copy) for copy in copies] == [0, 1, 4096]
