"""Runs stages in their order, as many at once as the cores allow."""

import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from verdict.stage import Running, Stage


def run(
    stages: Sequence[Stage],
    cores: int,
    deadline: float,
    results: Path,
    on_end: Callable[[Stage], object],
) -> None:
    """No stage outlasts `deadline`, a time of `time.monotonic`. One that takes all the cores runs
    alone, and no stage overtakes another.
    """
    waiting, running = list(stages), list[Running]()
    with tempfile.TemporaryDirectory(prefix="verdict-") as folder:
        try:
            while running or (waiting and time.monotonic() < deadline):
                for each in [each for each in running if each.is_over()]:
                    each.finish(results)
                    running.remove(each)
                    on_end(each.stage)
                while waiting and time.monotonic() < deadline:
                    if running and sum(r.stage.cores for r in running) + waiting[0].cores > cores:
                        break
                    running.append(Running(waiting.pop(0), Path(folder), deadline))
                time.sleep(0.05)
            for stage in waiting:
                stage.reason = "the time ran out"
        finally:
            for each in running:
                each.finish(results)
