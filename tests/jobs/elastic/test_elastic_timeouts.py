"""A timeout while an elastic job is launched again leads to one more launch."""

import pytest
import standin
from harness import elastic, shell
from harness.elastic import assert_trained, launches

thorough = pytest.mark.thorough
KILL = "if (step, rank) == (5, 1) and once('kill'): settle(), die()"
# In the second launch, rank 1 never gets to its program. Its status is not passed on as it is.
_LATE = """#!/bin/sh
[ -e kill.done ] && [ $HOROVOD_RANK = 1 ] && mkdir slept 2>/dev/null && exec sleep 60
python "$@" || exit $(($? > 128 ? $? : 7))
"""


@pytest.mark.parametrize(
    "mpi", ["openmpi", pytest.param("mpich", marks=thorough), shell.THOROUGH_OWN]
)
def test_in_init(tmp_path, mpi):
    script = "RONDEL_TIMEOUT=3 rondel run -np 2 --min-np 2 ./late train.py"
    job = elastic.run(script, tmp_path, KILL, {"late": _LATE}, mpi=mpi)
    assert_trained(job, tmp_path)
    assert "has waited 3 s in init()" in job.output and launches(job) == [(0, 2), (5, 2)]


@thorough
def test_before_the_function_of_rondel_run(tmp_path):
    caller = """
        import os, rondel

        def work():
            if os.environ["HOROVOD_RANK"] == "1" and not os.path.exists("kill.done"):
                open("kill.done", "w"), os.kill(os.getpid(), 9)
            rondel.init()
            return rondel.rank()

        print(rondel.run(work, num_proc=2, min_num_proc=2, executable="./late"))
    """
    files = {"late": _LATE, "caller.py": caller}
    job = elastic.run("RONDEL_TIMEOUT=3 python caller.py", tmp_path, files=files)
    assert "has waited 3 s in init()" in job.output and job.output.endswith("[0, 1]\n"), job.output


@thorough
def test_outside_the_training_function_with_a_shutdown_in_finally(tmp_path):
    program = """
        import os, time, rondel
        rondel.init()
        try:
            if rondel.rank() == 1 and not os.path.exists("late"):
                open("late", "w"), time.sleep(60)
            rondel.barrier()
        finally:
            rondel.shutdown()
    """
    script = "RONDEL_TIMEOUT=3 rondel run -np 2 --min-np 2 python p.py"
    job = elastic.run(script, tmp_path, files={"p.py": program})
    assert job.status == 0 and job.output.count("launching again") == 1, job.output


@thorough
@shell.each_way
def test_a_host_that_is_slow_to_start(tmp_path, mpi):
    """The ranks that have started answer the launcher's SIGTERM with a failure."""
    wrapper = "#!/bin/bash\ntrap 'exit 3' TERM\npython train.py & wait $!\n"
    slow = "if [[ $1 == h2 ]] && rm $DISK/../slow 2>/dev/null; then exec sleep 6; fi"
    disturb = KILL.replace("die()", "open('slow', 'w'), die()")
    script = f"""
        sed -i '/!= silent/c {slow}' bin/ssh
        rondel run -np 2 --state-dir s -H h1,h2 --start-timeout 4 ./wrapper
    """
    job = elastic.run(script, tmp_path, disturb, {"wrapper": wrapper}, hosts=2, mpi=mpi)
    assert_trained(job, tmp_path)
    assert "4 s have passed (--start-timeout)" in job.output and launches(job) == [(0, 2), (5, 2)]


@thorough
def test_an_mpirun_that_is_slow_to_give_its_version(tmp_path):
    slow = '#!/bin/sh\n[ -e kill.done ] && mkdir slept 2>&- && exec sleep 60\nexec mpirun "$@"'
    script = "RONDEL_MPIRUN=$PWD/slow rondel run -np 2 --min-np 2 python train.py"
    job = elastic.run(script, tmp_path, KILL, {"slow": slow})
    assert_trained(job, tmp_path)
    assert "timed out after 30" in job.output and launches(job) == [(0, 2), (5, 2)]


@thorough
def test_a_bad_setting_in_init_is_still_a_bug(tmp_path):
    script = "rondel run -np 2 --min-np 2 env RONDEL_TIMEOUT=soon python train.py"
    job = elastic.run(script, tmp_path)
    assert job.status == 1 and "soon" in job.output and "launching again" not in job.output


@thorough
def test_in_a_call_to_nccl_that_never_returns(tmp_path):
    program = """
        import os
        if os.environ["_RONDEL_RESETS"] == "0":
            os.environ["STANDIN_NCCL_HANGS"] = "1"
        import numpy as np, rondel, standin
        from mpi4py import MPI

        cupy = standin.install_cupy()
        rondel.select_gpu()
        print("sum", cupy.asnumpy(rondel.allreduce(cupy.array(np.ones(50_000)), op=rondel.Sum))[0])
    """
    script = "RONDEL_TIMEOUT=2 rondel run -np 2 --min-np 2 python p.py"
    env = standin.ENVIRONMENT | {"PYTHONPATH": standin.TESTS}
    job = elastic.run(script, tmp_path, files={"p.py": program}, env=env)
    assert "NCCL does not return" in job.output and job.output.count("launching again") == 1
    assert (job.status, job.output.count("sum 2.0")) == (0, 2), job.output
