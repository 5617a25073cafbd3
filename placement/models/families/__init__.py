"""Each module but `dflash` describes one family of models. `all_families` finds them, so no list needs editing.

A module may import the other families, and `family`, `layers`, `quantization` and `exl3` from `placement.models`.
"""

import importlib
import pkgutil
from functools import cache

from rigserve.placement.models.family import ModelFamily


@cache
def all_families() -> tuple[type[ModelFamily], ...]:
    """Return every class in this package's modules that gives a family a name of its own."""
    modules = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    classes = (value for module in modules for value in vars(module).values() if isinstance(value, type))
    return tuple(dict.fromkeys(each for each in classes if issubclass(each, ModelFamily) and "NAME" in vars(each)))
