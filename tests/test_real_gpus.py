"""The examples and the benchmarks on real GPUs. `make test-gpu` runs these."""

import re
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
BRIEFLY = ["--device", "cuda", "-n", "1", "-w", "1"]

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_digits_learns(launch):
    job = launch([EXAMPLES / "digits.py", "--device", "cuda"], timeout=240)
    assert job.status == 0, job.output
    assert float(re.search(r"accuracy: ([\d.]+)%", job.output)[1]) >= 95
    assert "cuda:0" in job.output


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["kernel", "--size", "16M"], "kernel / copy"),
        (["allreduce", "-e", "1M", "-f", "1024"], "/ nccl"),
        (["step", "--workloads", "many"], "The host's time"),
    ],
    ids=["kernel", "allreduce", "step"],
)
def test_benchmarks_check_their_results(launch, flags, expected):
    command = ["-m", "rondel.cli", "bench", *flags, *BRIEFLY]
    job = launch(command, env={"RONDEL_TRANSPORT": "nccl"}, timeout=240)
    assert job.status == 0, job.output
    assert expected in job.output
