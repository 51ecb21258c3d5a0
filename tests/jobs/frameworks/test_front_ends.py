"""JAX, Keras and TensorFlow. `programs/` has the cases, and each job runs many of them."""

import re
import shlex
from pathlib import Path

import pytest
from harness import shell

PROGRAMS = Path(__file__).with_name("programs")
ROOT = Path(__file__).resolve().parents[3]
thorough = pytest.mark.thorough
pytestmark = pytest.mark.timeout(600)


def slow(*values):
    return pytest.param(*values, marks=thorough)


@pytest.fixture
def passes(launch, tmp_path, variables_for):
    def run(program, framework, cases="", ranks=2, mpi="openmpi", hosts=None):
        __tracebackhide__ = True
        command = [PROGRAMS / f"in_{program}.py", *cases.split()]
        job = launch(command, ranks, mpi, variables_for(framework), hosts, 500, tmp_path)
        assert job.status == 0, job.output
        assert job.output.count(" has passed all\n") == len(hosts or range(ranks)), job.output

    return run


@pytest.mark.parametrize(
    ("program", "framework"), [("jax", "jax"), ("keras", "jax"), ("keras", "torch")]
)
def test_the_quick_cases(passes, program, framework):
    passes(program, framework)


@thorough
@pytest.mark.parametrize(
    ("program", "framework"),
    [
        ("jax", "jax"),
        *(("keras", name) for name in ("jax", "torch", "tensorflow", "keras2")),
        *(("tensorflow", name) for name in ("tensorflow", "keras2")),
    ],
)
def test_all_cases_on_three_ranks(passes, program, framework):
    passes(program, framework, "all", ranks=3)


@pytest.mark.parametrize(
    ("mpi", "hosts"),
    [
        ("hand", None),
        slow("hand", ["h1", "h2"]),
        slow("torchrun", None),
        slow("store", ["h1", "h1", "h2"]),
        slow("mpich", ["h1", "h2"]),
    ],
)
def test_every_launcher_serves(passes, mpi, hosts):
    """The program cannot import torch, so with "hand" the ranks meet without torch's store."""
    passes("jax", "jax", "training_gives_one_processs_weights", mpi=mpi, hosts=hosts)


@pytest.mark.parametrize(
    ("example", "framework", "ranks"),
    [
        ("jax", "jax", 2),
        slow("jax", "jax", 1),
        slow("keras", "jax", 2),
        slow("keras", "torch", 3),
        slow("keras", "tensorflow", 2),
        slow("keras", "tensorflow", 1),
        slow("tensorflow", "tensorflow", 3),
    ],
)
def test_an_example_learns(tmp_path, variables_for, example, framework, ranks):
    script = shlex.quote(str(ROOT / f"examples/{example}_digits.py"))
    command = f"rondel run -np {ranks} -H localhost:{ranks} --timeline-filename t python {script}"
    report = "; rondel report t" if ranks > 1 else ""
    job = shell.run(command + report, tmp_path, env=variables_for(framework), timeout=200)
    assert job.status == 0, job.output
    (accuracy,) = re.findall(r"accuracy: ([\d.]+)% of 360 held-out images", job.output)
    assert 95 <= float(accuracy) <= 100
    assert ranks == 1 or re.search(r"\b\d{3} whole steps", job.output), job.output


@pytest.mark.parametrize(
    ("page", "framework"), [("jax", "jax"), slow("keras", "jax"), slow("tensorflow", "tensorflow")]
)
def test_the_manuals_first_sample_runs(program, variables_for, page, framework):
    text = (ROOT / f"docs/{page}.md").read_text()
    job = program(re.findall(r"(?ms)^```python\n(.*?)^```", text)[0], env=variables_for(framework))
    assert job.status == 0, job.output
