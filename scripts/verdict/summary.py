"""The verdict in two files: a short one to read, and one with every test and figure."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from verdict import journal
from verdict.stage import Stage

FILES = ("summary.txt", "results.json")
_MOST_NAMES = 10


def faults(stages: Sequence[Stage]) -> list[str]:
    """Why the verdict is a failure. It is a success if there is no reason."""
    found = [f"{stage.name}: {stage.outcome}" for stage in stages if stage.has_failed]
    missed = sum(figure["verdict"] == "missed" for figure in _figures(stages))
    return found + ([f"figures that miss their targets: {missed}"] if missed else [])


def text(facts: Mapping[str, object], stages: Sequence[Stage]) -> str:
    reasons = faults(stages)
    lines = [f"FAILED ({'; '.join(reasons)})" if reasons else "PASSED, as far as it ran", ""]
    lines += [f"{name}: {value}" for name, value in facts.items()]
    lines += ["", "Stages"]
    for stage in stages:
        lines.append(f"  {headline(stage)}")
        cases = journal.cases(stage.entries).items()
        names = [f"{how}: {test}" for test, (how, _) in cases if how in ("failed", "unfinished")]
        lines += [f"      {name}" for name in names[:_MOST_NAMES]]
    lines += ["", "Targets"]
    figures = _figures(stages)
    for target, aim in dict.fromkeys((figure["target"], figure["aim"]) for figure in figures):
        lines.append(f"  {target}, {aim}")
        lines += [f"    {_line(figure)}" for figure in figures if figure["target"] == target]
    return "\n".join(lines if figures else [*lines, "  not run"]) + "\n"


def headline(stage: Stage) -> str:
    counts = Counter(outcome for outcome, _ in journal.cases(stage.entries).values())
    details = [f"{stage.seconds:.0f} s"] if stage.seconds else []
    details += [stage.reason] if stage.reason else []
    details += [f"{count} {outcome}" for outcome, count in counts.items()]
    return f"{stage.outcome:<10}{stage.name}" + (f" ({', '.join(details)})" if details else "")


def write(folder: Path, facts: Mapping[str, object], stages: Sequence[Stage]) -> None:
    records = [
        {name: getattr(stage, name) for name in ("name", "outcome", "reason", "seconds")}
        | {"tests": {test: how for test, (how, _) in journal.cases(stage.entries).items()}}
        for stage in stages
    ]
    whole = {**facts, "faults": faults(stages), "stages": records, "figures": _figures(stages)}
    for name, content in zip(
        FILES, (text(facts, stages), json.dumps(whole, indent=1)), strict=True
    ):
        (folder / name).write_text(content)


def _figures(stages: Sequence[Stage]) -> list[journal.Entry]:
    return [figure for stage in stages for figure in journal.figures(stage.entries)]


def _line(figure: journal.Entry) -> str:
    line = "{verdict:<16}{case}, ranks {ranks}, {card}".format(**figure)
    if "ratio" in figure:
        line += ": {ratio:.3f} = {rondel:.5g} / {peer:.5g} {unit}".format(**figure)
    return line + (f" ({figure['reason']})" if figure.get("reason") else "")
