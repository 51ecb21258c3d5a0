"""`rondel.run`, called from this process and from scripts."""

import contextlib
import inspect
import io
import os
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import shell

import rondel

pytestmark = pytest.mark.timeout(60)


@pytest.fixture(autouse=True)
def library(request, monkeypatch):
    mpi = request.getfixturevalue("mpi") if "mpi" in request.fixturenames else "mpich"
    monkeypatch.setattr(os, "environ", shell.environment(mpi))
    if mpi == shell.OWN:
        monkeypatch.setitem(sys.modules, "mpi4py", None)


@shell.each_way
def test_a_closure_runs_on_every_rank_with_large_arguments_and_results(mpi):
    data = np.random.default_rng(0).integers(0, 100, 300_000)

    def work(factor, *, offset):
        rondel.init()
        print("from", rondel.rank(), end="")
        return rondel.allreduce(data * factor, op=rondel.Sum) + offset * rondel.rank()

    # As in a notebook: the stream takes only text, and the caller need not be the main thread.
    with contextlib.redirect_stdout(io.StringIO()) as shown, ThreadPoolExecutor() as pool:
        results = pool.submit(rondel.run, work, (3,), {"offset": 10}, 2).result()
    np.testing.assert_array_equal(results, [data * 6, data * 6 + 10])
    assert sorted(shown.getvalue().splitlines()) == ["[0]<stdout>:from 0", "[1]<stdout>:from 1"]


@pytest.mark.parametrize(
    ("mpi", "shuts_down"),
    [
        ("openmpi", False),
        ("mpich", True),
        (shell.OWN, True),
        pytest.param(shell.OWN, False, marks=pytest.mark.thorough),
    ],
)
def test_a_ranks_exception_is_raised_with_its_traceback(mpi, shuts_down):
    class Diverged(ValueError):
        pass

    def work():
        rondel.init()
        try:
            if rondel.rank() == 1:
                raise Diverged("the loss is nan", 17)
            rondel.barrier()
        finally:
            if shuts_down:  # so rank 0 fails too, and first
                rondel.shutdown()

    with pytest.raises(Diverged) as caught:
        rondel.run(work, num_proc=2)
    assert caught.value.args == ("the loss is nan", 17)
    shown = "".join(traceback.format_exception(caught.value))
    assert "rank 1 on" in shown and 'raise Diverged("the loss is nan", 17)' in shown


@pytest.mark.parametrize("mpi", ["mpich", shell.THOROUGH_OWN])
def test_what_cannot_come_back_is_described(mpi):
    class Awkward(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def awkward():
        raise Awkward(1, 2)

    for work, kind, words in [
        (awkward, rondel.RondelError, "rank 0 on .*Awkward: 1 and 2"),
        (lambda: sys.exit(3), rondel.RondelError, "SystemExit: 3"),
        (lambda: threading.Lock(), TypeError, "cannot pickle"),
        (lambda: os._exit(5), rondel.RondelError, "rank 0 on .* exited with status 5"),
        (lambda: os._exit(0), rondel.RondelError, "rank 0 did not return"),
    ]:
        with pytest.raises(kind, match=words):
            rondel.run(work)


@pytest.mark.parametrize("mpi", ["mpich", shell.THOROUGH_OWN])
def test_an_interrupt_stops_the_ranks(mpi, monkeypatch):
    class Interrupting(io.StringIO):
        def write(self, text):
            raise KeyboardInterrupt(text)

    monkeypatch.setattr(sys, "stdout", Interrupting())
    with pytest.raises(KeyboardInterrupt) as caught:
        rondel.run(lambda: (print(os.getpid()), time.sleep(50)))
    assert not os.path.exists(f"/proc/{int(str(caught.value).partition(':')[2])}")


@shell.each_way_if_thorough
def test_hosts_need_not_share_the_scripts_folder(mpi, tmp_path):
    script = """
        import os, socket, numpy, rondel

        ones = numpy.ones(20_000)  # many pieces of input

        def work():
            rondel.init()
            total = rondel.allreduce(ones, op=rondel.Sum).mean()
            return socket.gethostname(), os.path.exists(__file__), int(total)

        print(rondel.run(work, num_proc=2, hosts="h2:1,h1:1", output_filename="logs"))
    """
    files, env = {"home/work/s.py": script}, {"PRIVATE": tmp_path / "home"}
    job = shell.run("cd home/work; python s.py", tmp_path, mpi, hosts=2, env=env, files=files)
    assert job.output.splitlines()[-1] == "[('h2', False, 2), ('h1', True, 2)]", job.output
    assert "h2 cannot enter" in (tmp_path / "home/work/logs/rank.0/stderr").read_text()


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"func": 3}, TypeError, "must be a function"),
        ({"args": [threading.Lock()]}, TypeError, "cannot be pickled"),
        ({"num_proc": 0}, ValueError, "number of ranks"),
        ({"num_proc": "2"}, ValueError, "not '2'"),
        ({"num_proc": 3, "hosts": "a:2"}, ValueError, "slots for 2"),
        ({"hosts": ["a"]}, TypeError, "'a:2,b:2'"),
        ({"hosts": "a", "hostfile": "f"}, ValueError, "not both"),
        ({"use_gloo": True, "use_mpi": True}, ValueError, "not both"),
        ({"use_gloo": True, "mpi_args": "-x A"}, ValueError, "without MPI"),
        ({"min_np": 2}, ValueError, "1 is not from 2"),
        ({"min_num_proc": 1, "reset_limit": -1}, ValueError, "reset-limit must be"),
        ({"start_timeout": -1}, ValueError, "above 0"),
        ({"mpi_args": "-l"}, ValueError, "leave the output alone"),
    ],
)
def test_bad_arguments_start_nothing(arguments, kind, words):
    with pytest.raises(kind, match=words):
        rondel.run(**{"func": print} | arguments)


def test_the_arguments_are_in_horovods_order():
    expected = """func args kwargs num_proc min_num_proc max_num_proc slots reset_limit
        cooldown_range hosts hostfile host_discovery_script start_timeout ssh_port
        ssh_identity_file disable_cache output_filename verbose use_gloo use_mpi mpi_args
        network_interface network_interfaces executable np min_np max_np"""
    parameters = inspect.signature(rondel.run).parameters
    named_only = [name for name, one in parameters.items() if one.kind is one.KEYWORD_ONLY]
    assert list(parameters) == expected.split() + named_only
    assert named_only == ["as_horovod", "state_dir", "resume"]


def test_importing_rondel_loads_no_launcher_and_gives_no_horovod():
    program = """if 1:
        import importlib.util, sys, rondel
        assert not {"yaml", "mpi4py", "torch", "rondel.launch.job"} & set(sys.modules)
        found = importlib.util.find_spec("horovod")
        assert found is None or "rondel" not in found.origin.split("/")[-2]
    """
    assert subprocess.run([sys.executable, "-c", program], timeout=50).returncode == 0


@pytest.mark.parametrize(
    "option",
    [
        {"num_proc": True},
        {"use_gloo": "no"},
        {"verbose": "no"},
        {"as_horovod": "no"},
        {"slots": True},
    ],
    ids=str,
)
def test_an_option_of_the_wrong_type_is_refused(option):
    with pytest.raises(ValueError, match=repr(*option.values())):
        rondel.run(print, **{"min_num_proc": 1 if "slots" in option else None} | option)
