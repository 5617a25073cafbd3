"""Make Triton's interpreter cheaper in a process that never compiles a kernel."""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from triton.runtime.interpreter import _patch_lang, interpreter_builder

_patched_modules: set[str] = set()


def patch_language_once(function: Callable[..., Any]) -> SimpleNamespace:
    """Patch `triton.language` once for each module, and never undo it.

    The interpreter would patch it on every call, and undo that for the sake of a compiler that we never run.
    """
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        _patch_lang(function)
        # The interpreter would redo every integer operation in 64 bits, for a check that only debug builds make.
        interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    return SimpleNamespace(restore=lambda: None)
