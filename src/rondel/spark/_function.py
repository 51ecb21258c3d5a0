"""This module defines `run`, and checks its arguments."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any, NoReturn, TypeVar

import pyspark

from rondel import _checks
from rondel._errors import RondelError
from rondel._run import pickling, seat, seating
from rondel.launch import arguments
from rondel.spark._driver import Driver
from rondel.spark._output import StreamOutput

_Result = TypeVar("_Result")
_START_TIMEOUT = "HOROVOD_SPARK_START_TIMEOUT"


def run(
    fn: Callable[..., _Result],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    start_timeout: float | None = None,
    use_mpi: bool | None = None,  # noqa: FBT001
    use_gloo: bool | None = None,  # noqa: FBT001
    extra_mpi_args: str | None = None,
    env: Mapping[str, Any] | None = None,
    stdout: IO[Any] | None = None,
    stderr: IO[Any] | None = None,
    verbose: int = 1,
    nics: Iterable[str] | str | None = None,
    prefix_output_with_timestamp: bool = False,  # noqa: FBT001, FBT002
    executable: str | os.PathLike[str] | None = None,
) -> list[_Result]:
    """Call `fn(*args, **kwargs)` on `num_proc` tasks of Spark's, and return the results by rank.

    The function calls `init()` itself. If it raises on a rank, the job is stopped and that
    exception is raised here, with the rank's traceback as its cause. `num_proc` defaults to Spark's
    default parallelism. All tasks must be running within `start_timeout` seconds.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}")
    if use_gloo is not None:
        _checks.flag("use_gloo", use_gloo)
    if extra_mpi_args or (use_mpi is not None and _checks.flag("use_mpi", use_mpi)):
        raise ValueError(
            "on Spark, ranks talk over shared memory, TCP and NCCL, with no MPI, so leave out "
            "use_mpi and extra_mpi_args. For MPI, start the job with `rondel run --mpi`."
        )
    if start_timeout is None:
        timeout = arguments.seconds(os.environ.get(_START_TIMEOUT) or 600, _START_TIMEOUT)
    else:
        timeout = arguments.seconds(start_timeout, "start_timeout")
    is_verbose = _checks.count("verbose", int(verbose), least=0, most=2) == 2
    timestamps = _checks.flag("prefix_output_with_timestamp", prefix_output_with_timestamp)
    output = StreamOutput({"stdout": stdout, "stderr": stderr}, timestamps=timestamps)
    terms = seat.Terms(seating.interfaces(nics), seating.chosen(env, "env"))
    call = pickling.dumps((fn, tuple(args), dict(kwargs or {})))
    if (context := pyspark.SparkContext._active_spark_context) is None:
        raise RondelError(
            "there is no active SparkContext. Start a SparkSession first. One of Spark Connect's "
            "will not do, since it cannot run tasks of its own."
        )
    tasks = _checks.count("num_proc", context.defaultParallelism if num_proc is None else num_proc)
    python = None if executable is None else os.fspath(executable)
    return Driver(tasks, timeout, output, verbose=is_verbose).call(context, terms, python, call)


def run_elastic(*args: Any, **kwargs: Any) -> NoReturn:
    """Horovod's elastic form of `run`, which is refused."""
    raise seating.elastic_refusal("run_elastic")
