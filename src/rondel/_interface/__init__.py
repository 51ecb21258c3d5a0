"""The functions that `rondel` exports, with Horovod's signatures."""

import inspect
import sys

from rondel import _pickles


def export(module: str, *submodules: str) -> None:
    """Make the public names that a module has imported its `__all__`, and publish them to pickles.

    Type checkers learn the same names from the module's imports of `*` and of `name as name`. They
    could not follow an `__all__` that was computed in the module itself.
    """
    found = vars(sys.modules[module])
    names = [n for n, value in found.items() if not (n.startswith("_") or inspect.ismodule(value))]
    found["__all__"] = sorted([*names, *submodules])
    _pickles.publish(module, found["__all__"])
