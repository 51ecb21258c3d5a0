"""The examples, run as a user runs them."""

import re
import shlex
from pathlib import Path

import pytest
from harness import shell

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


@pytest.mark.parametrize(
    "ranks", [2, *(pytest.param(n, marks=pytest.mark.thorough) for n in (1, 3, 5))]
)
def test_digits_learns(launch, ranks):
    job = launch(EXAMPLES / "digits.py", ranks=ranks)
    assert job.status == 0, job.output
    (accuracy,) = re.findall(r"accuracy: ([\d.]+)% of 360 held-out images", job.output)
    assert 95 <= float(accuracy) <= 100
    assert job.output.count(" 0/20 ") == 1, "only rank 0 starts a progress bar"
    assert " 20/20 " in job.output


@pytest.mark.thorough
def test_synthetic_benchmark_reports_samples_a_second(launch):
    flags = "--batch-size 2 --image-size 32 --sequence-length 4 --iterations 1 --warmup 0 --fused"
    job = launch([EXAMPLES / "synthetic_benchmark.py", *flags.split()])
    assert job.status == 0, job.output
    assert re.search(r"model +no communication +DDP +Rondel +Rondel / DDP", job.output)
    for model in "resnet50", "transformer":
        (row,) = re.findall(rf"^{model} +(.*)$", job.output, re.MULTILINE)
        alone, ddp, ours, over_ddp, over_alone = map(float, row.split())
        assert min(alone, ddp, ours) > 0
        # The figures are printed to two decimals.
        assert over_ddp == pytest.approx(ours / ddp, rel=0.05, abs=0.01)
        assert over_alone == pytest.approx(ours / alone, rel=0.05, abs=0.01)


def test_the_horovod_script_learns_with_no_edit(tmp_path):
    script = shlex.quote(str(EXAMPLES / "horovod_digits.py"))
    job = shell.run(f"rondel run --as-horovod -np 2 python {script}", tmp_path, timeout=120)
    assert job.status == 0, job.output
    (accuracy,) = re.findall(r"epoch 15: ([\d.]+)% of 360", job.output)
    assert 95 <= float(accuracy) <= 100
    assert "Warning" not in job.output
