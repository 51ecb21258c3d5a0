"""Summation servers: spare processes that only add."""

import pytest
from harness import shell

SUMS = """
    import numpy as np, rondel
    from rondel._runtime import world

    rondel.init()
    rank, size = rondel.rank(), rondel.size()

    def of(who, length, dtype):
        return np.random.default_rng([who, length]).integers(-40, 40, length).astype(dtype)

    def sent():
        return world.current().engine.statistics()["network_bytes"]

    for length in 0, 1, 70, 100_003:
        for dtype in np.float32, np.float16, np.int64:
            everyone = np.array([of(who, length, dtype) for who in range(size)], np.float64)
            for op, reference in (rondel.Sum, np.sum), (rondel.Average, np.mean), (rondel.Max, np.max):
                found = rondel.allreduce(of(rank, length, dtype), op=op, algorithm="servers")
                expected = reference(everyone, axis=0).astype(dtype)
                np.testing.assert_allclose(found, expected, atol=0.04 * (dtype != np.int64))
                assert len(set(rondel.allgather_object(found.tobytes()))) == 1
    pair = rondel.add_process_set([0, size - 1])
    if pair.included():
        assert rondel.allreduce(np.full(9999, rank), op=rondel.Sum, process_set=pair, algorithm="servers")[0] == size - 1
    before = sent()
    rondel.allreduce_(np.ones(1 << 20, np.float32))
    print(size, round((sent() - before) / (4 << 20), 1), rondel.describe().split(", ")[0].split(": ")[1])
"""  # noqa: E501


@pytest.mark.parametrize(
    "mpi", ["openmpi", shell.OWN, pytest.param("mpich", marks=pytest.mark.thorough)]
)
def test_each_rank_sends_its_data_once(tmp_path, mpi):
    script = "rondel run -np 3 -H h1,h2,h3 --servers h4:2,h5 python sums.py"
    job = shell.run(script, tmp_path, mpi, hosts=5, files={"sums.py": SUMS}, timeout=120)
    assert job.status == 0, job.output
    line = "3 1.0 3 ranks on 3 hosts with 3 summation servers"
    assert shell.said(job) == {rank: [line] for rank in range(3)}


@pytest.mark.thorough
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_few_servers_for_unequal_hosts(tmp_path, transport):
    script = "rondel run -np 5 -H h1:2,h2:2,h3 --servers h4 python sums.py"
    options = {"files": {"sums.py": SUMS}, "env": {"RONDEL_TRANSPORT": transport}}
    job = shell.run(script, tmp_path, hosts=4, timeout=120, **options)
    assert job.status == 0 and len(shell.said(job)) == 5, job.output


TRAINING = """
    import torch, rondel.torch as hvd

    def train(distributed):
        torch.manual_seed(0)
        model, inputs = torch.nn.Linear(200, 200).double(), torch.randn(4, 6, 200).double()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if distributed:
            hvd.distribute(model, optimizer, algorithm="servers")
        for batch in inputs:
            optimizer.zero_grad()
            model(batch.chunk(2)[hvd.rank()] if distributed else batch).square().mean().backward()
            optimizer.step()
        return model.weight

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=1e-12)
    print("trained on", hvd.size())
    hvd.shutdown()
    try:
        hvd.init()
    except hvd.RondelError as error:
        print(error)
"""


@pytest.mark.parametrize("mpi", ["torchrun", pytest.param("mpich", marks=pytest.mark.thorough)])
def test_another_launchers_last_process_serves_a_training(program, mpi):
    job = program(TRAINING, ranks=3, mpi=mpi, env={"RONDEL_SERVERS": "1"})
    assert job.status == 0, job.output
    assert job.output.count("trained on 2") == job.output.count("cannot follow shutdown()") == 2


LOSS = """
    import os, pathlib, signal, numpy as np, rondel
    if os.environ["RANK"] == "{victim}":
        pathlib.Path("{file}").write_text(str(os.getpid()))
    rondel.init()
    rondel.allreduce(np.ones(50_000), algorithm="servers")
    if rondel.rank() == 0:
        os.kill(int(pathlib.Path("{file}").read_text()), signal.SIGKILL)
    while True:
        rondel.allreduce(np.ones(50_000), algorithm="servers")
"""


@pytest.mark.thorough
@pytest.mark.parametrize("mpi", ["openmpi", "hand"])
@pytest.mark.parametrize("victim", [1, 2], ids=["rank", "server"])
def test_a_loss_ends_ranks_and_servers(tmp_path, program, mpi, victim):
    source, variables = LOSS.format(victim=victim, file=tmp_path / "pid"), {"RONDEL_SERVERS": "1"}
    if mpi == "hand":
        job = program(source, ranks=3, mpi=mpi, env=variables)
    else:
        job = shell.run(
            "rondel run -np 3 python a.py", tmp_path, env=variables, files={"a.py": source}
        )
    assert job.status != 0 and f"rank {victim}" in job.output, job.output


REFUSED = {
    "rondel run -np 2 -H a,b --servers b": "b has ranks, so it is no spare host",
    "rondel run -np 1 --servers b": "a job of at least 2 ranks",
    "rondel run -np 2 --min-np 1 -H a,b --servers c": "elastic job cannot have --servers",
    "RONDEL_SERVERS=1 rondel run -np 2": "after at least 2 ranks",
    "RONDEL_SERVERS=a,b": "must be their number",
    "RONDEL_ALGORITHM=servers": "RONDEL_SERVERS names none",
}


@pytest.mark.parametrize(("start", "reason"), REFUSED.items(), ids=range(len(REFUSED)))
def test_what_cannot_work_is_refused(tmp_path, start, reason):
    job = shell.run(f"{start} python -c 'import rondel; rondel.init()'", tmp_path)
    assert job.status != 0 and reason in job.output, job.output
