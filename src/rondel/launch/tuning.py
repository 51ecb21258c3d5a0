"""horovodrun's tuning options. Each has a flag, a key in the YAML file and a variable.

The launcher only sets the variables. `init()` reads them, and says which have no effect.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

_LEVELS = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL")
_TRUTHS = {"true": True, "yes": True, "on": True, "1": True}
_TRUTHS |= {"false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Option:
    variable: str
    key: str
    """`section.name` in the YAML file."""
    convert: Callable[[str], str]
    """From what the user wrote to the variable's value. It raises `ValueError`."""
    flag: str = ""
    """The flag that takes a value, if there is one."""
    switches: Mapping[str, str] = field(default_factory=dict)
    """The flags that take none, each with the value that it gives the variable."""


def _number(text: str, most: float = 1e12) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number <= most:
        bounds = "from 0 to 1" if most == 1 else "of at least 0"
        raise ValueError(f"expected a number {bounds}, got {text[:100]!r}")
    return number


def _real(text: str) -> str:
    return str(_number(text))


def _fraction(text: str) -> str:
    return str(_number(text, most=1))


def _whole(text: str) -> str:
    if not (number := _number(text)).is_integer():
        raise ValueError(f"expected a whole number, got {text!r}")
    return str(int(number))


def _mebibytes(text: str) -> str:
    return str(int(_number(text) * 2**20))


def _path(text: str) -> str:
    if not text or "\0" in text:
        raise ValueError(f"expected a file name, got {text[:100]!r}")
    return text


def _level(text: str) -> str:
    if text.upper() not in _LEVELS:
        raise ValueError(f"expected one of {', '.join(_LEVELS)}, got {text[:100]!r}")
    return text.upper()


def _truth(text: str) -> str:
    if text.lower() not in _TRUTHS:
        raise ValueError(f"expected true or false, got {text[:100]!r}")
    return str(int(_TRUTHS[text.lower()]))


def _opposite(text: str) -> str:
    return str(1 - int(_truth(text)))


def _value(flag: str, key: str, variable: str, convert: Callable[[str], str]) -> Option:
    return Option(f"HOROVOD_{variable}", key, convert, flag=f"--{flag}")


def _switch(flag: str, key: str, variable: str) -> Option:
    return Option(
        f"HOROVOD_{variable}", key, _truth, switches={f"--{flag}": "1", f"--no-{flag}": "0"}
    )


def _plain(section: str, name: str, convert: Callable[[str], str]) -> Option:
    """An option whose flag, key and variable are one name in three spellings."""
    full = f"autotune_{name}" if section == "autotune" else name
    spellings = full.replace("_", "-"), f"{section}.{name}", full.upper()
    return _switch(*spellings) if convert is _truth else _value(*spellings, convert)


OPTIONS = (
    _value("fusion-threshold-mb", "params.fusion_threshold_mb", "FUSION_THRESHOLD", _mebibytes),
    _value("cycle-time-ms", "params.cycle_time_ms", "CYCLE_TIME", _real),
    _plain("params", "cache_capacity", _whole),
    _plain("params", "hierarchical_allreduce", _truth),
    _plain("params", "hierarchical_allgather", _truth),
    _plain("params", "torus_allreduce", _truth),
    _switch("autotune", "autotune.enabled", "AUTOTUNE"),
    _value("autotune-log-file", "autotune.log_file", "AUTOTUNE_LOG", _path),
    _plain("autotune", "warmup_samples", _whole),
    _plain("autotune", "steps_per_sample", _whole),
    _plain("autotune", "bayes_opt_max_samples", _whole),
    _plain("autotune", "gaussian_process_noise", _fraction),
    _value("timeline-filename", "timeline.filename", "TIMELINE", _path),
    _switch("timeline-mark-cycles", "timeline.mark_cycles", "TIMELINE_MARK_CYCLES"),
    Option(
        "HOROVOD_STALL_CHECK_DISABLE",
        "stall_check.enabled",
        _opposite,
        switches={"--stall-check": "0", "--no-stall-check": "1"},
    ),
    _value(
        "stall-check-warning-time-seconds",
        "stall_check.warning_time_seconds",
        "STALL_CHECK_TIME_SECONDS",
        _whole,
    ),
    _value(
        "stall-check-shutdown-time-seconds",
        "stall_check.shutdown_time_seconds",
        "STALL_SHUTDOWN_TIME_SECONDS",
        _whole,
    ),
    _plain("library_options", "mpi_threads_disable", _truth),
    _plain("library_options", "num_nccl_streams", _whole),
    _plain("library_options", "thread_affinity", _whole),
    _plain("library_options", "gloo_timeout_seconds", _whole),
    _value("log-level", "logging.level", "LOG_LEVEL", _level),
    Option(
        "HOROVOD_LOG_HIDE_TIME",
        "logging.with_timestamp",
        _opposite,
        switches={
            "--log-with-timestamp": "0",
            "--log-without-timestamp": "1",
            "--no-log-hide-timestamp": "0",
            "--log-hide-timestamp": "1",
        },
    ),
)
