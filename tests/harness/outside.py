"""Runs the cases of tests/ranks from the outer pytest.

Each case becomes one item for each of its layouts. The first item of a layout to run launches one
job for all that are selected; then every item reports what its ranks wrote down (see inside.py).
"""

import json
import shlex
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import pytest
import standin

from harness import layouts
from harness.launcher import QUICK_START, launch

JOB_SECONDS = 1800
# A case that hangs or crashes takes its job along, and the cases after it get a new one.
JOBS_PER_LAYOUT = 4

_VERDICTS = pytest.StashKey[dict]()


class Verdict(NamedTuple):
    """What became of a case, on one rank or on all."""

    outcome: str
    text: str
    seconds: float = 0.0


def at_their_layouts(functions):
    """The items that stand for one test function, given its items for each set of parameters."""
    first = functions[0]
    own = first.get_closest_marker("layouts")
    chosen = first.config.getoption("layout")
    suited = {}
    for layout in map(layouts.Layout.parse, chosen or (own.args if own else layouts.EVERY)):
        if found := [function for function in functions if _suits(function, layout)]:
            suited[layout.name] = found
    if not (chosen or first.config.getoption("thorough")):
        full, sampled = layouts.usual_coverage(first.path.parent.name, list(suited))
        samples = {name: _sample(suited[name], name) for name in sampled}
        suited = {name: suited[name] for name in full} | samples
    return [_case(function, name) for name, found in suited.items() for function in found]


def _sample(functions, layout_name):
    """A list of at most one function. The choice looks random, but is the same in every run."""
    quick = [function for function in functions if not function.get_closest_marker("thorough")]
    return sorted(quick, key=lambda each: zlib.crc32(f"{each.name} {layout_name}".encode()))[:1]


def _case(function, layout_name):
    parameters = function.name.removeprefix(function.originalname)[1:-1]
    return Case.from_parent(
        function.parent,
        name=f"{function.originalname}[{parameters and parameters + '-on-'}{layout_name}]",
        function=function,
        layout=layouts.Layout.parse(layout_name),
    )


def _suits(function, layout):
    if layout.ranks == 1 and function.get_closest_marker("several_ranks"):
        return False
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
        # What to add to the time of each phase, so that --durations charges a case for its own
        # run, and the setup of the layout's first case only for the job's start and end.
        self.seconds = {"setup": 0.0, "call": 0.0, "teardown": 0.0}
        self.place = function.reportinfo()[:2]
        self.own_markers += function.own_markers
        self.add_marker(pytest.mark.timeout(0))  # The job and each case in it have their limits.
        self.add_marker(pytest.mark.xdist_group(layout.name))

    def reportinfo(self):
        return *self.place, self.name

    def setup(self):
        verdicts = self.config.stash.setdefault(_VERDICTS, {})
        if self.layout not in verdicts:
            alike = [
                i for i in self.session.items if isinstance(i, Case) and i.layout == self.layout
            ]
            verdicts[self.layout] = _judge([item.case for item in alike], self.layout, self.config)
            self.seconds["setup"] = -sum(each.seconds for each in verdicts[self.layout].values())

    def runtest(self):
        outcome, text, self.seconds["call"] = self.config.stash[_VERDICTS][self.layout][self.case]
        if outcome == "skipped":
            pytest.skip(text)
        if outcome == "failed":
            again = f"{self.case.partition('::')[0]}::{self.name}"
            command = shlex.join(["pytest", "--thorough", f"--layout={self.layout.name}", again])
            pytest.fail(f"{text}\nTo run it again: {command}", pytrace=False)


def _judge(cases, layout, config):
    """Map every case to its `Verdict`."""
    verdicts = {}
    for _ in range(JOBS_PER_LAYOUT):
        left = [case for case in cases if case not in verdicts]
        if not left:
            break
        try:
            found = _run_job(left, layout, config)
        except pytest.skip.Exception as reason:
            found = dict.fromkeys(left, Verdict("skipped", reason.msg))
        except pytest.fail.Exception as reason:
            found = _all_fail(left, reason.msg)
        verdicts |= found
    never_run = Verdict("failed", f"Not run: earlier cases ended {JOBS_PER_LAYOUT} jobs.")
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
            | dict.fromkeys(QUICK_START, "")  # These few jobs let Open MPI choose, as a user's do.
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
        ended = [report and report.outcome != "started" for report in reports]
        if all(ended):
            verdicts[case] = _verdict(reports)
            continue
        if any(reports):
            reports = [
                report if has_ended else Verdict("failed", f"Stopped in:\n{stack}")
                for report, has_ended, stack in zip(reports, ended, stacks, strict=True)
            ]
            verdicts[case] = Verdict("failed", f"{_verdict(reports).text}\n{ending}")
        break
    if job.status and all(verdict.outcome != "failed" for verdict in verdicts.values()):
        last = next(reversed(verdicts))
        verdicts[last] = Verdict("failed", f"The case passed, but then: {ending}")
    return verdicts


def _verdict(reports):
    """One outcome from those of all ranks. Ranks that fail alike share a paragraph."""
    failures, seconds = {}, max(report.seconds for report in reports)
    for rank, (outcome, text, _) in enumerate(reports):
        if outcome == "failed":
            failures.setdefault(text, []).append(str(rank))
    if failures:
        parts = [f"--- rank {', '.join(ranks)} ---\n{text}" for text, ranks in failures.items()]
        return Verdict("failed", "\n".join(parts), seconds)
    report = next((report for report in reports if report.outcome == "skipped"), reports[0])
    return report._replace(seconds=seconds)


def _all_fail(cases, text):
    others = dict.fromkeys(cases, Verdict("failed", f"Not run: see {cases[0]}."))
    return others | {cases[0]: Verdict("failed", text)}


def _journal(folder, rank):
    lines = map(json.loads, _read(folder / f"{rank}.jsonl").splitlines())
    return {case: Verdict(*fields) for case, *fields in lines}


def _read(path):
    return path.read_text() if path.exists() else ""
