"""This module records how a step of loading changed a model, and makes the same changes to one that was built alike.

A record is a pickle. It names the objects that the model already had by their paths, and large storages by numbers, so
it holds only the new objects and the small tensors. Kernels write to some of those, such as Marlin's locks, and every
process therefore gets them as they were after the load.
"""

import io
import pickle
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor, UntypedStorage

from rigserve.patches.kept_weights.blocks import bytes_of, checksum
from rigserve.patches.kept_weights.graph import Path, follow, walk

LARGE_BYTES = 64 << 10


class _View(NamedTuple):
    storage: UntypedStorage
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "_View":
        place = (int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())
        return cls(tensor.untyped_storage(), tensor.dtype, *place)

    def tensor(self) -> Tensor:
        """Return the tensor. If its storage is a stand-in that is too small, every element is the first one."""
        empty = torch.empty(0, dtype=self.dtype, device=self.storage.device)
        last = self.offset + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        if all(self.shape) and last * empty.itemsize >= self.storage.nbytes():
            return empty.set_(self.storage, 0, self.shape, (0,) * len(self.shape))
        return empty.set_(self.storage, self.offset, self.shape, self.stride)


def _state(tensor: Tensor) -> object:
    """Return a value that changes if the tensor is written to or given other memory."""
    contents = None if tensor.is_meta else checksum(bytes_of(tensor.untyped_storage()))
    return tensor.data_ptr(), _View.of(tensor)[1:], tensor._version, contents


def _held(value: object) -> Callable[[], object]:
    """Refer to a value. A tensor is not kept alive, because loading replaces weights to free their memory."""
    return weakref.ref(value) if isinstance(value, Tensor) else lambda: value


def _entries(container: Any) -> dict[Any, object]:
    if isinstance(container, set):
        return dict.fromkeys(container, True)
    return dict(enumerate(container) if isinstance(container, list) else container)


class Snapshot:
    """Remembers a model as it is now, to record what the next step changes."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._nodes: dict[int, tuple[Path, Callable[[], object]]] = {}
        self._containers: list[tuple[Any, dict[Any, Callable[[], object]]]] = []
        self._tensors: list[tuple[weakref.ref[Tensor], object]] = []
        for path, node in walk(model):
            if not isinstance(node, tuple):
                self._nodes[id(node)] = path, _held(node)
            if isinstance(node, dict | list | set):
                self._containers.append((node, {key: _held(value) for key, value in _entries(node).items()}))
            elif isinstance(node, Tensor):
                # A parameter is always recorded. Anything else that stays the same is left to the constructor, so
                # buffers that depend on the context or the batch size follow the new settings.
                self._tensors.append((weakref.ref(node), isinstance(node, torch.nn.Parameter) or _state(node)))

    def path_of(self, node: object) -> Path | None:
        path, held = self._nodes.get(id(node), (None, None))
        return path if held and held() is node else None

    def _changed_containers(self) -> Iterator[tuple[Any, Any, list[Any]]]:
        for container, before in self._containers:
            now = _entries(container)
            removed = [key for key in before if key not in now]
            # A freed tensor's weak reference gives None, which must not pass for an attribute that was set to None.
            changed = {
                key: value
                for key, value in now.items()
                if key not in before or before[key]() is not value or (value is None and _is_weak(before[key]))
            }
            if changed or removed:
                yield (container, changed, removed) if isinstance(container, dict) else (container, [*container], [])

    def _changed_tensors(self) -> Iterator[tuple[Tensor, _View]]:
        for held, before in self._tensors:
            if (tensor := held()) is not None and (before is True or before != _state(tensor)):
                yield tensor, _View.of(tensor)

    def record(self, number_of: Callable[[UntypedStorage], int | None]) -> bytes:
        """Return the changes since this snapshot. A storage to which `number_of` gives no number is copied."""
        file = io.BytesIO()
        _Recorder(file, self, number_of).dump(([*self._changed_containers()], [*self._changed_tensors()]))
        return file.getvalue()


def _is_weak(held: object) -> bool:
    return isinstance(held, weakref.ref)


def _new_storage(contents: Any, device: torch.device) -> UntypedStorage:
    return torch.tensor(contents, device=device).untyped_storage()


def _new_tensor(kind: type[Tensor], view: _View) -> Tensor:
    return view.tensor() if kind is Tensor else Tensor._make_subclass(kind, view.tensor())


def _set_attributes(tensor: Tensor, attributes: dict[str, object]) -> None:
    vars(tensor).update(attributes)


class _Recorder(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, snapshot: Snapshot, number_of: Callable[[UntypedStorage], int | None]) -> None:
        super().__init__(file)
        self._snapshot, self._number_of = snapshot, number_of

    def persistent_id(self, node: object) -> bytes | int | None:
        if isinstance(node, UntypedStorage):
            return self._number_of(node)
        path = self._snapshot.path_of(node)
        return None if path is None else pickle.dumps(path)

    def reducer_override(self, node: Any) -> Any:
        if isinstance(node, UntypedStorage) and node.device.type == "meta":  # A vision tower that is not loaded.
            return partial(UntypedStorage, device="meta"), (node.nbytes(),)
        if isinstance(node, UntypedStorage):
            return _new_storage, (bytes_of(node).cpu().numpy(), node.device)
        if isinstance(node, Tensor):
            return _new_tensor, (type(node), _View.of(node)), dict(vars(node)), None, None, _set_attributes
        if type(node) is weakref.ref:
            return weakref.ref, (node(),)
        return super().reducer_override(node)


def repeat(record: bytes, model: torch.nn.Module, storage_of: Callable[[int], UntypedStorage]) -> None:
    """Make the recorded changes to `model`, which must have been built as the recorded one was."""

    class Reader(pickle.Unpickler):
        def persistent_load(self, name: bytes | int) -> object:
            return storage_of(name) if isinstance(name, int) else follow(model, pickle.loads(name))

    containers, tensors = Reader(io.BytesIO(record)).load()
    for container, entries, removed in containers:
        for key in removed:
            container.pop(key, None)
        if not isinstance(container, dict):
            container.clear()
        (container.extend if isinstance(container, list) else container.update)(entries)
    for tensor, view in tensors:
        tensor.requires_grad_(False).data = view.tensor()


@contextmanager
def parameters_without_memory() -> Iterator[None]:
    """Free each large parameter that a layer registers, since the kept weights already fill the card.

    The meta device would also empty the buffers that constructors compute. PyTorch's own layers keep their memory,
    because they write initial values.
    """

    def free(module: torch.nn.Module, name: str, parameter: Tensor | None) -> None:
        if parameter is not None and parameter.nbytes >= LARGE_BYTES and not module.__module__.startswith("torch."):
            parameter.data = parameter.data.new_empty(()).expand(parameter.shape)

    with torch.nn.modules.module.register_module_parameter_registration_hook(free):
        yield
