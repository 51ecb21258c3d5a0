"""Reads the lines of JSON that a stage writes as it goes, and that outlive its being killed."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Entry = dict[str, Any]
_PLANNED = {"test", "ranks"}


def read(path: Path) -> list[Entry]:
    entries = []
    for line in path.read_text().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):  # the writer was killed in the middle of this line
            entries.append(json.loads(line))
    return entries


def cases(entries: Sequence[Entry]) -> dict[str, tuple[str, str]]:
    """Each test's outcome, and the text of its failure, from the entries of `plugin`.

    The outer pytest has the last word. Without it, a case has passed only if every rank says so.
    """
    ranks = {entry["test"]: entry["ranks"] for entry in entries if entry.keys() == _PLANNED}
    reports: dict[str, list[Entry]] = {test: [] for test in ranks}
    latest = None
    for entry in entries:
        if entry.get("test") in reports and "outcome" in entry:
            reports[entry["test"]].append(entry)
            latest = entry["test"] if entry["outcome"] == "started" else latest
    return {test: _outcome(reports[test], ranks[test], is_latest=test == latest) for test in ranks}


def figures(entries: Sequence[Entry]) -> list[Entry]:
    """The last entry on each figure of `rondel bench targets`."""
    rows = {(entry["target"], entry["case"]): entry for entry in entries if "target" in entry}
    return list(rows.values())


def _outcome(reports: Sequence[Entry], ranks: int, *, is_latest: bool) -> tuple[str, str]:
    ends = [report for report in reports if report["outcome"] != "started"]
    if outer := [report for report in ends if not report["in_rank"]]:
        return outer[-1]["outcome"], outer[-1]["text"]
    if failures := [report["text"] for report in ends if report["outcome"] == "failed"]:
        return "failed", "\n".join(dict.fromkeys(failures))
    if len(ends) >= ranks:
        return "passed" if all(end["outcome"] == "passed" for end in ends) else "skipped", ""
    if not reports:
        return "not run", ""
    return ("unfinished", "") if is_latest else ("failed", "It hung, or its job crashed.")
