"""Settings from the environment. They are read once, at `init()`, and compared across ranks."""

import difflib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rondel import _core
from rondel._errors import MismatchError, RondelError
from rondel._horovod_options import VARIABLES_WITHOUT_EFFECT

ALGORITHMS = ("auto", *_core.allreduce_algorithms(), "vendor")
TRANSPORTS = ("auto", "shm", "mpi", "tcp", "nccl")
_MOST_FLOWS = 16
_LOG_LEVELS = ("warning", "trace", "debug", "info", "error", "fatal")
_NO, _YES = ("0", "false", "no", "off"), ("1", "true", "yes", "on")

VARIABLES = tuple(
    f"RONDEL_{name}"
    for name in (
        *("ALGORITHM", "TRANSPORT", "WAIT", "CONVENTIONS", "STALL_WARNING", "TIMEOUT", "TIMELINE"),
        *("STATE_DIR", "MPIRUN", "CUDA_LIBRARY", "NVRTC_LIBRARY", "NCCL_LIBRARY"),
        *("NETWORK_INTERFACE", "TCP_FLOWS", "SECRET", "HOST_POOL", "SERVERS", "TUNING"),
    )
)


@dataclass(frozen=True)
class Settings:
    algorithm: str = "auto"
    """An allreduce that names no algorithm uses this one."""
    transport: str = "auto"
    """`auto` is shared memory within a host, MPI or TCP between hosts, and NCCL between GPUs."""
    tcp_flows: int | None = None
    """Large messages to a peer take so many connections in turn."""
    wait: str = "backward"
    """An optimizer waits for its gradients in `backward` or in `step`."""
    conventions: str = "rondel"
    """With `horovod`, collectives have Horovod's gradients, and a joined rank counts as zeros."""
    bucket_bytes: int | None = None
    """An optimizer that names no bucket size uses this one."""
    servers: int = 0
    """So many of the launcher's last processes are summation servers."""
    autotune: bool = False
    stall_warning: float = 60.0
    timeout: float = math.inf
    """After so many seconds of waiting, a late rank is reported, and the job fails."""

    # For the remaining settings, rank 0's values count for all ranks.
    host_pool: bool = True
    tuning: str = ""
    autotune_log: str = ""
    timeline: str = ""
    mark_cycles: bool = False
    log_level: str = "warning"
    without_effect: tuple[str, ...] = ()

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> "Settings":
        names = (name for name in environment if name.upper().startswith(("RONDEL_", "HOROVOD_")))
        environment = {name: environment[name] for name in names}
        given = {name: value.strip() for name, value in environment.items() if value.strip()}
        _refuse_unknown(given)
        timeline = given.get("RONDEL_TIMELINE") or given.get("HOROVOD_TIMELINE", "")
        unchecked = _choice(environment, "HOROVOD_STALL_CHECK_DISABLE", _NO + _YES) in _YES
        warning = _seconds(given, "HOROVOD_STALL_CHECK_TIME_SECONDS", cls.stall_warning)
        timeout = _seconds(given, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", cls.timeout)
        by_host = _choice(environment, "HOROVOD_HIERARCHICAL_ALLREDUCE", _NO + _YES) in _YES
        horovods = {"RONDEL_ALGORITHM": "hierarchical"} if by_host else {}
        if unchecked:
            warning = timeout = math.inf
        autotune = _choice(environment, "HOROVOD_AUTOTUNE", _NO + _YES) in _YES
        if autotune and "RONDEL_TUNING" in given:
            raise RondelError("RONDEL_TUNING and HOROVOD_AUTOTUNE are both set: choose one tuning")
        algorithm = _choice(horovods | given, "RONDEL_ALGORITHM", ALGORITHMS)
        if (servers := _servers(given)) == 0 and algorithm == "servers":
            raise RondelError("RONDEL_ALGORITHM is servers, but RONDEL_SERVERS names none")
        return cls(
            servers=servers,
            autotune=autotune,
            autotune_log=given.get("HOROVOD_AUTOTUNE_LOG", ""),
            tuning=given.get("RONDEL_TUNING", ""),
            stall_warning=_seconds(given, "RONDEL_STALL_WARNING", warning),
            timeout=_seconds(given, "RONDEL_TIMEOUT", timeout),
            algorithm=algorithm,
            transport=_choice(environment, "RONDEL_TRANSPORT", TRANSPORTS),
            tcp_flows=_flows(given),
            wait=_choice(environment, "RONDEL_WAIT", ("backward", "step")),
            conventions=_choice(environment, "RONDEL_CONVENTIONS", ("rondel", "horovod")),
            bucket_bytes=_bytes(environment, "HOROVOD_FUSION_THRESHOLD"),
            host_pool=_choice(environment, "RONDEL_HOST_POOL", _YES + _NO) in _YES,
            timeline="" if timeline.upper() == "DYNAMIC" else timeline,
            mark_cycles=_choice(environment, "HOROVOD_TIMELINE_MARK_CYCLES", _NO + _YES) in _YES,
            log_level=_choice(environment, "HOROVOD_LOG_LEVEL", _LOG_LEVELS),
            without_effect=tuple(name for name in VARIABLES_WITHOUT_EFFECT if name in given),
        )

    def variables(self) -> dict[str, object]:
        """Return the settings that must be the same on every rank."""
        return {
            "RONDEL_ALGORITHM": self.algorithm,
            "RONDEL_TRANSPORT": self.transport,
            "RONDEL_TCP_FLOWS": self.tcp_flows,
            "RONDEL_WAIT": self.wait,
            "RONDEL_CONVENTIONS": self.conventions,
            "RONDEL_STALL_WARNING": self.stall_warning,
            "RONDEL_TIMEOUT": self.timeout,
            "RONDEL_SERVERS": self.servers,
            "HOROVOD_AUTOTUNE": self.autotune,
            "HOROVOD_FUSION_THRESHOLD": self.bucket_bytes,
        }


def _refuse_unknown(given: Mapping[str, str]) -> None:
    # Kubernetes gives a pod variables for each service, which may have a name like "rondel-worker".
    services = [
        name.removesuffix("SERVICE_HOST") for name in given if name.endswith("_SERVICE_HOST")
    ]
    of_services = tuple(service + part for service in services for part in ("SERVICE_", "PORT"))
    for name in given:
        is_ours = name.startswith("RONDEL_") or name.upper() in VARIABLES
        if is_ours and name not in VARIABLES and not name.startswith(of_services):
            (nearest,) = difflib.get_close_matches(name.upper(), VARIABLES, 1, 0)
            raise RondelError(
                f"{name} is set, but Rondel has no such variable. Did you mean {nearest}? If it is "
                "your own, give it a name that does not begin with RONDEL_."
            )


def _seconds(given: Mapping[str, str], variable: str, default: float) -> float:
    text = given.get(variable)
    if text is None:
        return default
    if text.lower() == "off":
        return math.inf
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{0,9})?|\.[0-9]{1,9}) ?(s|m|min|h)?", text.lower())
    if not match:
        raise RondelError(
            f"{variable} is {text!r}, but must be a time such as 90, 1.5s, 10m or 2h, or else off"
        )
    seconds = float(match[1]) * {"m": 60, "min": 60, "h": 3600}.get(match[2], 1)
    return seconds if 0 < seconds < 1e9 else math.inf


def _flows(given: Mapping[str, str]) -> int | None:
    text = given.get("RONDEL_TCP_FLOWS")
    if text is not None and text not in map(str, range(1, _MOST_FLOWS + 1)):
        raise RondelError(f"RONDEL_TCP_FLOWS is {text!r}, but must be from 1 to {_MOST_FLOWS}")
    return int(text) if text else None


def _servers(given: Mapping[str, str]) -> int:
    text = given.get("RONDEL_SERVERS", "0")
    if not (text.isascii() and text.isdecimal() and len(text) < 7):
        raise RondelError(
            f"RONDEL_SERVERS is {text!r}, but must be their number. To name their hosts, use "
            "rondel run --servers."
        )
    return int(text)


def _bytes(environment: Mapping[str, str], variable: str) -> int | None:
    text = environment.get(variable, "").strip()
    if text and not (text.isascii() and text.isdecimal() and len(text) < 19):
        raise RondelError(f"{variable} is {text!r}, but must be a whole number of bytes")
    return max(int(text), 1) if text else None


def _choice(environment: Mapping[str, str], variable: str, choices: Sequence[str]) -> str:
    text = environment.get(variable, "")
    choice = text.strip().lower() or choices[0]
    if choice not in choices:
        raise RondelError(f"{variable} is {text!r}, but must be one of: {', '.join(choices)}")
    return choice


def require_equal(by_rank: Sequence[Mapping[str, object]]) -> None:
    """Raise if some name does not have the same value on every rank."""
    for name in by_rank[0]:
        sides: dict[object, list[int]] = {}
        for rank, values in enumerate(by_rank):
            sides.setdefault(values.get(name), []).append(rank)
        if len(sides) > 1:
            rows = "".join(f"  {_core.rank_list(who)}  {value}\n" for value, who in sides.items())
            raise MismatchError(
                f"ranks disagree on {name}\n{rows}It must be the same on every host. To pass a "
                "variable to all ranks, use mpirun -x NAME (Open MPI) or -genv NAME VALUE (MPICH)."
            )
