"""A pytest plugin that writes each result to a journal at once, also from inside the ranks.

The outer pytest hears of the cases under tests/ranks only when their whole job has ended.
"""

import json
import os
from collections.abc import Generator
from typing import Any

import pytest

_REPORTS = pytest.StashKey[list[pytest.TestReport]]()


def pytest_collection_finish(session: pytest.Session) -> None:
    for item in session.items:
        if not _is_in_rank(item):
            _write(item, ranks=item.layout.ranks if hasattr(item, "layout") else 1)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    report = yield
    reports = item.stash.setdefault(_REPORTS, [])
    reports.append(report)
    if report.failed or report.when == "teardown":
        outcomes = {each.outcome for each in reports}
        outcome = next(each for each in ("failed", "skipped", "passed") if each in outcomes)
        text = "\n".join(each.longreprtext for each in reports if each.failed)
        seconds = sum(each.duration for each in reports)
        _write(item, outcome=outcome, text=text, seconds=seconds, in_rank=_is_in_rank(item))
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if not hasattr(item, "case"):  # such an item only stands for what the ranks run
        _write(item, outcome="started")


def _is_in_rank(item: pytest.Item) -> bool:
    return bool(item.config.getoption("rank_folder", None))


def _write(item: pytest.Item, **entry: object) -> None:
    line = json.dumps({"test": getattr(item, "case", item.nodeid), **entry}) + "\n"
    # The ranks share the file, so a line must go out in one write.
    with open(os.environ["VERDICT_JOURNAL"], "ab", buffering=0) as journal:
        journal.write(line.encode())
