"""The pytest plugin inside each rank: it keeps ranks in step and writes down their results."""

import faulthandler
import json
import signal
import time
from pathlib import Path

import pytest

import rondel
from harness import peers

# How long a rank that has failed waits for the others, which may be waiting for it in the case.
GRACE_SECONDS = 8


class Rank:
    def __init__(self, config):
        self.folder = peers.folder = Path(config.getoption("rank_folder"))
        self.case_seconds = config.getoption("case_seconds")
        rondel.init()
        self.journal = self.folder / f"{rondel.rank()}.jsonl"
        self.stack = (self.folder / f"{rondel.rank()}.stack").open("w")
        faulthandler.enable(self.stack)
        faulthandler.register(signal.SIGTERM, self.stack, chain=True)

    def pytest_collection_modifyitems(self, items):
        by_name = {item.nodeid: item for item in items}
        items[:] = [by_name[case] for case in json.loads((self.folder / "cases.json").read_text())]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self.outcome, self.text, self.started = "passed", "", time.monotonic()
        self._write(item, "started", "")
        self._exit_after(self.case_seconds)
        result = yield
        self._write(item, self.outcome, self.text)
        if (world := rondel._runtime.world.active) is not None:
            world.replicas.clear()  # Each case answers for its own replicas.
        if self.outcome == "failed":
            self._exit_after(GRACE_SECONDS)
        # With a tag of its own, this cannot pair with a gather in a case that a rank is still in.
        if "failed" in peers.gather(self.outcome, tag=1):
            # The case may have left operations half done.
            rondel.shutdown()
            rondel.init()
        faulthandler.cancel_dump_traceback_later()
        return result

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.outcome = "failed"
            self.text += report.longreprtext + "\n" + report.capstdout + report.capstderr
        elif report.skipped and self.outcome == "passed":
            self.outcome = "skipped"
            self.text = getattr(report, "wasxfail", None) or report.longrepr[2]

    def pytest_sessionfinish(self, session):
        # The journal has the failures. A launcher that saw this status would kill the other ranks.
        if session.exitstatus == pytest.ExitCode.TESTS_FAILED:
            session.exitstatus = pytest.ExitCode.OK

    def _exit_after(self, seconds):
        faulthandler.dump_traceback_later(seconds, file=self.stack, exit=True)

    def _write(self, item, outcome, text):
        seconds = time.monotonic() - self.started
        with self.journal.open("a") as journal:
            journal.write(json.dumps([item.nodeid, outcome, text, seconds]) + "\n")
