"""What the user asked of an elastic job, checked."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rondel import _checks
from rondel._elastic.supervisor.folder import NAME
from rondel._reporting.supervision import STATE_DIR
from rondel.launch.arguments import absolute
from rondel.launch.hosts import MOST_RANKS

FLAGS = {
    "least": "--min-np",
    "most": "--max-np",
    "script": "--host-discovery-script",
    "slots": "--slots-per-host",
    "timeout": "--elastic-timeout",
    "reset_limit": "--reset-limit",
    "cooldown": "--blacklist-cooldown-range",
    "state_dir": "--state-dir",
    "host_timeout": "--host-timeout",
    "resume": "--resume",
}


@dataclass(frozen=True)
class Rules:
    """Each is `None` unless it was given."""

    least: int | None = None
    most: int | None = None
    script: str | None = None
    slots: int | None = None
    timeout: float | None = None
    reset_limit: int | None = None
    cooldown: Sequence[float] | None = None
    state_dir: str | None = None
    host_timeout: float | None = None
    resume: str | None = None
    words: Sequence[str] | None = None
    """What followed `rondel run`, if that started the job."""

    @property
    def is_elastic(self) -> bool:
        given = self.least, self.script, self.state_dir, self.resume
        return any(value is not None for value in given)

    def unused(self) -> list[str]:
        given = [flag for name, flag in FLAGS.items() if getattr(self, name) is not None]
        if self.is_elastic:
            return [FLAGS["slots"]] if self.slots is not None and self.script is None else []
        return [f"{flag} without --min-np" for flag in given]

    def with_environment(self, environment: Mapping[str, str]) -> "Rules":
        if self.state_dir is not None and not self.state_dir.strip():
            raise ValueError("--state-dir must name a folder")
        named = self.state_dir or environment.get(STATE_DIR, "").strip()
        rules = dataclasses.replace(self, state_dir=absolute(named), resume=absolute(self.resume))
        if self.resume is not None and named:
            raise ValueError(f"give --resume, or else --state-dir or {STATE_DIR}, but not both")
        if self.resume is not None and not NAME.fullmatch(os.path.basename(rules.resume or "")):
            raise ValueError(
                f"--resume takes the rondel-* folder that a job named at its end, not "
                f"{self.resume!r}. For a folder of your own, use --state-dir"
            )
        text = environment.get("HOROVOD_ELASTIC_TIMEOUT", "").strip()
        if self.timeout is not None or not text or not rules.is_elastic:
            return rules
        try:
            return dataclasses.replace(rules, timeout=float(text))
        except ValueError:
            raise ValueError(f"HOROVOD_ELASTIC_TIMEOUT must be seconds, not {text!r}") from None

    def check(self, ranks: int) -> None:
        for name in ("least", "most", "slots", "reset_limit"):
            value, lowest = getattr(self, name), int(name != "reset_limit")
            is_whole = _checks.is_whole(value)
            if value is not None and not (is_whole and lowest <= value <= MOST_RANKS):
                raise ValueError(
                    f"{FLAGS[name]} must be a whole number from {lowest} to {MOST_RANKS}, not "
                    f"{value!r}"
                )
        for name in ("timeout", "host_timeout"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{FLAGS[name]} must be a number of seconds above 0, not {value}")
        if not (self.least or ranks) <= ranks <= (self.most or ranks):
            bounds = self.least or ranks, self.most or "any"
            raise ValueError(
                f"-np must be from --min-np to --max-np, but {ranks} is not from {bounds[0]} to "
                f"{bounds[1]}"
            )
        if self.cooldown is not None and not (
            len(self.cooldown) == 2 and 1 <= self.cooldown[0] <= self.cooldown[1] < math.inf
        ):
            raise ValueError(
                f"{FLAGS['cooldown']} takes seconds LOW and HIGH, with 1 <= LOW <= HIGH, not "
                f"{list(self.cooldown)}"
            )
