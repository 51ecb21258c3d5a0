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
SLOW = pytest.mark.thorough


@pytest.mark.parametrize(
    ("is_job", "fails"),
    [
        (True, True),
        pytest.param(True, False, marks=SLOW),
        (False, False),
        pytest.param(False, True, marks=SLOW),
    ],
)
def test_exit_waits_for_the_save_and_reports_its_failure(program, tmp_path, is_job, fails):
    source = SOURCE.format(is_job=is_job, fails=fails)
    if is_job:
        job = program(source)
        status, output = job.status, job.output
    else:
        command = [sys.executable, "-c", textwrap.dedent(source)]
        job = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=90)
        status, output = job.returncode, job.stderr
    assert (status != 0, "No space left" in output) == (fails, fails), output
    model = torch.nn.Linear(50, 50)
    extra = hvd.load_checkpoint(tmp_path / "saved", model, torch.optim.Adam(model.parameters()))
    assert extra == ("earlier" if fails else "later")
    assert len(list((tmp_path / "saved").iterdir())) == 2
