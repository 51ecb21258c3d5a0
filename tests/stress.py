"""Random collectives from several threads, in random orders, on overlapping process sets.

    mpirun -n 5 python tests/stress.py SECONDS [SEED]

All ranks draw the same plan for each round, and each draws its own order and delays. Values are
small integers, so every result is checked exactly. Some calls have a fault planted in them.
"""

import itertools
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

import rondel
from rondel._collectives import handles

THREADS = 3
KINDS = ["allreduce", "grouped", "broadcast", "allgather", "reducescatter", "alltoall"]
KINDS += ["reduce", "gather", "scatter"]
MESSAGES = ["send", "send to any"]
FAULTS = [None] * 12 + ["shape", "dtype", "bad argument", "dropped handle"]
DTYPES = np.float16, np.float32, np.float64, np.int8, np.int64


class Call(NamedTuple):
    name: str
    seed: int
    members: rondel.ProcessSet
    kind: str
    rows: int
    dtype: type
    op: int
    algorithm: str
    fault: str | None
    chosen: int  # a place in the set: the root, the sender, or the one with the fault


def plan(draw, sets, thread, turn):
    for index in range(draw.randrange(1, 10)):
        members = draw.choice(sets)
        yield Call(
            f"{turn}.{thread}.{index}",
            draw.randrange(2**32),
            members,
            draw.choice(KINDS + MESSAGES * (members.size() > 1)),
            draw.choice([0, 1, 3, 300, 5000, 70_001]),
            draw.choice(DTYPES),
            draw.choice([rondel.Sum, rondel.Min, rondel.Max]),
            draw.choice(["auto", "ring", "tree", "doubling", "direct", "hierarchical", "vendor"]),
            draw.choice(FAULTS) if members.size() > 1 else None,
            draw.randrange(members.size()),
        )


def data(call, place):
    rows = call.rows + place * (call.kind in ("allgather", "alltoall", "gather"))
    return np.random.default_rng([call.seed, place]).integers(-3, 4, (rows, 2)).astype(call.dtype)


def start(call):
    """Returns the handle and the result that it must give, or None if this rank has no part."""
    members, options = call.members, {"name": call.name, "process_set": call.members}
    place, size = members.rank(), members.size()
    inputs = [data(call, other) for other in range(size)]
    own, root = inputs[place].copy(), members.ranks[call.chosen]
    if place == call.chosen and call.fault == "shape":
        own = np.hstack([own, own])
    elif place == call.chosen and call.fault == "dtype":
        own = own.astype(np.int32)
    elif place == call.chosen and call.fault == "bad argument":
        try:
            rondel.allreduce_async(own, op=17, **options)
        except ValueError:
            pass
        else:
            raise AssertionError("op=17 was accepted")

    def reduced(op):
        return {rondel.Sum: np.sum, rondel.Min: np.min, rondel.Max: np.max}[op](inputs, 0)

    if call.kind == "allreduce":
        handle = rondel.allreduce_async_(own, op=call.op, algorithm=call.algorithm, **options)
        return handle, reduced(call.op)
    if call.kind == "grouped":
        return rondel.grouped_allreduce_async([own, own], op=call.op, **options), reduced(call.op)
    if call.kind == "broadcast":
        return rondel.broadcast_async(own, root, **options), inputs[call.chosen]
    if call.kind == "allgather":
        return rondel.allgather_async(own, **options), np.concatenate(inputs)
    if call.kind == "reducescatter":
        handle = rondel.reducescatter_async(own, op=call.op, **options)
        return handle, np.array_split(reduced(call.op), size)[place]
    if call.kind == "alltoall":
        handle = rondel.alltoall_async(own, list(map(len, np.array_split(own, size))), **options)
        return handle, np.concatenate([np.array_split(rows, size)[place] for rows in inputs])
    if call.kind == "reduce":
        handle = rondel.reduce_async(own, root, op=call.op, **options)
        return handle, reduced(call.op) if place == call.chosen else np.empty(0)
    if call.kind == "gather":
        whole = np.concatenate(inputs)
        return rondel.gather_async(own, root, **options), whole[
            : len(whole) * (place == call.chosen)
        ]
    if call.kind == "scatter":
        handle = rondel.scatter_async(own, root, **options)
        return handle, np.array_split(inputs[call.chosen], size)[place]
    receiver = members.ranks[call.chosen - 1]
    if place == call.chosen:
        return rondel.send_async(own, receiver, **options), None
    if rondel.rank() == receiver and call.kind == "send to any":
        handles.then(handle := rondel.recv_any_async(own, **options), {root: own}.__getitem__)
        return handle, inputs[call.chosen]
    if rondel.rank() == receiver:
        return rondel.recv_async(own, root, **options), inputs[call.chosen]
    return None


def finish(call, handle, expected, draw):
    if call.fault == "dropped handle" and call.members.rank() == call.chosen:
        return
    while draw.random() < 0.7 and not rondel.poll(handle):
        time.sleep(1e-4)
    try:
        result = rondel.synchronize(handle)
    except rondel.MismatchError as error:
        assert call.fault in ("shape", "dtype") and call.name in str(error), (call, error)
        return
    assert call.fault not in ("shape", "dtype"), f"no error for {call}"
    result = result[0] if isinstance(result, tuple) else result
    assert result is expected or (
        result.dtype == call.dtype and np.array_equal(result, expected)
    ), call


def work(calls, draw):
    own = [call for call in calls if call.members.included()]
    draw.shuffle(own)
    started = []
    for call in own:
        time.sleep(draw.choice([0] * 8 + [1e-4, 1e-3, 2e-2]))
        if pair := start(call):
            started.append((call, *pair))
    draw.shuffle(started)
    for call, handle, expected in started:
        finish(call, handle, expected, draw)
    return len(started)


def main(seconds, seed):
    deadline, checked, sets = time.monotonic() + seconds, 0, []
    rondel.init()
    rank, size = rondel.rank(), rondel.size()
    for turn in itertools.count():
        draw = random.Random(f"{seed} {turn}")
        if turn % 40 == 39:
            rondel.shutdown()
            rondel.init()
            sets = []
        if len(sets) > 3:
            rondel.remove_process_set(sets.pop(draw.randrange(len(sets))))
        ranks = sorted(draw.sample(range(size), draw.randrange(1, size)))
        if ranks not in [known.ranks for known in sets]:
            sets.append(rondel.add_process_set(ranks))
        usable = [*sets, rondel.global_process_set]
        plans = [list(plan(draw, usable, thread, turn)) for thread in range(THREADS)]
        draws = [random.Random(f"{seed} {turn} {thread} {rank}") for thread in range(THREADS)]
        pool = ThreadPoolExecutor(THREADS)
        checked += sum(pool.map(work, plans, draws))
        pool.shutdown()

        extra = [draw.randrange(3) for _ in range(size)]
        for index in range(extra[rank]):
            assert rondel.allreduce(np.ones(1), op=rondel.Sum) == sum(n > index for n in extra)
        assert extra[rondel.join()] == max(extra)
        if rondel.allreduce(np.array(time.monotonic() > deadline), op=rondel.Max):
            break
    total = rondel.allreduce(np.array(checked), op=rondel.Sum)
    if rank == 0:
        print(f"{total} results were right, in {turn + 1} rounds")


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0)
