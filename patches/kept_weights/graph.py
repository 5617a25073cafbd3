"""This module finds the objects that a model is made of, and names each by the path that leads to it."""

from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

Path = tuple[str | int | None, ...]
"""Each step is a key or an index. None leads from an object to its `__dict__`."""

_VALUES = (type(None), int, float, str, bytes, type, Enum, ModuleType, torch.dtype, torch.device, torch.Size)
_MODEL_PACKAGES = ("vllm.", "rigserve.patches.")
_PROCESS_PACKAGES = ("vllm.config.", "vllm.distributed.", "vllm.compilation.")
"""These objects belong to the process, which makes them anew. A model may point to them, but loading leaves them."""


def _is_part_of_model(node: object) -> bool:
    package = type(node).__module__
    own = package.startswith(_MODEL_PACKAGES) and not package.startswith(_PROCESS_PACKAGES)
    return isinstance(node, torch.nn.Module | torch.Tensor | SimpleNamespace) or (own and hasattr(node, "__dict__"))


def _children(node: object) -> Iterable[tuple[str | int | None, object]]:
    if isinstance(node, dict):
        return [(key, value) for key, value in node.items() if isinstance(key, str | int)]
    if isinstance(node, list | tuple):
        return enumerate(node)
    return [(None, vars(node))] if _is_part_of_model(node) else ()


def walk(root: object) -> Iterator[tuple[Path, Any]]:
    """Yield each object once, with a shortest path to it. Plain values, such as numbers, are left out."""
    waiting: deque[tuple[Path, object]] = deque([((), root)])
    seen = {id(root)}
    while waiting:
        path, node = waiting.popleft()
        yield path, node
        for step, child in _children(node):
            if id(child) not in seen and not isinstance(child, _VALUES):
                seen.add(id(child))
                waiting.append(((*path, step), child))


def follow(root: Any, path: Path) -> Any:
    for step in path:
        root = vars(root) if step is None else root[step]
    return root
