"""A failed job's traceback prints once, and the launcher's last line is the cause."""

import json
import re
import socket

import pytest
from harness import shell
from harness.shell import each_mpi

from rondel._reporting import messages
from rondel._reporting.messages import Message
from rondel.launch.mpirun_output import BANNER, Line, NoticeFilter
from rondel.launch.root_cause import RootCauseFinder

thorough = pytest.mark.thorough
HOST = socket.gethostname()
BOILERPLATE = r"-{74}|MPI_A(BORT|bort)|prterun|BAD TERMINATION|\0"
BUFFERING = """
def hook(*exception, earlier=sys.excepthook):
    real, sys.stderr = sys.stderr, io.StringIO()
    earlier(*exception)
    text, sys.stderr = sys.stderr.getvalue(), real
    sys.stderr.write("".join(f"[rank1]: {line}\\n" for line in text.splitlines()))
sys.excepthook = hook
"""
HOOKS = {
    "buffers": BUFFERING,
    "raises": "sys.excepthook = lambda *_: {}['the hook']",
    "is silent": "sys.excepthook = lambda *_: None",
    "prints": "sys.excepthook = traceback.print_exception",
    "logs": "logging.basicConfig(); sys.excepthook = lambda *e: logging.error('Oh', exc_info=e)",
    "exits": "sys.excepthook = lambda *_: os._exit(1)",
    "is deleted": "del sys.excepthook",
    "stderr is a buffer": "sys.stderr = io.StringIO()",
    "stderr is stdout": "sys.stderr = sys.stdout",
    "stderr is closed": "sys.stderr.close()",
    "stderr is None": "sys.stderr = None",
}
IMPORTS = "import io, logging, os, sys, threading, time, traceback\nimport rondel\n"
RAISE = "raise ValueError('my own' + ' bug')"


def run(source, tmp_path, mpi="openmpi", flags="-np 2", **options):
    files = {"p.py": source}
    return shell.run(f"rondel run {flags} python p.py", tmp_path, mpi, files=files, **options)


def last_line(job):
    return job.output.splitlines()[-1]


def with_hook(hook, is_early):
    steps = ["rondel.init()", HOOKS[hook]]
    return IMPORTS + "\n".join(
        [
            "threading.Thread(target=time.sleep, args=(3600,)).start()",
            *(reversed(steps) if is_early else steps),
            f"if rondel.rank() == 1: {RAISE}",
        ]
    )


@pytest.mark.parametrize("hook", HOOKS)
def test_a_rank_prints_its_traceback_once_whatever_the_hook(hook, program):
    """A launcher's variable is enough, since the program fails before `init()`."""
    job = program(f"{IMPORTS}{HOOKS[hook]}\n{RAISE}", mpi=None, env={"PMI_SIZE": 2})
    assert job.status == 1
    assert job.output.count("ValueError: my own bug") == job.output.count(RAISE) == 1, job.output
    assert ("KeyError: 'the hook'" in job.output) == (hook == "raises")
    assert ("ERROR:root:Oh" in job.output) == (hook == "logs")


QUICK = {("buffers", False, "openmpi")}


@pytest.mark.parametrize(
    ("hook", "is_early", "mpi"),
    [
        pytest.param(*case, marks=() if case in QUICK else thorough)
        for case in ((h, early, m) for h in HOOKS for early in (False, True) for m in shell.WAYS)
    ],
)
def test_an_exception_prints_once_and_is_the_last_line(hook, is_early, mpi, tmp_path):
    job = run(with_hook(hook, is_early), tmp_path, mpi)
    assert job.status == 1, job.output
    assert last_line(job) == f"rondel run: rank 1 on {HOST} raised ValueError: my own bug"
    assert job.output.count(RAISE) == 1, job.output
    assert shell.said(job, "stderr")[1].count("ValueError: my own bug") == 1, job.output
    assert not re.search(BOILERPLATE, job.output), job.output


@thorough
def test_the_traceback_prints_after_a_test_runner_has_reset_the_last_exception(tmp_path):
    steps = f"rondel.init()\ndel sys.last_type\n{HOOKS['is silent']}\n"
    job = run(f"{IMPORTS}{steps}if rondel.rank(): {RAISE}\ntime.sleep(3600)", tmp_path)
    assert job.status == 1 and job.output.count(RAISE) == 1, job.output
    assert last_line(job).endswith("after ValueError: my own bug")


@thorough
def test_torch_distributeds_hook_does_not_hide_the_traceback(program):
    source = "import rondel.torch as hvd\nhvd.init_process_group()\n"
    job = program(f"{source}if hvd.rank() == 1: {RAISE}\nhvd.barrier()")
    assert job.status == 1 and job.output.count("ValueError: my own bug") == 1, job.output


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import absent", "after ModuleNotFoundError: No module named 'absent'"),
        pytest.param("1 +", "after SyntaxError: invalid syntax", marks=thorough),
        pytest.param(f"import rondel; {RAISE}", "raised ValueError: my own bug", marks=thorough),
    ],
)
def test_an_exception_before_init_is_the_last_line(source, words, tmp_path):
    job = run(source, tmp_path, flags="-np 1")
    assert job.status == 1 and last_line(job).endswith(words), job.output
    assert not re.search(BOILERPLATE, job.output), job.output


def showing_the_abort(source, tmp_path, mpi, flags="-np 2"):
    """MPICH's mpiexec itself loses these words in about one job of a hundred, so it gets three."""
    for _ in range(3 if mpi == "mpich" else 1):
        job = run(source, tmp_path, mpi, flags)
        if re.search("MPI_A(BORT|bort)", job.output):
            return job
    pytest.fail(job.output)


@thorough
@each_mpi
def test_verbose_shows_mpiruns_words_too(mpi, tmp_path):
    job = showing_the_abort(with_hook("prints", False), tmp_path, mpi, "-np 2 --verbose")
    assert last_line(job).endswith("raised ValueError: my own bug")


@thorough
@each_mpi
def test_a_programs_own_abort_is_shown(mpi, tmp_path):
    source = "from mpi4py.MPI import COMM_WORLD as w; w.Abort(5) if w.rank else w.Barrier()"
    job = showing_the_abort(source, tmp_path, mpi)
    assert job.status == 5, job.output


@pytest.mark.parametrize(
    ("mpi", "words"),
    [
        ("openmpi", f"rondel run: rank 1 on {HOST} was ended by signal 9"),
        ("mpich", "BAD TERMIN"),
        (shell.OWN, f"rondel run: rank 1 on {HOST} was ended by signal 9"),
    ],
)
def test_a_rank_that_could_say_nothing_is_explained_by_the_launcher(mpi, words, tmp_path):
    # MPICH has other words if it kills rank 0 while that rank's input is on its way.
    rank = """
        [ $HOROVOD_RANK = 1 ] || { cat >input; touch read; exec sleep 50; }
        until [ -e read ]; do sleep 0.02; done
        kill -9 $PPID
    """
    files = {"rank.sh": rank}
    job = shell.run("rondel run -np 2 sh rank.sh", tmp_path, mpi, files=files, timeout=30)
    assert job.status != 0 and words in job.output, job.output
    assert last_line(job).startswith("rondel run: ")


@pytest.mark.parametrize(
    ("leave", "status", "words"),
    [
        pytest.param("sys.exit(3)", 3, "exited with status 3 at p.py:4", marks=thorough),
        ("sys.exit()", 1, "exited at p.py:4 while other ranks"),
        pytest.param("rondel.shutdown()", 1, "called shutdown() while other", marks=thorough),
    ],
)
@pytest.mark.parametrize("mpi", ["openmpi", shell.THOROUGH_OWN])
def test_the_rank_that_left_is_blamed_and_not_the_one_that_missed_it(
    leave, status, words, mpi, tmp_path
):
    job = run(
        f"{IMPORTS}rondel.init()\n{leave} if rondel.rank() else rondel.barrier()", tmp_path, mpi
    )
    assert job.status == status, job.output
    assert f"\nrondel run: rank 1 on {HOST} {words}" in job.output, job.output


KILLED_AND_SLOW_TO_SAY_SO = """
    import os, signal, subprocess, numpy, rondel

    rondel.init()
    for step in range(100):
        if (rondel.rank(), step) == (1, 3):
            os.kill(os.getppid(), signal.SIGSTOP)
            wake = f"sleep 0.4; kill -CONT {os.getppid()}"
            subprocess.Popen(wake, shell=True, start_new_session=True)
            os.kill(os.getpid(), signal.SIGKILL)
        rondel.allreduce(numpy.ones(100_000))
"""


@pytest.mark.parametrize(
    ("mpi", "flags"),
    [
        ("openmpi", ""),
        pytest.param("mpich", "", marks=thorough),
        pytest.param("openmpi", "--min-np 1 --reset-limit 0", marks=thorough),
        (shell.OWN, ""),
        pytest.param(shell.OWN, "--min-np 1 --reset-limit 0", marks=thorough),
    ],
)
def test_a_killed_rank_is_blamed_though_its_report_comes_last(mpi, flags, tmp_path):
    job = run(KILLED_AND_SLOW_TO_SAY_SO, tmp_path, mpi, f"-np 2 -H h1,h2 {flags}", hosts=2)
    assert "rondel run: rank 1 on h2 was ended by signal 9" in job.output, job.output
    assert "rondel run: rank 0" not in job.output
    assert job.status == (1 if flags else 137)


def uncaught(rank, exception, is_echo=False, ends_job=True):
    fields = {"exception": exception, "status": 1, "is_echo": is_echo, "ends_job": ends_job}
    return Message(rank, "uncaught", json.dumps(fields).encode())


def failed(rank, status):
    return Message(rank, "failed", str(status).encode())


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("survivor", "culprit", "words"),
    [
        (failed(0, 14), failed(1, -9), "was ended by signal 9"),
        (failed(0, 14), failed(1, -11), "was ended by signal 11"),
        (failed(0, 14), failed(1, 3), "exited with status 3"),
        (failed(0, -6), uncaught(1, "KeyError"), "raised KeyError"),
        (uncaught(0, "RuntimeError: Connection closed"), failed(1, -9), "was ended by signal 9"),
        (uncaught(0, "PeerError", is_echo=True), uncaught(1, "KeyError"), "raised KeyError"),
        (uncaught(0, "OSError in a child", ends_job=False), failed(1, 2), "exited with status 2"),
    ],
)
def test_the_order_of_reports_does_not_change_the_blame(survivor, culprit, words, order):
    finder = RootCauseFinder({0: "h1", 1: "h2"})
    for message in [*(Message(r, "joined", b"{}") for r in (0, 1)), *[survivor, culprit][::order]]:
        finder.on_message(message)
    assert finder.root_cause().text.startswith(f"rank 1 on h2 {words}")


def test_the_missing_rank_is_found_in_its_own_world_whatever_the_text_says():
    finder = RootCauseFinder(dict.fromkeys(range(4), "h"))
    for rank in range(4):
        fields = {"world": rank // 2 * 2, "rank": rank % 2}
        finder.on_message(Message(rank, "joined", json.dumps(fields).encode()))
    for rank in (0, 1, 3):
        finder.on_message(Message(rank, "left", b'{"how": "exited"}'))
    fields = json.loads(uncaught(2, "reworded", is_echo=True).data) | {"missing_rank": 1}
    finder.on_message(Message(2, "uncaught", json.dumps(fields).encode()))
    assert finder.root_cause().text == "rank 3 on h exited while other ranks needed it: reworded"


def test_notices_that_are_not_known_as_boilerplate_pass_whole():
    lines = [BANNER, b"PRTE has lost communication with a remote daemon.\n", b"\n", BANNER]
    texts = [*(Line(None, line) for line in lines), Line(0, BANNER), Line(0, b"a table\n")]
    notices = NoticeFilter("stderr")
    shown = notices.filter(texts, 0, has_failed=True) + notices.filter([], 1, has_failed=True)
    for rank in (None, 0):
        assert [t for t in shown if t.rank == rank] == [t for t in texts if t.rank == rank]
    assert not notices.held()


@pytest.mark.parametrize("letter", ["a", "\0", "\N{SNAKE}"])
def test_a_long_exception_fits_one_message(letter):
    text = messages.shortened("ValueError: " + letter * 100_000)
    assert text.startswith("ValueError: " + letter * 100)
    assert len(uncaught(0, text).data) <= messages.MOST_BYTES


@pytest.mark.parametrize(
    ("command", "is_said"),
    [
        ("-np 2 true", True),
        ("-np 2 sh -c 'python -c \"import rondel; rondel.init()\" >/dev/null'", False),
        pytest.param("-np 2 --min-np 1 true", True, marks=thorough),
        pytest.param("-np 1 true", False, marks=thorough),
        pytest.param("-np 2 false", False, marks=thorough),
    ],
)
def test_ranks_that_never_call_init_are_said_to_be_separate_copies(command, is_said, tmp_path):
    job = shell.run(f"rondel run {command}", tmp_path, "mpich")
    assert (job.status == 0) == ("false" not in command), job.output
    assert ("the 2 ranks ran as separate copies" in job.output) == is_said, job.output


@thorough
def test_internal_jobs_are_not_said_to_be_separate_copies(tmp_path):
    script = "rondel doctor; python -c 'import rondel; print(rondel.run(int, num_proc=2))'"
    job = shell.run(script, tmp_path)
    assert job.output.endswith("[0, 0]\n") and "separate copies" not in job.output, job.output


def test_the_programs_hook_runs_after_it_has_detached_a_stream(program, tmp_path):
    source = f"""
        import io, sys, rondel
        sys.stdout = io.TextIOWrapper(sys.stdout.detach())
        sys.excepthook = lambda *_: open("ran", "w").close()
        {RAISE}
    """
    job = program(source, mpi=None, env={"PMI_SIZE": 2})
    assert job.output.count("Traceback") == 1 and (tmp_path / "ran").exists(), job.output
