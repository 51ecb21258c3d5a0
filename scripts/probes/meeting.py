"""Processes of one machine meet through files here, so that no contender's library is involved."""

import time
from pathlib import Path

_NOTICE = 0.2


def meet(folder: Path, name: str, count: int) -> None:
    """Wait for `count` processes with different names. All leave at the same moment."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}@{time.monotonic()}").touch()
    while len(arrivals := list(folder.iterdir())) < count:
        time.sleep(_NOTICE / 10)
    moment = max(float(file.name.rpartition("@")[2]) for file in arrivals) + _NOTICE
    time.sleep(max(0, moment - time.monotonic()))
