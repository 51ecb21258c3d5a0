"""What works without the extras' packages, and what a command says when it lacks one."""

import pytest

RONDEL = ["-m", "rondel.cli"]
OPTIONAL = "ijson", "jinja2", "matplotlib", "sklearn", "tabulate"


@pytest.fixture
def without(tmp_path):
    """`without(*modules)` gives the variables of a process that cannot import those modules."""

    def variables(*modules, on_rank=None):
        (tmp_path / "sitecustomize.py").write_text(
            "import os, sys\n"
            f"if {on_rank!r} in (None, os.environ.get('OMPI_COMM_WORLD_RANK')):\n"
            f"    sys.modules.update(dict.fromkeys({modules!r}))\n"
        )
        return {"PYTHONPATH": tmp_path}

    return variables


def test_training_and_the_basic_commands_need_no_extra(launch, without, tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys, rondel, rondel.torch as hvd\n"
        "hvd.init()\n"
        "print('tabulate is', sys.modules['tabulate'])\n"
    )
    for words, expected in [
        (["--help"], "bench"),
        (["bench", "step", "--help"], "--workloads"),
        (["run", "-np", "2", "python", tmp_path / "train.py"], "tabulate is None"),
        (["doctor"], "No problems found"),
    ]:
        job = launch([*RONDEL, *words], mpi=None, env=without(*OPTIONAL))
        assert job.status == 0 and expected in job.output, job.output


@pytest.mark.parametrize("framework", ["torch", "jax", "keras", "tensorflow"])
def test_a_front_end_names_its_extra(launch, without, framework):
    job = launch(["-c", f"import rondel.{framework}"], mpi=None, env=without(framework))
    assert job.status == 1 and f'pip install ".[{framework}]"' in job.output, job.output


def test_the_doctor_needs_no_torch(launch, without):
    job = launch([*RONDEL, "doctor"], mpi=None, env=without("torch"))
    assert job.status == 0 and "No problems found" in job.output, job.output


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("allreduce -np 1 -e 4 -n 1", "no MPI; ranks 1"),
        ("sendrecv -e 4 -n 1", "no MPI; ranks 2"),
        ("step --workloads many -n 1 -w 0", "agree"),
        ("slow-step --workload many --contenders sma,ddp_fp16 -n 1 -w 0", "/ no communication"),
        ("digits --contenders int8 -e 1 -n 1", "held-out accuracy"),
        ("memory -p 1 -n 1", "bytes a parameter"),
        ("overhead -p 10 -s 1 -n 1 -w 0", "With a timeline"),
        ("commit -p 1 -n 1 -w 0", "until it counts"),
        ("kernel --size 64K -n 1", "kernel / copy"),
        ("targets --tiny --parts call,many -n 1 -w 0", "not measurable"),
        ("recovery -np 2 -n 1", "worst_difference"),
        ("sweep --benchmarks allgather -e 64 -n 1", "The logs, results and plots are in"),
    ],
)
def test_every_benchmark_runs_without_mpi4py(launch, without, tmp_path, command, expected):
    words = [*RONDEL, "bench", *command.split()]
    job = launch(words, mpi=None, env=without("mpi4py"), cwd=tmp_path)
    assert job.status == 0 and expected in job.output, job.output


@pytest.mark.parametrize(
    ("command", "modules", "missing"),
    [
        ("bench allreduce --json out", OPTIONAL, "tabulate is"),
        ("bench step", ["torch"], "torch is"),
        ("bench digits", ["sklearn"], "scikit-learn is"),
        ("bench sweep --out out", ["matplotlib", "tabulate"], "matplotlib and tabulate are"),
        ("bench model --plot out.svg", ["matplotlib"], "matplotlib is"),
        ("bench recovery", OPTIONAL, "tabulate is"),
        ("report trace.json", OPTIONAL, "ijson and tabulate are"),
        ("report trace.json -o out", ["matplotlib"], "matplotlib is"),
    ],
)
def test_a_command_names_what_it_lacks_before_any_work(
    launch, without, tmp_path, command, modules, missing
):
    job = launch([*RONDEL, *command.split()], mpi=None, env=without(*modules), cwd=tmp_path)
    extra = command.split()[0]
    (line,) = job.output.splitlines()
    assert job.status == 1
    assert line.startswith(f"rondel {extra}: error: {missing} not installed.")
    assert f'pip install ".[{extra}]"' in line
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("mpi", "rank"),
    [("openmpi", "1"), pytest.param("mpich", None, marks=pytest.mark.thorough)],
)
def test_a_missing_package_is_named_once_for_the_job(launch, without, mpi, rank):
    variables = without("tabulate", on_rank=rank)
    job = launch([*RONDEL, "bench", "barrier"], ranks=3, mpi=mpi, env=variables)
    assert job.status != 0 and "Traceback" not in job.output, job.output
    assert job.output.count("tabulate is not installed") == 1, job.output


def test_tables_need_no_plotting_library(launch, without, tmp_path):
    variables = without("jinja2", "matplotlib", "sklearn")
    job = launch([*RONDEL, "bench", "model", "-np", "8"], mpi=None, env=variables)
    assert job.status == 0 and "Simulated seconds" in job.output, job.output

    source = "import numpy, rondel; rondel.init(); rondel.allreduce(numpy.ones(3))"
    job = launch(["-c", source], env={"RONDEL_TIMELINE": tmp_path / "trace.json"})
    assert job.status == 0, job.output
    job = launch([*RONDEL, "report", tmp_path / "trace.json"], mpi=None, env=variables)
    warning, *summary = job.output.splitlines()
    assert job.status == 0 and summary, job.output
    assert "no page, since jinja2 and matplotlib are not installed" in warning
    assert not (tmp_path / "trace.html").exists()
