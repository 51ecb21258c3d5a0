"""Horovod's `run`, which makes ranks of Spark's tasks. It needs the extra `spark`.

    run -> _driver <-- _line --> _task -> rondel._run.child -> the user's function

The function and its results travel through Spark. The line carries the ranks' places, output and
failures, which Spark would give to the driver only at a task's end.
"""

import importlib.util

if importlib.util.find_spec("pyspark") is None:
    raise ModuleNotFoundError(
        'rondel.spark needs pyspark. Run `pip install ".[spark]"` in a clone of Rondel, or '
        "`pip install pyspark`.",
        name="pyspark",
    )

from rondel.spark._function import run, run_elastic

__all__ = ["run", "run_elastic"]
