"""A sharded `state_dict()` that only rank 0 calls, whatever the other ranks do meanwhile."""

import pytest

START = """
    import datetime, time
    import torch, torch.distributed as dist
    from torch.distributed import barrier
    import rondel.torch as hvd

    hvd.init_process_group({backend!r})
    model = torch.nn.Linear(3, 3)
    optimizer = hvd.distribute(model, torch.optim.Adam(model.parameters()), shard=True)

    def step():
        model(torch.randn(2, 3)).sum().backward()
        optimizer.step()

    step()
"""


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("backend", "others", "error"),
    [
        ("gloo", "barrier()", "MismatchError"),
        thorough("rondel", "barrier()", "MismatchError"),
        thorough("rondel", "step()", "MismatchError"),
        thorough("rondel", "pass", "PeerError"),
    ],
)
def test_the_job_ends_with_an_error_that_names_the_call(program, backend, others, error):
    rest = f"""
    if hvd.rank() == 0:
        optimizer.state_dict()
    {others}
    """
    job = program(START.format(backend=backend) + rest)
    assert job.status != 0 and error in job.output, job.output
    assert "state_dict() of sharded optimizer 1, which every rank must call" in job.output


@pytest.mark.thorough
def test_barriers_over_gloo_work_as_before(program):
    rest = """
    first, both = dist.new_group([0]), dist.new_group([0, 1], timeout=datetime.timedelta(seconds=5))
    for _ in range(3):
        barrier(async_op=True).wait() if hvd.rank() == 0 else barrier()
        barrier(both)
        if hvd.rank() == 0:
            barrier(first)
    time.sleep(3 * hvd.rank())  # A late rank is no deadlock.
    assert len(optimizer.state_dict()["state"]) == 2
    print("saved", flush=True)
    barrier()
    time.sleep(100 * hvd.rank())
    barrier(both)
    """
    job = program(START.format(backend="gloo") + rest)
    assert job.output.count("saved") == 2, job.output
    assert job.status != 0 and "barrier() number 4 of group" in job.output, job.output
