"""Jobs that show what the stand-in cannot: torch's own graphs, and the ends of real kernels."""

import re
import textwrap

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

START = """
import copy, os, signal, time
import torch
from mpi4py import MPI
import rondel.torch as hvd
from rondel.bench.device import Device

device = (hvd.init(), Device.select("cuda", MPI.COMM_WORLD))[1].place
rank, size = hvd.rank(), hvd.size()

def total(**options):
    tensor = torch.full((50_000,), rank + 1.0, device=device)
    return set(hvd.allreduce_(tensor, op=hvd.Sum, **options).tolist())

def keep_gpu_busy(seconds):
    torch.cuda._sleep(int(seconds * 2e9))

def capture(function):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    return graph
"""

TRAINING = """
torch.manual_seed(0)
layers = torch.nn.Linear(64, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 1024)
model = torch.nn.Sequential(*layers, torch.nn.GELU(), torch.nn.Linear(1024, 8)).to(device)
twin = copy.deepcopy(model)
batches = [torch.randn(size, 32, 72, device=device) for _ in range(8)]

def loss_of(model, rows):
    return torch.nn.functional.mse_loss(model(rows[..., :64]), rows[..., 64:])

def assert_like_twin(tolerance):
    weights, expected = (torch.cat([p.flatten() for p in m.parameters()]) for m in (model, twin))
    assert len({each.tobytes() for each in hvd.allgather_object(weights.numpy(force=True))}) == 1
    assert torch.dist(weights, expected) < tolerance * torch.dist(start, expected)

start = torch.cat([p.detach().flatten() for p in model.parameters()])
"""

LATE = r"rank 1 on \S+ is late: its GPU has not reached the call.\n"
LOSS = r'allreduce "loss" at program.py:\d+\n'


@pytest.fixture
def on_gpus(program):
    def run(*sources, **variables):
        source = START + "".join(map(textwrap.dedent, sources))
        return program(source, timeout=120, env={"RONDEL_TRANSPORT": "nccl"} | variables)

    return run


@pytest.mark.parametrize("shard", [False, True], ids=["plain", "sharded"])
def test_inductor_replays_its_graphs_between_the_reductions(on_gpus, shard):
    job = on_gpus(
        TRAINING,
        f"""
        replays, replay = [], torch.cuda.CUDAGraph.replay
        torch.cuda.CUDAGraph.replay = lambda graph: replays.append(replay(graph))
        own, other = (torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (model, twin))
        own = hvd.distribute(model, own, shard={shard})
        compiled = torch.compile(model, mode="reduce-overhead")
        for batch in batches:
            for each, optimizer, rows in (compiled, own, batch[rank]), (twin, other, batch):
                optimizer.zero_grad()
                loss_of(each, rows).backward()
                optimizer.step()
        assert len(replays) >= len(batches), replays
        assert_like_twin(1e-3)
        """,
    )
    assert job.status == 0, job.output


@pytest.mark.parametrize("shard", [False, True], ids=["plain", "sharded"])
def test_a_step_in_mixed_precision_is_captured_with_its_scaler(on_gpus, shard):
    job = on_gpus(
        TRAINING,
        f"""
        options = dict(lr=1e-3, eps=1e-3, fused=True, capturable=True)
        own, other = (torch.optim.AdamW(m.parameters(), **options) for m in (model, twin))
        own = hvd.distribute(model, own, shard={shard})
        scaler, twins_scaler = (torch.amp.GradScaler(init_scale=1024.0) for _ in range(2))

        def step(model, optimizer, scaler, rows):
            optimizer.zero_grad()
            with torch.autocast("cuda", cache_enabled=False):
                loss = loss_of(model, rows)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

        batches[5][-1, 0, 0] = torch.inf
        static = batches[0][rank].clone()
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for batch in batches[:3]:
                step(model, own, scaler, static.copy_(batch[rank]))
        torch.cuda.current_stream().wait_stream(side)
        graph = capture(lambda: step(model, own, scaler, static))
        for batch in batches[3:]:
            static.copy_(batch[rank])
            graph.replay()
        for batch in batches:
            step(twin, other, twins_scaler, batch)
        assert scaler.get_scale() == 512
        assert_like_twin(0.02)
        """,
    )
    assert job.status == 0, job.output


@pytest.mark.parametrize("transport", ["nccl", "shm"])
def test_a_late_gpu_is_named_while_the_host_waits_for_it(on_gpus, transport):
    job = on_gpus(
        """
        total(), keep_gpu_busy(0), hvd.barrier()
        keep_gpu_busy(5 * rank)
        assert total(name="loss") == {3}
        """,
        RONDEL_TRANSPORT=transport,
        RONDEL_STALL_WARNING=2,
    )
    assert job.status == 0, job.output
    waited = f"  ranks 0-1 have waited \\d s for the GPU to finish {LOSS}"
    assert re.search(f"Rondel: {LATE}{waited}", job.output), job.output


def test_the_timeout_ends_a_job_whose_gpu_stays_busy(on_gpus):
    job = on_gpus(
        """
        total(), keep_gpu_busy(0)
        hvd.shutdown()
        os.environ["RONDEL_TIMEOUT"] = "8"
        hvd.init()
        total()
        keep_gpu_busy(40 * rank)
        print("read", total(name="loss"))
        """
    )
    assert job.status == 1, job.output
    assert re.search(f"StallError: {LATE}", job.output), job.output
    assert "read {" not in job.output


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "(?i)signal 9|killed"),
        ("torch.ones(1, device=device)[torch.tensor([5], device=device)]", "assert"),
    ],
    ids=["exception", "killed", "kernel"],
)
def test_a_rank_that_fails_ends_the_job(on_gpus, trouble, message):
    job = on_gpus(
        f"""
        total()
        if rank == 1:
            {trouble}
        print("read", total(name="loss"))
        """
    )
    assert job.status != 0, job.output
    assert re.search(message, job.output), job.output
    assert "read {" not in job.output


REPLAYS = """
tensor = torch.full((5,), rank + 1.0, device=device)
total()
graph = capture(lambda: hvd.allreduce_(tensor, op=hvd.Sum, name="loss"))
for _ in range(3):
    graph.replay()
assert set(tensor.tolist()) == {12}
"""


def test_a_job_may_end_while_its_graph_lives(on_gpus):
    job = on_gpus(REPLAYS)
    assert (job.status, job.output) == (0, ""), job.output


def test_a_replay_that_a_rank_leaves_out_is_reported(on_gpus):
    job = on_gpus(REPLAYS, "exit() if rank else graph.replay()\nprint('read', tensor.tolist())")
    assert job.status == 1, job.output
    gone = r"PeerError: rank 1 on \S+ shut down without replaying the CUDA graph that holds "
    assert re.search(gone + LOSS, job.output), job.output
    assert "read [" not in job.output
