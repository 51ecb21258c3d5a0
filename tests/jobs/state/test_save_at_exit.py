"""A program that ends while its checkpoint is still being written."""

import subprocess
import sys
import textwrap

import pytest
import torch

import rondel.torch as hvd

SOURCE = """
    import os, time, torch
    import rondel.torch as hvd

    torch.manual_seed(0)
    model = torch.nn.Linear(50, 50)
    optimizer = torch.optim.Adam(model.parameters())
    if {is_job}:
        optimizer = hvd.distribute(model, optimizer, shard=True)
    hvd.save_checkpoint("saved", model, optimizer, "earlier")
    sync, refuses = os.fsync, {fails} and (not {is_job} or hvd.rank() == 0)

    def slowly(file):
        time.sleep(0.2)
        if refuses:
            raise OSError(28, "No space left on device")
        sync(file)

    os.fsync = slowly
    hvd.save_checkpoint("saved", model, optimizer, "later", background=True)
"""
IN_A_CHILD = """
import multiprocessing, sys

child = multiprocessing.get_context("fork").Process(target=exec, args=(sys.argv[1], {}))
child.start(), child.join(), sys.exit(child.exitcode)
"""
QUICK = ("ranks", True), ("process", False)


@pytest.mark.parametrize(
    ("kind", "fails"),
    [
        pytest.param(kind, fails, marks=() if (kind, fails) in QUICK else pytest.mark.thorough)
        for kind in ("ranks", "process", "child")
        for fails in (False, True)
    ],
)
def test_exit_waits_for_the_save_and_reports_its_failure(program, tmp_path, kind, fails):
    source = textwrap.dedent(SOURCE.format(is_job=kind == "ranks", fails=fails))
    if kind == "ranks":
        job = program(source)
        status, output = job.status, job.output
    else:
        command = [sys.executable, "-c", *[IN_A_CHILD] * (kind == "child"), source]
        job = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=90)
        status, output = job.returncode, job.stderr
    assert (status != 0, "No space left" in output) == (fails, fails), output
    model = torch.nn.Linear(50, 50)
    extra = hvd.load_checkpoint(tmp_path / "saved", model, torch.optim.Adam(model.parameters()))
    assert extra == ("earlier" if fails else "later")
    assert len(list((tmp_path / "saved").iterdir())) == 2
