"""Jobs on the stand-in GPU that fail, or that show how strict it is."""

import re
import textwrap

import pytest
import standin
from harness import launcher

START = """
import os, sys, threading, time
import numpy as np
import standin
import rondel

cupy, gpu = standin.install_cupy(), standin.calls()
{before}
rondel.select_gpu()
rank, size = rondel.rank(), rondel.size()

stream = cupy.cuda.Stream()

def capture(function):
    # Returns a function that replays the graph, and waits for that.
    with stream:
        graph = gpu.begin_capture(stream.ptr)
        function()
        assert gpu.end_capture(stream.ptr)
    return lambda: (gpu.replay(graph, 0, gpu.graph_size(graph)), stream.synchronize())

def total(**options):
    array = cupy.array(np.full(50_000, rank + 1.0))
    return set(cupy.asnumpy(rondel.allreduce_(array, op=rondel.Sum, **options)).tolist())
"""


@pytest.fixture
def on_standin(program):
    def run(source, before="", ranks=2, hosts=None, mpi="openmpi", **variables):
        env = standin.ENVIRONMENT | {"PYTHONPATH": standin.TESTS} | variables
        if "RONDEL_TIMEOUT" in variables:
            before += f"\n{launcher.UNTIMED_INIT}"
        source = START.format(before=before) + textwrap.dedent(source)
        return program(source, ranks=ranks, hosts=hosts, mpi=mpi, env=env)

    return run


@pytest.mark.parametrize(
    ("options", "route"),
    [
        ({"ranks": 4}, "over NCCL 2.29.7"),
        ({"ranks": 5, "mpi": "mpich"}, "over NCCL 2.29.7"),
        ({"ranks": 3, "STANDIN_GPUS": 2, "RONDEL_NCCL_LIBRARY": "absent"}, "through host memory"),
        ({"ranks": 3, "NCCL_COMM_BLOCKING": 0}, "over NCCL 2.29.7"),
        ({"STANDIN_MIG": 1}, "through host memory"),
        ({"hosts": ["h1", "h1", "h2"], "RONDEL_TRANSPORT": "mpi"}, "through host memory"),
        ({"mpi": None, "RONDEL_NCCL_LIBRARY": "absent"}, ""),
        ({"mpi": "store", "ranks": 3}, "over NCCL 2.29.7"),
        ({"mpi": "store", "RONDEL_TRANSPORT": "tcp"}, "through host memory"),
    ],
    ids=["nccl", "five", "shared", "non_blocking", "mig", "hosts", "alone", "no_mpi", "tcp"],
)
def test_cupy_needs_no_torch_and_auto_finds_a_route(on_standin, options, route):
    job = on_standin(
        """
        for algorithm in "auto", "ring", "tree", "doubling", "vendor":
            assert total(algorithm=algorithm) == {size * (size + 1) / 2}
            mean = rondel.allreduce(cupy.array([1.7e308, rank]), algorithm=algorithm)
            np.testing.assert_allclose(cupy.asnumpy(mean), [1.7e308, (size - 1) / 2], rtol=1e-15)
        assert "torch" not in sys.modules
        described = rondel.describe()
        rondel.shutdown()
        assert gpu.communicator() == (b"destroyed" if "NCCL" in described else b"none")
        print(described)
        """,
        **options,
    )
    assert job.status == 0, job.output
    assert f"cuda:0 {route}".strip() + "," in job.output
    assert job.output.count("ranks 0, 2 share a GPU") == ("STANDIN_GPUS" in options)
    assert job.output.count("ranks 0-1 share a GPU, or have MIG") == ("STANDIN_MIG" in options)


def test_users_of_the_cpu_load_none_of_nvidias_libraries(program):
    job = program(
        """
        import sys, numpy, rondel

        rondel.init()
        rondel.allreduce(numpy.ones(100_000), algorithm="vendor")
        print([row for row in open("/proc/self/maps") if "standin" in row], "cuda" in sys.modules)
        """,
        env=standin.ENVIRONMENT,
    )
    assert (job.status, job.output.split()) == (0, ["[]", "False"] * 2)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RONDEL_CUDA_LIBRARY": "absent.so"}, "driver cannot be loaded: absent.so.*Install"),
        ({"STANDIN_DRIVER_VERSION": 11080}, "up to 11.8, but Rondel needs 12.0. Install driver"),
        ({"STANDIN_GPUS": 0}, "CuPy sees no GPU on this host. Check nvidia-smi"),
        ({"STANDIN_ARCHITECTURE": 61}, "is an sm_61, but Rondel needs sm_70"),
        ({"RONDEL_NVRTC_LIBRARY": "absent.so"}, "NVRTC.* cannot be loaded.*pip install nvidia"),
        ({"STANDIN_NVRTC_MAJOR": 11}, "NVRTC 11.0 .* is too old.*pip install -U"),
        ({"RONDEL_NCCL_LIBRARY": "absent.so"}, "ranks 0-1 cannot use NCCL: .*RONDEL_TRANSPORT=mpi"),
        ({"STANDIN_NCCL_VERSION": 2708}, "is NCCL 2.7.8, but Rondel needs 2.27.0.*pip install"),
        ({"STANDIN_NCCL_VERSION": 22605}, "is NCCL 2.26.5, but Rondel needs 2.27.0.*pip install"),
        ({"STANDIN_GPUS": 1, "RONDEL_TRANSPORT": "nccl"}, "Duplicate GPU.*lets ranks share a GPU"),
        ({"STANDIN_MIG": 1, "RONDEL_TRANSPORT": "nccl"}, "Duplicate GPU.*lets ranks share a GPU"),
        ({"STANDIN_NCCL_REFUSES": 1}, "ncclAllReduce failed: unhandled system error.*NCCL_DEBUG"),
    ],
    ids=lambda value: (
        "-".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else ""
    ),
)
def test_what_is_missing_or_too_old_is_named_with_the_remedy(on_standin, variables, message):
    job = on_standin("total()", **variables)
    assert job.status == 1, job.output
    assert re.search(f"RondelError: .*{message}", job.output, re.DOTALL), job.output


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("RONDEL_NCCL_LIBRARY", "absent.so", "rank 1 cannot use NCCL: absent.so"),
        ("STANDIN_NCCL_VERSION", "22705", "rank 0 has NCCL 2.29.7, but rank 1 has 2.27.5"),
    ],
)
def test_a_problem_with_one_ranks_nccl_reaches_all_and_the_host_goes_on(
    on_standin, name, value, message
):
    job = on_standin(
        f"""
        if rank == 1:
            os.environ[{name!r}] = {value!r}
        try:
            total()
        except rondel.RondelError as error:
            assert {message!r} in str(error), error
            print("then", rondel.allreduce(np.ones(1), op=rondel.Sum))
        """
    )
    assert (job.status, job.output.count("then")) == (0, 2), job.output


def test_a_full_gpu_gives_the_remedy(on_standin):
    job = on_standin("total(algorithm='ring')", STANDIN_OUT_OF_MEMORY=1)
    assert job.status == 1
    assert "set_per_process_memory_fraction" in job.output


@pytest.mark.parametrize("meanwhile", ["time.sleep(0.5)", "pass"], ids=["idle", "waiting"])
def test_an_error_on_nccls_own_threads_aborts_the_communicator(on_standin, meanwhile):
    job = on_standin(
        f"""
        total()
        rondel.barrier()
        if rank == 1:
            time.sleep(600)
        gpu.break_network()
        {meanwhile}
        try:
            rondel.barrier()
        except rondel.RondelError as error:
            print(error, gpu.communicator())
        """
    )
    assert job.status != 0
    assert re.search(r"network error\na stand-in's cable was cut.*aborted", job.output, re.DOTALL)


def test_a_result_that_will_never_come_is_not_used(on_standin):
    job = on_standin(
        """
        total()
        gpu.close_gate(None)
        result = rondel.allreduce(cupy.array(np.ones(5)))
        if rank == 0:
            gpu.break_network()
            gpu.open_gate()
        print("read", cupy.asnumpy(result))
        """
    )
    assert job.status == 1, job.output
    assert "cable was cut" in job.output
    assert "read" not in job.output


def test_a_result_that_nobody_took_yet_raises_instead(on_standin):
    job = on_standin(
        """
        total()
        gpu.close_gate(None)
        handle = rondel.allreduce_async(cupy.array(np.ones(5)))
        while rondel._runtime.world.current().engine.statistics()["operations"] < 2:
            time.sleep(0.01)
        gpu.break_network()
        while gpu.communicator() != b"aborted":
            time.sleep(0.01)
        try:
            rondel.synchronize(handle)
        except rondel.RondelError as error:
            print("raised", error)
        """
    )
    assert job.status != 0
    assert "raised NCCL failed" in job.output


def test_all_communicators_are_aborted_together(on_standin):
    job = on_standin(
        """
        sets = [rondel.global_process_set, rondel.add_process_set([0, 1])]
        sets = [each for each in sets if each.included()]
        for each in sets:
            total(process_set=each)
        gpu.close_gate(None)
        handles = [rondel.allreduce_async(cupy.array(np.ones(5)), process_set=s) for s in sets]
        while gpu.count(b"groups") < 2 * len(sets):
            time.sleep(0.01)
        if rank == 0:
            gpu.break_network()
            while not gpu.count(b"aborts"):
                time.sleep(0.01)
            for handle in handles:
                try:
                    rondel.synchronize(handle)
                except rondel.RondelError:
                    print("raised after", gpu.count(b"aborts"), "abort")
        else:
            time.sleep(600)
        """,
        ranks=3,
    )
    assert job.status == 1, job.output
    assert job.output.count("raised after 1 abort") == 2, job.output


def test_sets_that_overlap_connect_and_launch_in_any_order(on_standin):
    job = on_standin(
        """
        import random

        draw = random.Random(rank)
        for cycle in range(6):
            sets = [rondel.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
            sets = [each for each in (rondel.global_process_set, *sets) if each.included()]
            for _ in range(6):
                calls = []
                for each in draw.sample(2 * sets, 2 * len(sets)):
                    time.sleep(draw.choice([0, 0, 0.002]))
                    array = cupy.array(np.full(9, rank + 1.0))
                    options = {"process_set": each, "algorithm": ["auto", "ring"][cycle % 2]}
                    calls.append((each, rondel.allreduce_async(array, op=rondel.Sum, **options)))
                for each, handle in calls:
                    result = cupy.asnumpy(rondel.synchronize(handle))
                    assert set(result) == {sum(each.ranks) + len(each.ranks)}
            rondel.shutdown()
            rondel.init()
        """,
        ranks=3,
        STANDIN_PATIENCE=20,
    )
    assert job.status == 0, job.output


@pytest.mark.thorough
def test_a_set_that_waits_for_its_gpu_keeps_no_rank_from_the_worlds_call(on_standin):
    job = on_standin(
        """
        import signal

        for each in rondel.add_process_set([1, 3]), rondel.add_process_set([1, 2]):
            if each.included():
                total(process_set=each)
        total()
        pids = rondel.allgather_object(os.getpid())
        # Rank 0 stops in the middle of the exchange, so ranks 1 and 3 launch, and rank 2 cannot.
        if rank == 2:
            threading.Timer(3.5, os.kill, (pids[0], signal.SIGCONT)).start()
        time.sleep(1.2 * (rank > 0))
        rondel.allreduce_async_(cupy.array(np.ones(8)))
        time.sleep([0.5, 0.6, 1, 0.3][rank])
        if rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        rondel.shutdown()
        """,
        ranks=4,
    )
    assert job.status == 0, job.output


LATE = r"rank 1 on \S+ is late: its GPU has not reached the call.\n"
LOSS = r'allreduce "loss" at program.py:\d+\n'


@pytest.mark.parametrize("transport", ["nccl", "mpi"])
def test_a_stuck_kernel_is_reported_while_the_host_waits_for_the_gpu(on_standin, transport):
    job = on_standin(
        """
        total()
        if rank == 1:
            gpu.close_gate(None)
            threading.Timer(2.5, gpu.open_gate).start()
        assert total(name="loss") == {3}
        """,
        RONDEL_TRANSPORT=transport,
        RONDEL_STALL_WARNING=1,
    )
    assert job.status == 0, job.output
    waited = f"  ranks 0-1 have waited \\d s for the GPU to finish {LOSS}"
    assert re.search(f"Rondel: {LATE}{waited}Python stack of rank 1", job.output), job.output


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("rank == 1 and gpu.close_gate(None)", LATE),
        ("gpu.close_gate(None)", r"ranks 0-2 on \S+ are late: their GPUs have not reached the.*\n"),
        ("gpu.stall_network()", "every rank's GPU has begun the call, so a link may be slow.*\n"),
    ],
    ids=["one_gpu", "every_gpu", "network"],
)
def test_the_timeout_ends_a_job_whose_kernel_is_stuck(on_standin, trouble, cause):
    job = on_standin(
        f"""
        total()
        {trouble}
        print("read", total(name="loss"))
        """,
        ranks=3,
        RONDEL_TIMEOUT=1.5,
    )
    assert job.status == 1, job.output
    waited = f"  ranks 0-2 have waited \\d s for the GPU to finish {LOSS}"
    assert len(re.findall(f"rondel.StallError: {cause}{waited}", job.output)) == 1, job.output
    assert "read {" not in job.output


def test_without_mpi_a_killed_peer_ends_a_wait_for_the_gpu(on_standin):
    job = on_standin(
        """
        total()
        gpu.stall_network()
        if rank == 1:
            threading.Timer(0.5, os.kill, [os.getpid(), 9]).start()
        print("read", total())
        """,
        mpi="store",
    )
    assert re.search(r"PeerError: rank 1 on \S+ is gone", job.output), job.output
    assert job.status != 0 and "read {" not in job.output


def test_the_gpu_at_the_end_of_a_chain_of_waits_is_named(on_standin):
    job = on_standin(
        """
        first, second = rondel.add_process_set([1, 2]), rondel.add_process_set([0, 2])
        sets = [each for each in (first, second) if each.included()]
        for each in sets:
            total(process_set=each)
        if rank == 1:
            gpu.close_gate(None)
        arrays = [rondel.allreduce(cupy.array(np.ones(3)), process_set=each) for each in sets]
        cupy.asnumpy(arrays[-1])
        """,
        ranks=3,
        RONDEL_TIMEOUT=1.5,
    )
    assert job.status == 1, job.output
    assert re.search(f"StallError: {LATE}", job.output), job.output


def test_a_set_that_takes_a_removed_ones_number_starts_its_counts_anew(on_standin):
    job = on_standin(
        """
        for ranks in [0, 1], [1, 2]:
            pair = rondel.add_process_set(ranks)
            for _ in range(5 * pair.included()):
                total(process_set=pair)
            if 0 in ranks:
                rondel.remove_process_set(pair)
        if rank == 1:
            gpu.close_gate(None)
        if pair.included():
            total(process_set=pair)
        """,
        ranks=3,
        RONDEL_TIMEOUT=1.5,
    )
    assert re.search(f"StallError: {LATE}  ranks 1-2 have", job.output), job.output


def test_torch_may_train_on_the_cpu_beside_cupy(on_standin):
    job = on_standin(
        """
        import torch
        import rondel.torch as hvd

        total()
        model = torch.nn.Linear(1, 1, bias=False)
        optimizer = hvd.distribute(model, torch.optim.SGD(model.parameters()))
        optimizer.zero_grad()
        model(torch.tensor([rank + 1.0])).backward()
        optimizer.step()
        assert model.weight.grad.item() == 1.5
        """
    )
    assert job.status == 0, job.output


@pytest.mark.thorough
def test_a_call_to_nccl_that_never_returns_is_reported_and_ends_the_job(on_standin):
    job = on_standin('total(name="loss")', STANDIN_NCCL_HANGS=1, RONDEL_TIMEOUT=1.5)
    assert job.status == 1, job.output
    assert re.search(f"(?s)StallError: .*{LOSS}.*NCCL does not return", job.output), job.output


REPLAYS = """
array = cupy.array(np.full(5, rank + 1.0))
total()
replay = capture(lambda: rondel.allreduce_(array, op=rondel.Sum, name="loss"))
for _ in range(3):
    replay()
assert set(cupy.asnumpy(array)) == {sum(range(size + 1)) * size**2}
"""


@pytest.mark.parametrize("mpi", ["openmpi", None], ids=["two", "alone"])
def test_a_job_may_end_while_its_graph_lives(on_standin, mpi):
    job = on_standin(f"{REPLAYS}time.sleep(2)", mpi=mpi, RONDEL_TIMEOUT=1.5)
    assert (job.status, job.output) == (0, ""), job.output


@pytest.mark.parametrize(
    ("instead", "message"),
    [
        (
            "time.sleep(600)",
            f"StallError: {LATE}  rank 0 has waited . s for a CUDA graph to replay ",
        ),
        (
            "exit()",
            r"PeerError: rank 1 on \S+ shut down without replaying the CUDA graph that holds ",
        ),
    ],
    ids=["late", "gone"],
)
def test_a_replay_that_a_rank_leaves_out_is_reported(on_standin, instead, message):
    limits = {"RONDEL_TIMEOUT": 1.5} if "sleep" in instead else {}
    job = on_standin(f"{REPLAYS}{instead} if rank else replay()", **limits)
    assert job.status == 1, job.output
    assert re.search(message + LOSS, job.output), job.output


def test_a_failure_ends_a_rank_whose_graph_could_be_replayed(on_standin):
    job = on_standin(f"{REPLAYS}rondel.barrier()\nrank or gpu.break_network()\ntime.sleep(600)")
    assert job.status == 1, job.output
    assert re.search("(?s)cable was cut.*A CUDA graph holds calls", job.output), job.output


def test_watching_a_kernel_spoils_no_capture(on_standin):
    job = on_standin(
        """
        total()
        gpu.close_gate(None)
        result = rondel.allreduce(cupy.array(np.ones(5)), op=rondel.Sum)
        capture(lambda: time.sleep(0.4))
        gpu.open_gate()
        assert set(cupy.asnumpy(result)) == {2}
        """
    )
    assert job.status == 0, job.output


def test_a_replay_too_many_is_not_paired_with_the_next_call(on_standin):
    job = on_standin(
        REPLAYS
        + textwrap.dedent(
            """
            if rank == 0:
                threading.Thread(target=replay, daemon=True).start()
                time.sleep(1)
            with stream:
                print("read", cupy.asnumpy(rondel.allreduce_(array, op=rondel.Sum, name="metric")))
            """
        )
    )
    assert job.status == 1, job.output
    waits = r'MismatchError: rank 1 on \S+ waits in allreduce "metric" .* without having replayed '
    assert re.search(f"{waits}the CUDA graph that holds {LOSS}", job.output), job.output
    assert "read [" not in job.output


@pytest.mark.parametrize("transport", ["nccl", "mpi"])
@pytest.mark.parametrize("dropped", [0, 1, 2], ids=["none", "for_the_input", "for_the_result"])
def test_removing_a_wait_gives_a_wrong_result(on_standin, dropped, transport):
    job = on_standin(
        f"""
        array = cupy.array(np.zeros(1000))
        cupy.asnumpy(rondel.allreduce_(array))
        os.environ["STANDIN_DROP_WAITS"] = "{dropped}"
        cupy.copyto(array, cupy.array(np.full(1000, rank + 1.0)))
        rondel.allreduce_(array, op=rondel.Sum, algorithm="doubling")
        right = set(cupy.asnumpy(array).tolist()) == {{3}}
        print("right" if right else "wrong", flush=True)
        """,
        RONDEL_TRANSPORT=transport,
    )
    assert job.status == 0, job.output
    assert job.output.replace("\n", "") == ("wrong" if dropped else "right") * 2


RAW_NCCL = """
from ctypes import *
from mpi4py import MPI

class Id(Structure):
    _fields_ = [("bytes", c_char * 128)]

def connect():
    name, made = Id(), c_void_p()
    if rank == 0:
        nccl.ncclGetUniqueId(byref(name))
    shared = Id.from_buffer_copy(MPI.COMM_WORLD.bcast(bytes(name)))
    nccl.ncclCommInitRank(byref(made), 2, shared, rank)
    return made

nccl, context = CDLL(str(standin.LIBRARY)), c_void_p()
nccl.cuDevicePrimaryCtxRetain(byref(context), rank)
nccl.cuCtxPushCurrent_v2(context)
comm = connect()
array = cupy.array(np.ones(8, np.uint8))
data, count = c_void_p(array.data.ptr), c_size_t(8)

def send(): nccl.ncclSend(data, count, 1, 1 - rank, comm, None)
def receive(): nccl.ncclRecv(data, count, 1, 1 - rank, comm, None)
def allreduce(): nccl.ncclAllReduce(data, data, count, 1, 0, comm, None)
def broadcast(): nccl.ncclBroadcast(data, data, count, 1, 0, comm, None)
"""


@pytest.mark.parametrize(
    ("calls", "complaint"),
    [
        ("rank or send()", "rank 1 never met a send"),
        ("send(); receive()", "never met a send"),
        ("[call() for call in [allreduce, broadcast][:: 1 - 2 * rank]]", "in the wrong order"),
        ("gpu.free(data, None); allreduce()", "after its memory was freed"),
        ("gpu.begin_capture(None); allreduce(); nccl.ncclCommAbort(comm)", "until a graph"),
        ("gpu.begin_capture(None); nccl.cuMemAlloc_v2(byref(data), count)", "spoils a capture"),
        ("allreduce(); nccl.ncclCommAbort(connect())", "another communicator's kernel"),
    ],
    ids=["unmatched", "ungrouped", "wrong_order", "freed", "graph", "capture_mode", "lone_abort"],
)
def test_the_standin_fails_on_misuse(on_standin, calls, complaint):
    job = on_standin(
        f"{RAW_NCCL}\n{calls}\ngpu.synchronize(None)\ntime.sleep(600)", STANDIN_PATIENCE=1
    )
    assert job.status == 86, job.output
    assert complaint in job.output


def test_the_benchmarks_compare_with_nccl_and_with_a_copy(on_standin):
    job = on_standin(
        """
        import torch
        from rondel.bench.device import Device
        from rondel.cli import main

        def select(kind, comm):
            import rondel.torch
            nccl, context = CDLL(str(standin.LIBRARY)), c_void_p()
            nccl.cuDevicePrimaryCtxRetain(byref(context), rondel.torch.select_gpu().index)
            nccl.cuCtxPushCurrent_v2(context)  # as torch does
            return Device(torch.device("cpu"), "nccl")

        Device.select = select
        Device.wait = lambda _: gpu.synchronize(posing.state.stream)
        briefly = ["--device", "cuda", "-n", "1", "-w", "0"]
        flags = ["-b", "64K", "-e", "64K", "-d", "all", "-o", "all", "--contenders", "auto,nccl"]
        assert main(["bench", "allreduce", *flags, *briefly]) == 0
        assert main(["bench", "kernel", "--size", "64K", *briefly]) == 0
        """,
        before="from ctypes import *; from standin import posing; posing.install()",
    )
    assert job.status == 0, job.output
    assert len(re.findall(r" 0  nccl$", job.output, re.MULTILINE)) == 44
    assert "/ nccl" in job.output
    assert len(re.findall(r"^b?float\d\d +(sum|mean) ", job.output, re.MULTILINE)) == 6
