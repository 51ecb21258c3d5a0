"""`torch.profiler` shows each call and each wait, with its bucket and bytes."""

import json
import re
import threading
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import profile, schedule

import rondel.torch as hvd

pytestmark = [pytest.mark.several_ranks, pytest.mark.gpu(None)]


def events(profiler):
    """Count the calls and the waits by name, as `key_averages()` gives them."""
    calls, waits = Counter(), Counter()
    for row in profiler.key_averages():
        if found := re.fullmatch("rondel::(wait )?(.*)", row.key):
            (waits if found[1] else calls)[re.sub(r" \(id \w+\)", "", found[2])] = row.count
    return calls, waits


def test_every_kind_of_call_has_an_event_and_a_wait(rank, size):
    ones = torch.ones(size, 2)
    for _ in range(2):  # The native path takes a call from its second time on.
        hvd.allreduce_(torch.ones(1))
    with profile() as profiler:
        assert hvd.allreduce_(torch.ones(1), op=hvd.Average) == 1
        assert hvd.allreduce_(torch.ones(1)) == 1
        hvd.synchronize(hvd.allreduce_async(torch.ones(3), name="loss"))
        hvd.grouped_allreduce([torch.ones(2), torch.ones(3)])
        for call in hvd.allgather, hvd.reducescatter, hvd.alltoall:
            call(ones)
        for call in hvd.broadcast, hvd.reduce, hvd.gather:
            call(ones, 0)
        hvd.barrier()
        if rank == 0:
            hvd.send(torch.ones(5), 1)
        elif rank == 1:
            hvd.recv(torch.ones(5), 0)
    kinds = "allgather", "reducescatter", "alltoall", "broadcast", "reduce", "gather"
    expected = [f"{kind} {8 * size} B" for kind in kinds]
    expected += "allreduce 4 B", "allreduce 4 B", "allreduce 12 B, loss", "allreduce 20 B"
    expected += ["barrier 0 B"]
    expected += [f"{kind} 20 B, from rank 0 to rank 1" for kind in ("send", "recv")][
        rank : rank + 1
    ]
    assert events(profiler) == (Counter(expected), Counter(expected))


def test_the_exported_trace_opens_whatever_a_name_holds(tmp_path, rank):
    with profile(record_shapes=True) as profiler:
        hvd.allreduce(torch.ones(3), name='a "b"\\c\né')
    profiler.export_chrome_trace(str(path := tmp_path / f"{rank}.json"))
    found = {event["name"]: event for event in json.loads(path.read_text())["traceEvents"]}
    call, wait = (found[f"rondel::{word}allreduce 12 B, a 'b'/c???"] for word in ("", "wait "))
    assert call["ts"] <= wait["ts"] and wait["dur"] <= call["dur"]
    assert call["args"]["bytes"] == wait["args"]["bytes"] == 12


def test_a_call_may_outlast_a_profiler_fail_or_come_from_another_thread(rank):
    before = hvd.allreduce_async(torch.ones(1), name="before")
    with profile() as profiler:
        assert hvd.synchronize(before) == 1
        with pytest.raises(hvd.MismatchError):
            hvd.allreduce(torch.ones(1 + rank), name="unlike")
        results = []
        thread = threading.Thread(target=lambda: results.append(hvd.allreduce(torch.ones(1))))
        thread.start()
        thread.join()
        after = hvd.allreduce_async(torch.ones(1), name="after")
    with profile() as second:
        assert hvd.synchronize(after) == 1 and results == [1]
    unlike = f"allreduce {4 + 4 * rank} B, unlike"
    assert events(profiler) == (
        {unlike: 1, "allreduce 4 B, after": 1},
        {unlike: 1, "allreduce 4 B, before": 1},
    )
    assert events(second) == ({}, {"allreduce 4 B, after": 1})


def test_a_call_on_a_thread_of_autograd_shows():
    threads = []

    class Nested(torch.autograd.Function):
        """On the CPU, autograd takes a thread of its own for passes that are nested deeply."""

        @staticmethod
        def forward(ctx, value, depth):
            ctx.depth = depth
            return value.clone()

        @staticmethod
        def backward(ctx, gradient):
            if ctx.depth:
                with torch.enable_grad():
                    Nested.apply(torch.ones((), requires_grad=True), ctx.depth - 1).backward()
            else:
                threads.append(threading.get_ident())
                hvd.allreduce(gradient, name="deep")
            return gradient, None

    with profile() as profiler:
        Nested.apply(torch.ones((), requires_grad=True), 70).backward()
    assert threads != [threading.get_ident()]
    assert events(profiler) == ({"allreduce 4 B, deep": 1},) * 2


def two_steps_of_five(model, optimizer):
    plan = schedule(wait=1, warmup=1, active=2, repeat=1)
    with profile(schedule=plan) as profiler:
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.ones(2, 64)).mean().backward()
            optimizer.step()
            profiler.step()
    optimizer.state_dict()
    return events(profiler)


def layers():
    return nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(2)))


BUCKETS = [f"allreduce 16384 B, bucket {number} of optimizer N" for number in (1, 2)]
OPTIONS = {
    "plain": ({}, BUCKETS),
    "sharded": (
        {"shard": 2},
        [
            *(bucket.replace("allreduce", "reducescatter") for bucket in BUCKETS),
            "allgather 32768 B, weights of optimizer N",
        ],
    ),
    "int8": (
        {"compression": hvd.Compression.int8},
        ["allgather [0-9]+ B, bucket 2 of optimizer N.*"],
    ),
    "overlap_forward": ({"overlap_forward": True}, BUCKETS),
    "local_sgd": (
        {"averaging": hvd.Averaging.local_sgd(1)},
        ["allreduce 32768 B, weights of optimizer N"],
    ),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_an_optimizers_calls_show_in_the_steps_of_a_schedule(name):
    options, patterns = OPTIONS[name]
    model = layers()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    sizes = {} if "averaging" in options else {"bucket_bytes": 16384}
    found = two_steps_of_five(model, hvd.distribute(model, optimizer, **sizes, **options))
    for counts in found:
        for pattern in patterns:
            matches = re.compile(pattern.replace("N", "[0-9]+")).fullmatch
            assert [count for key, count in counts.items() if matches(key)] == [2], counts


def test_the_back_ends_calls_show(rank, request):
    if not dist.is_initialized():
        hvd.init_process_group()
        request.addfinalizer(dist.destroy_process_group)
    model = nn.parallel.DistributedDataParallel(layers())
    calls, waits = two_steps_of_five(model, torch.optim.SGD(model.parameters(), lr=0.01))
    assert calls == waits == {"allreduce 32768 B": 2}

    dist.all_reduce(torch.ones(1))
    with profile() as profiler:
        dist.all_reduce(torch.ones(1))
        work = dist.all_reduce(torch.ones(2), async_op=True)
        assert work.wait() and work.wait()
        dist.scatter(torch.ones(3), None if rank else [torch.ones(3)] * hvd.size())
        if rank == 0:
            dist.send(torch.ones(4), 1)
        elif rank == 1:
            assert dist.recv(torch.ones(4)) == 0
    expected = ["allreduce 4 B", "allreduce 8 B", f"scatter {12 * (1 if rank else hvd.size())} B"]
    expected += [
        "send 16 B, from rank 0 to rank 1 in torch's default group",
        "recv 16 B, from any rank to rank 1 in torch's default group",
    ][rank : rank + 1]
    assert events(profiler) == (Counter(expected), Counter(expected))
