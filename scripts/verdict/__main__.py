"""Builds, tests and measures within a budget of time, and leaves the results in a folder."""

import argparse
import os
import platform
import signal
import sys
import time
from pathlib import Path

from verdict import schedule, summary
from verdict.plan import Plan
from verdict.stage import LOGS, Stage

# This is kept back from the budget, to end the last stages and to write the summary.
_RESERVE_SECONDS = 8


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu-verdict", description=__doc__)
    parser.add_argument("--gpu", choices=["cuda", "standin"], required=True)
    parser.add_argument("--venv", type=Path, required=True)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--budget", type=int, required=True, help="in seconds")
    parser.add_argument("--commit", default="")
    parser.add_argument("--layouts", nargs="+", required=True)
    arguments = parser.parse_args()
    if arguments.budget <= _RESERVE_SECONDS:
        parser.error(f"BUDGET must be more than {_RESERVE_SECONDS} s, got {arguments.budget}")
    try:
        arguments.results.mkdir(parents=True, exist_ok=True)
        for name in (*LOGS, *summary.FILES):
            (arguments.results / name).write_text("")
    except OSError as error:
        parser.error(f"cannot write to RESULTS: {error}")
    return arguments


def main() -> int:
    started, arguments = time.monotonic(), parse()
    deadline, cores = started + arguments.budget - _RESERVE_SECONDS, len(os.sched_getaffinity(0))
    plan = Plan(
        arguments.gpu, arguments.venv.absolute(), arguments.layouts, arguments.budget, cores
    )
    preparations, checks = plan.preparations(), plan.checks(gpus=0)
    facts: dict[str, object] = {
        "machine": f"{platform.platform()}, {cores} cores, Python {platform.python_version()}",
        "commit": arguments.commit or "unknown",
        **dict.fromkeys(("card", "gpus", "driver", "torch", "nccl"), "unknown"),
    }

    def save() -> None:
        facts.update(*preparations[0].entries)
        if arguments.gpu == "standin":
            facts.update(dict.fromkeys(("driver", "nccl"), "stand-in"))
            facts["card"] = "stand-in (a rehearsal, whose figures are meaningless for speed)"
        facts["time"] = f"{time.monotonic() - started:.0f} s of {arguments.budget}"
        summary.write(arguments.results, facts, preparations + checks)

    def on_end(stage: Stage) -> None:
        print(summary.headline(stage), flush=True)
        save()

    def leave_out(reason: str) -> None:
        for stage in preparations + checks:
            stage.reason = stage.reason if stage.seconds else reason

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        save()
        schedule.run(preparations, cores, deadline, arguments.results, on_end)
        if any(stage.has_failed for stage in preparations):
            leave_out("it needs the probe and the build: see build.log")
        else:
            checks = plan.checks(preparations[0].entries[0]["gpus"])
            schedule.run(checks, cores, deadline, arguments.results, on_end)
    except KeyboardInterrupt:
        leave_out("the run was interrupted")
        return 130
    finally:
        save()
        print(f"\n{summary.text(facts, preparations + checks)}\nSee {arguments.results}.")
    return 1 if summary.faults(preparations + checks) else 0


if __name__ == "__main__":
    sys.exit(main())
