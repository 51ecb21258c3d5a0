"""The pool from which torch's large CPU tensors come while a distributed optimizer is open."""

import pytest

START = """
    import gc, os, random, threading, torch
    import rondel.torch as hvd
    from rondel._core import host_pool_bytes

    MIB = 1 << 20

    def shard(stage=2):
        model = torch.nn.Linear(4, 4)
        return hvd.distribute(model, torch.optim.SGD(model.parameters(), lr=0.1), shard=stage)

    def block(size, value=0):
        return torch.full((size,), value, dtype=torch.uint8)

    def is_pooled():
        before, tensor = host_pool_bytes()[0], block(MIB)
        return host_pool_bytes()[0] - before == tensor.nbytes
"""

LIFE = """
    assert not is_pooled()
    for stage in 0, 1, 2, 3:
        first, second = shard(stage), shard(stage)
        kept = block(MIB, 7)
        first.close()
        assert is_pooled()
        second.close()
        assert not is_pooled() and host_pool_bytes() == (MIB, MIB) and kept.eq(7).all()
        del kept
        assert host_pool_bytes() == (0, 0)
    shard()
    gc.collect()
    assert not is_pooled()

    optimizer = shard()
    block(64 * MIB)
    assert host_pool_bytes() == (0, 64 * MIB)
    for _ in range(24):
        optimizer.step()
    assert host_pool_bytes() == (0, 0)
    try:
        block(1 << 47)
    except RuntimeError as error:
        print("refused:", error)
"""

CHURN = """
    def churn(seed, sizes):
        draw, held = random.Random(seed), {}
        for _ in range(600):
            slot, size = draw.randrange(16), int(2 ** draw.uniform(15, 21))
            assert slot not in held or held.pop(slot).numpy().min() == seed * 16 + slot
            held[slot] = block(size, seed * 16 + slot)
            sizes.append(host_pool_bytes())
        assert all(t.numpy().max() == seed * 16 + slot for slot, t in held.items())
        return seed

    optimizer, sizes = shard(), []
    churn(0, sizes)
    used, mapped = map(max, zip(*sizes))
    assert 4 * MIB < used <= mapped <= used * 33 / 32

    from concurrent.futures import ThreadPoolExecutor
    inherited = block(MIB, 5)
    with ThreadPoolExecutor() as threads:
        results = [threads.submit(churn, seed, []) for seed in (1, 2, 3)]
        for _ in range(10):
            if not (child := os.fork()):
                is_right = inherited.numpy().min() == 5
                del inherited
                os._exit(0 if is_right and not is_pooled() else 1)
            assert os.waitpid(child, 0)[1] == 0
    assert [result.result() for result in results] == [1, 2, 3]
    assert host_pool_bytes()[0] == inherited.nbytes
"""


def test_the_pool_lasts_as_long_as_an_optimizer_and_gives_back_what_steps_do_not_need(program):
    job = program(START + LIFE)
    assert job.status == 0, job.output
    assert "can't allocate memory" in job.output


def test_blocks_keep_their_values_across_threads_and_forks_near_the_peak_of_use(program):
    job = program(START + CHURN)
    assert job.status == 0, job.output


@pytest.mark.thorough
def test_a_variable_turns_the_pool_off(program):
    source = START + "    optimizer = shard()\n    print('pooled:', is_pooled())"
    job = program(source, env={"RONDEL_HOST_POOL": "off"})
    assert job.status == 0 and "pooled: False" in job.output, job.output
