"""Runs the cases of tests/ranks from the outer pytest.

Each case becomes one item for each of its layouts. The first item of a layout to run launches one
job for all that are selected; then every item reports what its ranks wrote down (see inside.py).
"""

import json
import shlex
import tempfile
from pathlib import Path

import pytest
import standin

from harness import layouts
from harness.launcher import launch

JOB_SECONDS = 900
# A case that hangs or crashes takes its job along, and the cases after it get a new one.
JOBS_PER_LAYOUT = 4

_VERDICTS = pytest.StashKey[dict]()


def at_its_layouts(function):
    """The items that stand for one case."""
    own = function.get_closest_marker("layouts")
    names = own.args if own else layouts.EVERY
    if not function.config.getoption("thorough"):
        names = [name for name in names if name in layouts.USUAL] or names
    names = function.config.getoption("layout") or names
    least = 2 if function.get_closest_marker("several_ranks") else 1
    parameters = function.name.removeprefix(function.originalname)[1:-1]
    return [
        Case.from_parent(
            function.parent,
            name=f"{function.originalname}[{parameters and parameters + '-on-'}{layout.name}]",
            function=function,
            layout=layout,
        )
        for layout in map(layouts.Layout.parse, names)
        if layout.ranks >= least and _suits(function, layout)
    ]


def _suits(function, layout):
    if marker := function.get_closest_marker("gpu"):
        return layout.gpu in marker.args
    # Beside the stand-in's tensors, arrays are NumPy's, which other layouts have tried already.
    api = getattr(function, "callspec", None) and function.callspec.params.get("api")
    return layout.gpu != "standin" or api != "arrays"


class Case(pytest.Item):
    def __init__(self, *, function, layout, **keywords):
        super().__init__(**keywords)
        self.case = function.nodeid
        self.layout = layout
        self.place = function.reportinfo()[:2]
        self.own_markers += function.own_markers
        self.add_marker(pytest.mark.timeout(0))  # The job and each case in it have their limits.
        self.add_marker(pytest.mark.xdist_group(layout.name))

    def reportinfo(self):
        return *self.place, self.name

    def runtest(self):
        verdicts = self.config.stash.setdefault(_VERDICTS, {})
        if self.layout not in verdicts:
            alike = [
                i for i in self.session.items if isinstance(i, Case) and i.layout == self.layout
            ]
            verdicts[self.layout] = _judge([item.case for item in alike], self.layout, self.config)
        outcome, text = verdicts[self.layout][self.case]
        if outcome == "skipped":
            pytest.skip(text)
        if outcome == "failed":
            again = f"{self.case.partition('::')[0]}::{self.name}"
            pytest.fail(f"{text}\nTo run it again: pytest {shlex.quote(again)}", False)


def _judge(cases, layout, config):
    """Map every case to its outcome and the text that explains it."""
    verdicts = {}
    for _ in range(JOBS_PER_LAYOUT):
        left = [case for case in cases if case not in verdicts]
        if not left:
            break
        try:
            found = _run_job(left, layout, config)
        except pytest.skip.Exception as reason:
            found = dict.fromkeys(left, ("skipped", reason.msg))
        except pytest.fail.Exception as reason:
            found = _all_fail(left, reason.msg)
        verdicts |= found
    never_run = ("failed", f"Not run: earlier cases ended {JOBS_PER_LAYOUT} jobs.")
    return {case: verdicts.get(case, never_run) for case in cases}


def _run_job(cases, layout, config):
    """The verdicts on as many of the cases as one job gets through."""
    with tempfile.TemporaryDirectory(prefix="rondel-ranks-") as name:
        folder = Path(name)
        (folder / "cases.json").write_text(json.dumps(cases))
        job = launch(
            [
                *("-m", "pytest", "-qq", "--tb=short", "--no-summary", "--timeout=0"),
                *("-p", "no:cacheprovider", "-p", "no:faulthandler", "-p", "no:hypothesispytest"),
                *("-p", "no:xdist"),
                "--thorough",
                f"--rank-folder={folder}",
                f"--layout={layout.name}",
                f"--case-seconds={config.getoption('case_seconds')}",
                *dict.fromkeys(case.partition("::")[0] for case in cases),
            ],
            ranks=layout.ranks,
            mpi=layout.mpi,
            hosts=layout.hosts,
            env={"RONDEL_TRANSPORT": layout.transport}
            | (standin.ENVIRONMENT if layout.gpu == "standin" else {}),
            timeout=JOB_SECONDS,
            cwd=config.rootpath,
        )
        journals = [_journal(folder, rank) for rank in range(layout.ranks)]
        stacks = [_read(folder / f"{rank}.stack") for rank in range(layout.ranks)]

    ending = f"The job ended with status {job.status}:\n{job.output[-4000:]}"
    if not any(journals):
        return _all_fail(cases, ending)
    verdicts = {}
    for case in cases:
        reports = [journal.get(case) for journal in journals]
        if all(report and report[0] != "started" for report in reports):
            verdicts[case] = _verdict(reports)
            continue
        if any(reports):
            reports = [
                report if report and report[0] != "started" else ("failed", f"Stopped in:\n{stack}")
                for report, stack in zip(reports, stacks, strict=True)
            ]
            verdicts[case] = ("failed", f"{_verdict(reports)[1]}\n{ending}")
        break
    if job.status and all(outcome != "failed" for outcome, _ in verdicts.values()):
        verdicts[next(reversed(verdicts))] = ("failed", f"The case passed, but then: {ending}")
    return verdicts


def _verdict(reports):
    """One outcome from those of all ranks. Ranks that fail alike share a paragraph."""
    failures = {}
    for rank, (outcome, text) in enumerate(reports):
        if outcome == "failed":
            failures.setdefault(text, []).append(str(rank))
    if failures:
        parts = [f"--- rank {', '.join(ranks)} ---\n{text}" for text, ranks in failures.items()]
        return "failed", "\n".join(parts)
    return next((report for report in reports if report[0] == "skipped"), reports[0])


def _all_fail(cases, text):
    return dict.fromkeys(cases, ("failed", f"Not run: see {cases[0]}.")) | {
        cases[0]: ("failed", text)
    }


def _journal(folder, rank):
    lines = map(json.loads, _read(folder / f"{rank}.jsonl").splitlines())
    return {case: (outcome, text) for case, outcome, text in lines}


def _read(path):
    return path.read_text() if path.exists() else ""
