"""The examples and the benchmarks on real GPUs. `make test-gpu` runs these.

With a `--layout` of the stand-in, they are rehearsed on that.
"""

import re
import sys
from pathlib import Path

import pytest
import standin
import torch

from rondel.bench.device import nccl_on_one_gpu

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"
BRIEFLY = ["--device", "cuda", "-n", "1", "-w", "1"]
AS_ITS_OWN_HOST = ["sh", "-c", 'NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK exec "$@"', "sh"]


@pytest.fixture
def is_rehearsal(pytestconfig):
    return any(name.endswith("-standin") for name in pytestconfig.getoption("layout") or [])


@pytest.fixture
def python(is_rehearsal):
    if is_rehearsal:
        return [sys.executable, standin.TESTS / "standin/rehearse.py"]
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return [sys.executable]


@pytest.mark.parametrize("transport", ["nccl", "auto"])
def test_digits_learns(launch, python, transport):
    env = {"RONDEL_TRANSPORT": transport}
    if transport == "nccl" and torch.cuda.device_count() < 2:
        python, env = [*AS_ITS_OWN_HOST, *python], env | nccl_on_one_gpu(0)
    job = launch([*python, EXAMPLES / "digits.py", "--device", "cuda"], env=env, timeout=240)
    print(job.output)
    assert job.status == 0
    assert float(re.search(r"accuracy: ([\d.]+)%", job.output)[1]) >= 95
    assert "cuda:0" in job.output
    assert transport != "nccl" or "over NCCL" in job.output


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["kernel", "--size", "16M"], "kernel / copy"),
        (["allreduce", "-e", "1M", "-f", "1024"], "/ nccl"),
        (["step", "--workloads", "many"], "The host's time"),
    ],
    ids=["kernel", "allreduce", "step"],
)
def test_benchmarks_check_their_results(launch, python, is_rehearsal, flags, expected):
    if is_rehearsal:  # the stand-in would take minutes over kernels of the real size
        flags = [flag.replace("16M", "64K") for flag in flags]
    command = [*python, "-m", "rondel.cli", "bench", *flags, *BRIEFLY]
    job = launch(command, env={"RONDEL_TRANSPORT": "nccl"}, timeout=240)
    assert job.status == 0, job.output
    assert expected in job.output
