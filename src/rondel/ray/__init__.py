"""Horovod's `RayExecutor`, which makes ranks of Ray's actors. It needs the extra `ray`."""

import importlib.util

if importlib.util.find_spec("ray") is None:
    raise ModuleNotFoundError(
        'rondel.ray needs Ray. Run `pip install ".[ray]"` in a clone of Rondel, or '
        "`pip install ray`.",
        name="ray",
    )

from rondel.ray._executor import ElasticRayExecutor, RayExecutor

__all__ = ["ElasticRayExecutor", "RayExecutor"]
