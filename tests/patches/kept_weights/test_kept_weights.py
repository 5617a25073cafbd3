"""One rank's weights go to the next through a real store. The model does all that vLLM's loading does to one."""

import gc
import threading
import uuid
import weakref
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from rigserve.common import descriptors
from rigserve.common.descriptors import DescriptorStore
from rigserve.patches.kept_weights import blocks
from rigserve.patches.kept_weights.changes import parameters_without_memory
from rigserve.patches.kept_weights.rank import KeptWeights

CPU, WIDTH = torch.device("cpu"), 256
MATRIX_BYTES = 4 * WIDTH * WIDTH


class Packed(nn.Parameter):
    """vLLM has parameter classes of its own."""


class Model(nn.Module):
    def __init__(self, context):
        super().__init__()
        self.raw, self.norm = nn.Parameter(torch.empty(WIDTH, WIDTH)), nn.Parameter(torch.ones(WIDTH))
        self.shared_later, self.bias = nn.Parameter(torch.empty(WIDTH, WIDTH)), nn.Parameter(torch.zeros(WIDTH))
        self.head, self.unused = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.empty(WIDTH, WIDTH, device="meta"))
        self.register_buffer("table", torch.zeros(WIDTH, WIDTH))
        self.context, self.positions = context, torch.arange(context)
        self.method, self.lock = SimpleNamespace(stages=["raw"], flags={"raw"}, norm=self.norm), threading.Lock()

    def load(self):
        for tensor in (*self.parameters(), self.table):
            tensor.data.normal_()
        self.packed, self.bias = Packed(self.raw.data * 2, False), None
        self.packed.scale, self.transposed = float(self.packed.max()), self.packed.data.T[1:]
        del self.raw
        self.method.stages.append("packed")
        self.method.flags.clear()
        self.method.kernel = SimpleNamespace(layer=weakref.ref(self), lock=self.lock, locks=torch.zeros(4))
        self.method.apply = lambda inputs: inputs @ self.packed * self.method.norm

    def forward(self, inputs):
        self.method.kernel.locks += 1
        return self.head(self.method.apply(inputs) @ self.table) @ self.transposed.T / self.packed.scale


def start(store, context=8, fingerprint=b"same", load=Model.load, serves=True):
    kept = KeptWeights(store, 0, fingerprint, CPU)
    if kept.taken:
        with parameters_without_memory():
            model = Model(context)
        assert model.raw.untyped_storage().nbytes() < 100
        kept.repeat_step(model)
    else:
        kept.begin_step(model := Model(context))
        load(model)
        kept.end_step()
    model.shared_later = None
    kept.finish_loading()
    if serves:
        kept.hand_over()
    return model, kept


@pytest.fixture
def store():
    DescriptorStore(name := f"rigserve-test-{uuid.uuid4().hex}")
    return name


def test_the_next_ranks_get_the_loaded_model_with_fresh_locks_and_their_own_settings(store):
    (first, kept), inputs = start(store), torch.randn(3, WIDTH)
    expected = first(inputs)
    assert (kept.taken, kept.nbytes) == (False, 3 * MATRIX_BYTES)
    del first, kept
    gc.collect()
    for context in (8, 100_000):
        model, kept = start(store, context)
        assert (kept.taken, kept.nbytes, model.method.kernel.locks.tolist()) == (True, 3 * MATRIX_BYTES, [0] * 4)
        assert torch.equal(model(inputs), expected)
        assert (model.context, len(model.positions), model.bias, hasattr(model, "raw")) == (*[context] * 2, None, False)
        assert (model.method.stages, model.method.flags, type(model.packed)) == (["raw", "packed"], set(), Packed)
        assert (model.method.kernel.layer(), model.method.kernel.lock) == (model, model.lock)
        assert model.transposed.data_ptr() == model.packed.data_ptr() + 4


def test_a_stray_write_or_another_fingerprint_forces_a_load_which_is_then_kept(store):
    start(store)[0].packed.data[200, 3] += 1
    assert [start(store)[1].taken for _ in range(2)] == [False, True]
    assert [start(store, fingerprint=b"else")[1].taken for _ in range(2)] == [False, True]


def test_a_start_that_fails_is_followed_by_a_load(store):
    start(store)
    assert [start(store, serves=False)[1].taken, start(store)[1].taken] == [True, False]


def test_a_model_that_cannot_be_kept_still_serves(store, monkeypatch):
    def load_with_a_thread(model):
        model.load()
        model.helper = threading.Lock()

    assert start(store, load=load_with_a_thread)[0](torch.ones(1, WIDTH)).isfinite().all()
    assert start("no such store")[0](torch.ones(1, WIDTH)).isfinite().all()

    real_open, opened = blocks.Block.open, []

    def open_only_one(*args):
        if opened:
            raise MemoryError
        opened.append(real_open(*args))
        return opened[0]

    with monkeypatch.context() as patched:
        patched.setattr(blocks, "_BLOCK_BYTES", 1)
        patched.setattr(blocks.Block, "open", open_only_one)
        model, kept = start(store)
        assert (kept.taken, len(opened), bool(model(torch.ones(1, WIDTH)).isfinite().all())) == (False, 1, True)
    assert not start(store)[1].taken


def test_weights_that_are_not_on_the_ranks_device_are_neither_moved_nor_copied(store):
    kept, model = KeptWeights(store, 0, b"same", torch.device("cuda", 0)), nn.Embedding(4096, 1024)
    kept.begin_step(model)
    kept.end_step()
    kept.finish_loading()
    kept.hand_over()
    assert (kept.nbytes, descriptors.take(store, 0)) == (0, [])


def test_a_weight_that_was_dropped_and_is_now_needed_stops_the_start(store):
    start(store)
    kept = KeptWeights(store, 0, b"same", CPU)
    kept.repeat_step(model := Model(8))
    with pytest.raises(RuntimeError, match="not built as"):
        kept.finish_loading()
    assert model.shared_later is not None


@given(st.lists(st.integers(1, 5000), max_size=12))
def test_moved_tensors_keep_their_values_and_are_aligned(sizes):
    tensors = [torch.randint(256, (size,), dtype=torch.uint8) for size in sizes]
    copies = [each.clone() for each in tensors]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(blocks, "_BLOCK_BYTES", 4096)
        made, places = blocks.move_into_blocks({n: each.untyped_storage() for n, each in enumerate(tensors)}, CPU)
    assert all(map(torch.equal, tensors, copies))
    for number, place in places.items():
        assert tensors[number].data_ptr() == made[place.block].data.data_ptr() + place.start
        assert place.start % 512 == 0
