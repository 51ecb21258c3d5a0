"""`rondel tune`, the jobs that follow its file, and hosts with many cores."""

import json

import pytest
from harness import shell

from rondel._storage import tuning
from rondel._storage.tuning import Layout, Link, Tuning

FOLLOWS = """
    import sys, zlib, numpy as np, rondel
    from rondel._runtime import world

    rondel.init()
    for length in 5_000, 500_000:
        before = world.current().engine.statistics()
        found = rondel.allreduce(np.random.default_rng(rondel.rank()).random(length, np.float32))
        after = world.current().engine.statistics()
        print(*(name for name in rondel._core.allreduce_algorithms() if after[name] > before[name]))
    print(zlib.crc32(found), "(tuned)" in rondel.describe())
    if sys.argv[1:]:
        import torch, rondel.torch as hvd
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(12)))
        print(hvd.distribute(model, torch.optim.SGD(model.parameters(), 1)).describe().split(", ")[0])
"""  # noqa: E501
FILES = {"follows.py": FOLLOWS}


def test_auto_and_the_buckets_follow_the_file(tmp_path):
    layout, winners = Layout([3], 0, "shared memory"), [(0, "ring"), (1 << 20, "tree")]
    text = Tuning(layout, Link(1e-6, 5e9), None, winners, 4 << 20).text()
    script = """
        rondel run -np 3 --tuning "a b.json" python follows.py torch
        ! rondel run -np 2 --tuning "a b.json" python follows.py
    """
    job = shell.run(script, tmp_path, files=FILES | {"a b.json": text})
    assert job.status == 0, job.output
    first, *others = shell.said(job).values()
    assert first[:2] == ["ring", "tree"] and first[2].endswith("True") and others == [first] * 2
    assert first[3] == "12 gradients (12.6 MB) in 3 buckets"
    assert "made for 1 host with 3 ranks, over shared memory, but this job has 1 host" in job.output


@pytest.mark.thorough
@pytest.mark.parametrize("mpi", ["openmpi", shell.OWN])
def test_a_cluster_is_measured_and_its_file_gives_the_same_bits(tmp_path, mpi):
    script = """
        RONDEL_TUNING=stale rondel tune -np 3 -H h1:2,h2
        for job in 1 2; do rondel run -np 3 -H h1:2,h2 --tuning rondel-tuning.json python follows.py
        done
    """
    job = shell.run(script, tmp_path, mpi, hosts=2, files=FILES, timeout=120)
    assert job.status == 0 and "Measuring 100%" in job.output, job.output
    found = tuning.parse((tmp_path / "rondel-tuning.json").read_bytes())
    assert found.layout.ranks_on_hosts == [2, 1] and found.within_hosts and found.between_hosts
    lines = shell.said(job)[0]
    assert lines[:3] == lines[3:]
    assert lines[1] == [name for least, name in found.allreduce if least <= 2_000_000][-1]


def test_autotune_measures_at_the_start_and_its_log_repeats_the_job(tmp_path):
    script = """
        rondel run -np 3 --autotune --autotune-log-file log python follows.py
        RONDEL_TUNING=log rondel run -np 3 python follows.py
    """
    job = shell.run(script, tmp_path, files=FILES)
    assert job.status == 0 and "no effect" not in job.output, job.output
    lines = shell.said(job)[0]
    assert lines[:3] == lines[3:] and lines[2].endswith("True")
    assert json.loads((tmp_path / "log").read_text())["version"] == tuning.VERSION


def test_a_file_that_cannot_be_written_is_refused_before_measuring(tmp_path):
    job = shell.run("rondel tune -np 2 -o missing/file", tmp_path)
    assert job.status == 1 and "cannot write missing/file: No such file" in job.output


MANY_CORES = """
    import dataclasses, os, time, numpy as np, rondel
    from pathlib import Path
    from rondel._bootstrap import topology
    from rondel._runtime import world

    # The first rank poses as one on another memory node, and each as one with three cores.
    place = dataclasses.replace(topology.Place.here(), node=int(os.environ["RANK"] == "0"))
    topology.Place.here, topology.threads_of = lambda: place, lambda *_: 3
    rondel.init()
    rank, size, length = rondel.rank(), rondel.size(), 1_500_001
    everyone = [np.random.default_rng(r).integers(99, size=length).astype("f4") for r in range(size)]
    shared, total, start = rondel.empty(length, "f4"), np.sum(everyone, axis=0), time.monotonic()
    while True:
        for own in shared, np.empty(length, "f4"):
            own[:] = everyone[rank]
            assert (rondel.allgather(own) == np.concatenate(everyone)).all()
            pieces = rondel.grouped_allreduce(np.split(own, [7, 70_001]), op=rondel.Sum, prescale_factor=2)
            assert (np.concatenate(pieces) == 2 * total).all()
            assert (rondel.allreduce_(own, op=rondel.Sum) == total).all()
        helped = sum(rondel.allgather_object(world.current().engine.statistics()["parts_helped"]))
        if helped or rondel.broadcast_object(time.monotonic() - start > 30):
            break
    policies = Path("/proc/self/numa_maps")
    placed = rank or not policies.exists() or "prefer:0 file=/memfd:rondel" in policies.read_text()
    print("helped", helped > 0, "placed", bool(placed))
"""  # noqa: E501


def test_helper_threads_and_far_cells_change_no_result(tmp_path):
    job = shell.run("rondel run -np 3 python a.py", tmp_path, files={"a.py": MANY_CORES})
    assert job.status == 0, job.output
    assert shell.said(job) == {rank: ["helped True placed True"] for rank in range(3)}
