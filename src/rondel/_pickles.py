"""This module keeps stored pickles readable when Rondel's files move.

A pickle names each class and function by its module. `publish` gives Rondel's public ones a public
module, so today's pickles hold no private path. Version 1 pickles do hold private paths, and the
import hook below tells the unpickler where those objects are now.
"""

import importlib
import inspect
import sys
from collections.abc import Iterable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

_COMPRESSORS = "dgc", "int8", "method", "power_sgd", "qsgd", "random_k", "sign", "terngrad", "top_k"
_AVERAGINGS = "diloco", "local_sgd", "pairs", "sma"
_RUNTIME = "api", "features", "grouped", "handles", "lifecycle", "objects", "set_changes", "world"
_TORCH = "checkpoint", "cuda", "join", "monitor", "overlapped", "process_group", "sampler"

# For each module that a version 1 pickle can name, this gives the module that has its objects now.
_VERSION_1 = {
    **{f"rondel._{name}": "rondel" for name in _RUNTIME},
    "rondel._process_sets": "rondel._runtime.process_sets",
    "rondel._recipes": "rondel._collectives.specs",
    "rondel.launch.function": "rondel",
    **{f"rondel.torch._{name}": "rondel.torch" for name in (*_TORCH, "weighted")},
    "rondel.torch._scheduler": "rondel.torch.optimizer",
    "rondel.torch._compressors": "rondel.torch.compression",
    **{f"rondel.torch._compressors.{name}": "rondel.torch.compression" for name in _COMPRESSORS},
    "rondel.torch._averaging": "rondel.torch.averaging",
    **{f"rondel.torch._averaging.{name}": "rondel.torch.averaging" for name in _AVERAGINGS},
}


def publish(module: str, names: Iterable[str]) -> None:
    """Make pickles refer to the named classes and functions of `module` by that module."""
    for name in names:
        value = getattr(sys.modules[module], name)
        is_definition = inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value))
        if is_definition and value.__qualname__ == name and "._" in value.__module__:
            value.__module__ = module


class _Version1Modules(Loader):
    """Python asks this finder last, so it only sees modules that no longer exist."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _VERSION_1 else None

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(_VERSION_1[module.__name__])
        vars(module)["__getattr__"] = lambda name: getattr(home, name)


sys.meta_path.append(_Version1Modules())
