"""Arrays from `empty` beside a rank that stops in the middle of a call, and beside a fork."""

import pytest

STOPPED = """
    import os, pathlib, signal, time, numpy as np, rondel

    rondel.init()
    values, pids = rondel.empty(1 << 26, np.float32), rondel.allgather_object(os.getpid())
    values[:] = 1
    rondel.barrier()
    handle, done = rondel.allreduce_async_(values, op=rondel.Sum), pathlib.Path("{folder}/done")
    if rondel.rank() == 1:
        while values[len(values) // 2] == 1:  # Its own share begins here.
            pass
        os.kill(pids[1], signal.SIGSTOP)
        try:
            print("results", np.unique(rondel.synchronize(handle)[::1000]), flush=True)
        except rondel.RondelError:
            print("results [2.] or an error", flush=True)
        done.touch()
    else:
        try:
            rondel.synchronize(handle)
        except rondel.RondelError:
            values[:] = -5
            os.kill(pids[1], signal.SIGCONT)
            while not done.exists():
                time.sleep(0.01)
            print("restored", np.unique(values[::1000]), flush=True)
    time.sleep(2)
    os._exit(0)
"""


@pytest.mark.thorough
def test_a_slow_peer_leaves_the_array_of_a_failed_call_alone(program, tmp_path):
    job = program(STOPPED.format(folder=tmp_path), ranks=2, env={"RONDEL_TIMEOUT": "2"})
    assert "restored [-5.]" in job.output and "results [2.]" in job.output, job.output


FORKED = """
    import os, rondel

    rondel.init()
    values, (reading, writing) = rondel.empty(9999), os.pipe()
    values[:] = 7
    if not (child := os.fork()):
        os.read(reading, 1)
        os._exit(int(values.min()))
    del values
    os.write(writing, b"!")
    print("child saw", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_child_keeps_an_array_that_its_parent_drops(program):
    job = program(FORKED, ranks=2)
    assert job.status == 0 and job.output.count("child saw 7") == 2, job.output
