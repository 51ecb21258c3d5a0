"""Every case of torch's own `distributed_test.py` that Gloo passes on the CPU passes here too."""

import json
from pathlib import Path

import pytest

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(1200)]
SUITE = Path(__file__).with_name("pytorch_suite.py")
# torch's `monitored_barrier` refuses any back end that is not called gloo.
NEED_GLOOS_NAME = {
    "test_get_backend",
    "test_monitored_barrier_gloo",
    "test_monitored_barrier_gloo_subgroup",
}


@pytest.fixture
def outcomes(launch, tmp_path):
    def run(ranks, pose, backend, *patterns):
        file = tmp_path / f"{backend}.json"
        variables = {"WORLD_SIZE": ranks, "GLOO_SOCKET_IFNAME": "lo"}
        job = launch([SUITE, file, pose, backend, *patterns], mpi=None, env=variables, timeout=550)
        assert job.status == 0, job.output
        return json.loads(file.read_text())

    return run


@pytest.mark.parametrize("ranks", [2, 3])
def test_what_gloo_passes(outcomes, ranks):
    ours = outcomes(ranks, "gloo", "rondel")
    others = [name for name in ours if ours[name] != "passed"]
    assert len(ours) - len(others) >= 75
    gloos = outcomes(ranks, "gloo", "gloo", *others)
    lost = {name: ours[name] for name in others if gloos[name] == "passed"}
    assert set(lost) == NEED_GLOOS_NAME, lost


def test_the_alltoalls_that_the_suite_keeps_for_mpi(outcomes):
    results = list(outcomes(3, "mpi", "rondel", "test_all_to_all*").values())
    assert set(results) == {"passed", "skipped"} and results.count("passed") >= 12, results
