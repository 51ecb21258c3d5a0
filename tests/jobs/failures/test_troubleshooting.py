"""docs/troubleshooting.md shows each error's real text."""

import re
import socket

import pytest
from harness import launcher, shell

PAGE = (launcher.TESTS.parent / "docs/troubleshooting.md").read_text()
PROGRAM = """\
import os, signal, time
from numpy import ones
from rondel import *
{}
time.sleep(float(os.getenv("DELAY", 0)) * int(os.environ["HOROVOD_RANK"]))
init()
last = rank() == 2
{}
"""
LOSS = 'allreduce(ones(1), name="loss")'
CAUSES = {
    "Ranks disagree": 'allreduce(ones(96 if last else 128, "float32"), name="loss")',
    "Ranks wait for each other": f"{LOSS} if rank() else barrier()",
    "A rank has left": f"last or {LOSS}",
    "A rank is late": f"time.sleep(3600) if last else {LOSS}",
    "A rank does not answer": f"os.kill(os.getpid(), signal.SIGSTOP) if last else {LOSS}",
    "A rank is killed": f"os.kill(os.getpid(), signal.SIGKILL) if last else {LOSS}",
    "A rank is gone": f"(time.sleep(0.3), os.kill(os.getpid(), 9)) if last else {LOSS}",
    "init() waits": "",
}
SETTINGS = {
    "A rank is late": {"RONDEL_STALL_WARNING": 2.5, "RONDEL_TIMEOUT": 4},
    "A rank does not answer": {"RONDEL_TIMEOUT": 3},
    "init() waits": {"RONDEL_STALL_WARNING": 0.5, "DELAY": 1},
}
SECTIONS = {
    section.partition("\n")[0]: texts
    for section in PAGE.split("\n## ")
    if (texts := re.findall(r"(?ms)^```text\n(.*?)^```", section))
}


@pytest.mark.parametrize("title", SECTIONS)
def test_the_job_prints_what_the_page_shows(title, tmp_path, program):
    prelude = "" if title == "init() waits" else launcher.UNTIMED_INIT
    files = {"train.py": PROGRAM.format(prelude, CAUSES[title])}
    command = "rondel run -np 3 python train.py"
    if title == "A rank is gone":  # A launcher might end the others before they have said so.
        job = program(files["train.py"], ranks=3, mpi="store", env={"HOROVOD_RANK": 0})
    else:
        job = shell.run(command, tmp_path, files=files, env=SETTINGS.get(title))
    printed = re.sub(r"\[\d\]<std\w+>:", "", job.output).replace(
        f"on {socket.gethostname()}", "on HOST"
    )
    for line in "".join(SECTIONS[title]).replace("...\n", "").splitlines():
        assert re.search(re.sub(r"\d+\\ s\b", r"[\\d.]+ s", re.escape(line)), printed), job.output
