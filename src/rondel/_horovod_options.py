"""Horovod's tuning options, and every Horovod flag and variable that has no effect in Rondel.

A tuning option has a flag, a key in horovodrun's YAML file and a variable. The launcher only sets
the variables. `init()` reads them, and names those that have no effect.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

_LEVELS = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL")
_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


class TuningOption(NamedTuple):
    flag: str
    key: str
    """The key is the option's `section.name` in the YAML file."""
    variable: str
    convert: Callable[[str], str]
    """This function turns the user's text into the variable's value, or raises `ValueError`."""

    @property
    def switches(self) -> dict[str, str]:
        """Return a yes-or-no option's flags, each with the value that it gives the variable."""
        if self.convert not in (_truth, _opposite):
            return {}
        on, off = self.convert("yes"), self.convert("no")
        if self.flag != "--log-with-timestamp":
            return {self.flag: on, f"--no-{self.flag[2:]}": off}
        older = {"--no-log-hide-timestamp": on, "--log-hide-timestamp": off}
        return {self.flag: on, "--log-without-timestamp": off} | older


def _number(text: str, most: float = 1e12) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number <= most:
        bounds = "from 0 to 1" if most == 1 else "of at least 0"
        raise ValueError(f"expected a number {bounds}, got {text[:100]!r}")
    return number


def _whole(text: str) -> str:
    if not (number := _number(text)).is_integer():
        raise ValueError(f"expected a whole number, got {text!r}")
    return str(int(number))


def _path(text: str) -> str:
    if not text or "\0" in text:
        raise ValueError(f"expected a file name, got {text[:100]!r}")
    return text


def _level(text: str) -> str:
    if text.upper() not in _LEVELS:
        raise ValueError(f"expected one of {', '.join(_LEVELS)}, got {text[:100]!r}")
    return text.upper()


def _truth(text: str) -> str:
    if text.lower() not in _YES + _NO:
        raise ValueError(f"expected true or false, got {text[:100]!r}")
    return str(int(text.lower() in _YES))


def _opposite(text: str) -> str:
    return str(1 - int(_truth(text)))


def _option(
    key: str, convert: Callable[[str], str], variable: str = "", flag: str = ""
) -> TuningOption:
    """Describe an option. Its flag and its variable are spellings of the key, unless given."""
    section, name = key.split(".")
    if section in ("autotune", "timeline", "stall_check"):
        name = section if name == "enabled" else f"{section}_{name}"
    flag = flag or name.replace("_", "-")
    return TuningOption(f"--{flag}", key, f"HOROVOD_{variable or name.upper()}", convert)


OPTIONS_WITH_EFFECT = (
    _option(
        "params.fusion_threshold_mb", lambda t: f"{int(_number(t) * 2**20)}", "FUSION_THRESHOLD"
    ),
    _option("params.hierarchical_allreduce", _truth),
    _option("autotune.enabled", _truth),
    _option("autotune.log_file", _path, "AUTOTUNE_LOG"),
    _option("timeline.filename", _path, "TIMELINE"),
    _option("timeline.mark_cycles", _truth),
    _option("stall_check.enabled", _opposite, "STALL_CHECK_DISABLE"),
    _option("stall_check.warning_time_seconds", _whole, "STALL_CHECK_TIME_SECONDS"),
    _option("stall_check.shutdown_time_seconds", _whole, "STALL_SHUTDOWN_TIME_SECONDS"),
    _option("logging.level", _level, "LOG_LEVEL", "log-level"),
)

# Everything below sets up parts that Rondel does not have. Horovod's command lines must still run.
OPTIONS_WITHOUT_EFFECT = (
    _option("params.cycle_time_ms", lambda text: str(_number(text)), "CYCLE_TIME"),
    _option("params.cache_capacity", _whole),
    _option("params.hierarchical_allgather", _truth),
    _option("params.torus_allreduce", _truth),
    _option("autotune.warmup_samples", _whole),
    _option("autotune.steps_per_sample", _whole),
    _option("autotune.bayes_opt_max_samples", _whole),
    _option("autotune.gaussian_process_noise", lambda text: str(_number(text, most=1))),
    _option("library_options.mpi_threads_disable", _truth),
    _option("library_options.num_nccl_streams", _whole),
    _option("library_options.thread_affinity", _whole),
    _option("library_options.gloo_timeout_seconds", _whole),
    _option("logging.with_timestamp", _opposite, "LOG_HIDE_TIME", "log-with-timestamp"),
)
FLAGS_WITHOUT_EFFECT = ("--jsrun", "--disable-cache")
_WITHOUT_FLAG = """
    ADASUM_MPI_CHUNK_SIZE BATCH_D2D_MEMCOPIES CONTROLLER CPU_OPERATIONS DISABLE_GROUP_FUSION
    DISABLE_NVTX_RANGES ENABLE_ASYNC_COMPLETION ENABLE_XLA_OPS
"""
VARIABLES_WITHOUT_EFFECT = sorted(
    [option.variable for option in OPTIONS_WITHOUT_EFFECT]
    + [f"HOROVOD_{name}" for name in _WITHOUT_FLAG.split()]
)
OPTIONS = OPTIONS_WITH_EFFECT + OPTIONS_WITHOUT_EFFECT
