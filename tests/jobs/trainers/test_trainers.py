"""Rondel inside Lightning, Accelerate and Hugging Face's Trainer. `programs/` has the cases.

Importing these libraries takes longer than any case, so each job runs many.
"""

import shlex
from pathlib import Path

import pytest
from harness import shell

PROGRAMS = Path(__file__).with_name("programs")
OFFLINE = {"HF_HUB_OFFLINE": 1, "OMP_NUM_THREADS": 1}
# Each library has the cases that save, those that resume, and the rest.
CASES = {
    "lightning": (
        "trainer_trains fabric_trains",
        "trainer_resumes fabric_resumes",
        "trainer_in_bfloat16 fabric_in_bfloat16 trainer_with_a_scaler trainer_with_other_options "
        "trainer_fits_twice trainer_with_two_optimizers horovods_strategy_may_distribute "
        "trainer_averages_weights_after_another each_rank_takes_a_gpu_of_its_own",
    ),
    "accelerate": (
        "trains",
        "resumes",
        "in_bfloat16 prepares_in_any_order a_model_needs_its_optimizer with_a_scaler "
        "a_model_joins_an_optimizer_later distribute_is_right_once_the_accelerator_is_gone "
        "distribute_is_right_where_only_the_data_is_prepared",
    ),
    "transformers": (
        "trains",
        "resumes",
        "in_bfloat16 evaluates_and_then_trains_twice combines_with_a_subclass "
        "trains_again_after_close distribute_is_right_once_the_trainer_is_gone",
    ),
}
each_library = pytest.mark.parametrize("library", CASES)


@pytest.fixture
def passes(launch, tmp_path):
    """`passes(library, cases, ranks, launcher)` runs the cases in turn, in one job."""

    def run(library, cases, ranks, launcher, **options):
        __tracebackhide__ = True
        command = [str(PROGRAMS / f"in_{library}.py"), *cases.split()]
        if launcher == "rondel run":
            script = f"rondel run -np {ranks} -H localhost:{ranks} python {shlex.join(command)}"
            job = shell.run(script, tmp_path, env=OFFLINE, timeout=200)
        else:
            job = launch(command, ranks, launcher, OFFLINE, timeout=200, cwd=tmp_path, **options)
        assert job.status == 0, job.output
        for case in cases.split():
            assert job.output.count(f"passed {case}\n") == ranks, job.output

    return run


@each_library
def test_one_processs_weights_and_the_refusal_of_distribute(passes, library):
    saving, resuming, _ = CASES[library]
    later = " ".join(case.replace("trains", "at_later_stages") for case in saving.split())
    cases = f"{saving} {resuming} {later} the_manual_runs distribute_is_refused"
    passes(library, cases, 2, "rondel run")


@pytest.mark.thorough
@pytest.mark.timeout(450)
@each_library
def test_a_job_of_three_under_torchrun_resumes_on_two_under_mpirun(passes, library):
    saving, resuming, rest = CASES[library]
    passes(library, saving, 3, "torchrun")
    passes(library, f"{resuming} {rest} conflicts_are_refused", 2, "openmpi")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("library", "case"),
    [("lightning", "trainer_alone"), ("accelerate", "alone"), ("transformers", "on_one_rank")],
)
def test_a_process_with_no_launcher_trains_alone(passes, library, case):
    passes(library, case, 1, None)


@pytest.mark.thorough
def test_lightning_starts_the_ranks_itself(passes):
    passes("lightning", "trainer_starts_its_own_ranks", 2, None)


@pytest.mark.thorough
def test_accelerate_on_hosts_with_unequal_numbers_of_ranks(passes):
    passes("accelerate", "trains", 3, "mpich", hosts=["h1", "h1", "h2"])


def test_the_libraries_are_imported_only_on_request_and_named_if_missing(program):
    source = """
        import importlib, sys
        import rondel.torch

        libraries = "lightning", "accelerate", "transformers"
        assert not sys.modules.keys() & {*libraries, "rondel._trainers"}
        sys.modules.update(dict.fromkeys(libraries))
        for library in libraries:
            try:
                importlib.import_module(f"rondel.{library}")
            except ImportError as error:
                print(error)
    """
    job = program(source, mpi=None)
    assert job.status == 0, job.output
    for library in CASES:
        assert f"rondel.{library} needs {library}" in job.output
        assert f'pip install ".[{library}]"' in job.output
