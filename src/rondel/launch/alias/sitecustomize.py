"""`import horovod` gives Rondel in every Python that has this folder on its PYTHONPATH.

`rondel run --as-horovod` puts the folder there, so nothing else is affected. This file runs at the
start of every such process, in any Python, and imports Rondel only when Horovod is asked for.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

TYPE_CHECKING = False  # Importing `typing` would slow every start.
if TYPE_CHECKING:
    from typing import Any

# Rondel has this release's interface. Libraries compare it to decide which calls they may make.
_VERSION = "0.28.1"
_ESTIMATORS = ("spark.torch", "spark.keras", "spark.lightning", "spark.common")
# These two modules cannot be Rondel's own: one has another version, and one has no counterpart.
_FRONTS = ("horovod", "horovod.runner")
# These modules, and the packages above them, stand for `rondel.common.util`.
_HELPERS = ("horovod.runner.common.util.env", "horovod.runner.util.threads")


class _Horovod:
    """The finder and the loader of `horovod` and all below it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        top, _, rest = name.partition(".")
        if top != "horovod":
            return None
        if rest == "mxnet":
            raise ModuleNotFoundError(
                f"{name} is not supported, since MXNet's makers have retired it. Under `rondel run "
                "--as-horovod`, Horovod is Rondel, which serves PyTorch, TensorFlow 2 and Keras"
            )
        if rest in _ESTIMATORS:
            raise ModuleNotFoundError(
                f"{name} is not supported: Rondel has no estimators for Spark. Write the training "
                "as a function, and pass it to horovod.spark.run"
            )
        loader: Any = self
        if name.startswith("horovod.runner."):
            is_helper = any(f"{helper}.".startswith(f"{name}.") for helper in _HELPERS)
            return ModuleSpec(name, loader, is_package=True) if is_helper else None
        real = importlib.util.find_spec("rondel" if name in _FRONTS else f"rondel.{rest}")
        if real is None:
            return None
        is_package = real.submodule_search_locations is not None
        spec = ModuleSpec(name, loader, origin=real.origin, is_package=is_package)
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name.startswith("horovod.runner."):
            helpers = importlib.import_module("rondel.common.util")
            vars(module).update({key: getattr(helpers, key) for key in helpers.__all__})
            return
        if name not in _FRONTS:
            # An import returns whatever it finds here afterwards.
            sys.modules[name] = importlib.import_module("rondel" + name[len("horovod") :])
            return
        import rondel

        vars(module)["run"] = rondel.run
        if name == "horovod":
            vars(module).update(__version__=_VERSION, __getattr__=lambda key: getattr(rondel, key))
            importlib.import_module("horovod.runner")
            importlib.import_module("horovod.common.exceptions")
            importlib.import_module("horovod.common.process_sets")

    def find_distributions(self, context: Any = None) -> list[Any]:
        """Answer libraries that ask `importlib.metadata` whether Horovod is installed."""
        if (getattr(context, "name", None) or "").lower() != "horovod":
            return []
        from importlib.metadata import Distribution
        from pathlib import Path

        class Horovod(Distribution):
            def read_text(self, filename: str) -> str | None:
                text = f"Metadata-Version: 2.1\nName: horovod\nVersion: {_VERSION}\n"
                return text if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                return Path(__file__).parent / path

        return [Horovod()]


def is_installed() -> bool:
    """This file may be loaded twice, under two names, so the class is known by its own name."""
    return any(type(finder).__name__ == _Horovod.__name__ for finder in sys.meta_path)


def install() -> None:
    """A process that was running before it became a rank, such as Ray's, calls this itself."""
    if not is_installed():
        sys.meta_path.insert(0, _Horovod())


def _run_next_sitecustomize() -> None:
    """Run the file that this one hides. Python runs only the first sitecustomize on its path."""
    here = os.path.dirname(os.path.realpath(__file__))
    folders = [os.path.realpath(folder) for folder in sys.path]
    later = folders[folders.index(here) + 1 :]
    spec = PathFinder.find_spec("sitecustomize", [folder for folder in later if folder != here])
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    install()
    _run_next_sitecustomize()
