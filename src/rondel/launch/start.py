"""This script runs one of the launcher's programs: `start.py MODULE [WORD ...]`.

The script skips `rondel/__init__.py`. NumPy would take longer to import than all the rest, and
would start a thread for every core before the rank has been bound to its own.
"""

import importlib
import os
import sys
from types import ModuleType


def command(module: str) -> list[str]:
    """Return the command that calls `main` in a module of this package, on any host."""
    return [sys.executable, "-IS", os.path.abspath(__file__), module]


if __name__ == "__main__":
    sys.modules["rondel"] = ModuleType("rondel")
    sys.modules["rondel"].__path__ = [os.path.dirname(os.path.dirname(__file__))]
    sys.exit(importlib.import_module(f"rondel.launch.{sys.argv[1]}").main(sys.argv[2:]))
