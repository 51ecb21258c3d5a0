"""The options of an elastic job, and their checks."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rondel import _checks
from rondel._reporting.supervision import STATE_DIR
from rondel.launch.arguments import absolute_path, seconds
from rondel.launch.hosts import MAX_RANKS


class ElasticOptions(NamedTuple):
    """Each field has the name of its flag, and is `None` unless the user gave it."""

    min_np: int | None = None
    max_np: int | None = None
    host_discovery_script: str | None = None
    slots_per_host: int | None = None
    elastic_timeout: float | None = None
    reset_limit: int | None = None
    blacklist_cooldown_range: Sequence[float] | None = None
    state_dir: str | None = None
    host_timeout: float | None = None
    resume: str | None = None

    @property
    def is_elastic(self) -> bool:
        given = self.min_np, self.host_discovery_script, self.state_dir, self.resume
        return any(value is not None for value in given)

    def unused(self) -> list[str]:
        given = [name for name, value in self._asdict().items() if value is not None]
        if not self.is_elastic:
            return [f"{_flag(name)} without --min-np" for name in given]
        is_unused = "slots_per_host" in given and "host_discovery_script" not in given
        return ["--slots-per-host"] if is_unused else []

    def with_environment(self, environment: Mapping[str, str]) -> "ElasticOptions":
        if self.state_dir is not None and not self.state_dir.strip():
            raise ValueError("--state-dir must name a folder")
        named, resume = self.state_dir or environment.get(STATE_DIR, "").strip(), self.resume
        options = self._replace(state_dir=absolute_path(named), resume=absolute_path(resume))
        if resume is not None and named:
            raise ValueError(f"give --resume, or else --state-dir or {STATE_DIR}, but not both")
        if resume is not None and not re.search(r"/rondel-[0-9a-f]{16}\Z", options.resume or ""):
            raise ValueError(
                f"--resume takes the rondel-* folder that a job named at its end, not "
                f"{resume!r}. For a folder of your own, use --state-dir"
            )
        text = environment.get("HOROVOD_ELASTIC_TIMEOUT", "").strip()
        if self.elastic_timeout is not None or not text or not options.is_elastic:
            return options
        return options._replace(elastic_timeout=seconds(text, "HOROVOD_ELASTIC_TIMEOUT"))

    def check(self, ranks: int) -> None:
        for name in ("min_np", "max_np", "slots_per_host", "reset_limit"):
            value, lowest = getattr(self, name), int(name != "reset_limit")
            if value is not None and not (_checks.is_whole(value) and lowest <= value <= MAX_RANKS):
                bounds = f"from {lowest} to {MAX_RANKS}"
                raise ValueError(f"{_flag(name)} must be a whole number {bounds}, not {value!r}")
        for name in ("elastic_timeout", "host_timeout"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{_flag(name)} must be a number of seconds above 0, not {value}")
        if not (self.min_np or ranks) <= ranks <= (self.max_np or ranks):
            bounds = f"from {self.min_np or ranks} to {self.max_np or 'any'}"
            raise ValueError(f"-np must be from --min-np to --max-np, but {ranks} is not {bounds}")
        span = self.blacklist_cooldown_range
        if span is not None and not (len(span) == 2 and 1 <= span[0] <= span[1] < math.inf):
            rule = "takes seconds LOW and HIGH, with 1 <= LOW <= HIGH"
            raise ValueError(f"--blacklist-cooldown-range {rule}, not {list(span)}")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
