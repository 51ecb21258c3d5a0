"""`rondel bench targets`: how it times on a device, and what it makes of a figure."""

import json
from types import SimpleNamespace

import pytest
import standin
import torch

from rondel.bench import timing
from rondel.bench.device import Device
from rondel.bench.gpu.judging import GPU_STEP, HOST_CALL, HOST_STEP, KERNEL, Conditions, judge
from rondel.bench.training import workloads

REHEARSE = standin.TESTS / "standin/rehearse.py"
TARGETS = ["bench", "targets", "--device", "cuda", "--tiny", "-n", "1", "-w", "0"]


@pytest.mark.parametrize(
    ("target", "ratio", "conditions", "verdict"),
    [
        (HOST_STEP, 1.0, Conditions(2), "met"),
        (HOST_STEP, 1.01, Conditions(2), "missed"),
        (HOST_STEP, float("nan"), Conditions(2), "missed"),
        (HOST_CALL, 0.5, Conditions(1), "not measurable"),
        (HOST_CALL, 1.5, Conditions(1), "missed"),
        (KERNEL, 0.9, Conditions(1), "met"),
        (KERNEL, 0.89, Conditions(1), "missed"),
        (KERNEL, 1.0, Conditions(2, is_shared=True), "not measurable"),
        (GPU_STEP, 2.0, Conditions(2, is_shared=True), "not measurable"),
        (GPU_STEP, 0.5, Conditions(2, is_gpu=False), "not measurable"),
        (GPU_STEP, 0.5, Conditions(2, is_tiny=True), "not measurable"),
        (GPU_STEP, 0.5, Conditions(2, was_busy=False), "not measurable"),
        (GPU_STEP, 0.5, Conditions(2, is_right=False), "not measurable"),
    ],
)
def test_a_figure_meets_its_target_only_where_it_means_something(
    target, ratio, conditions, verdict
):
    assert judge(target, ratio, conditions)[0] == verdict


@pytest.mark.parametrize(
    ("launches", "kernel", "was_busy"),
    [(10, 0.001, True), (100, 0.02, True), (100, 0.001, False)],
    ids=["queued_ahead", "overflows_but_is_slower", "overflows_and_catches_up"],
)
def test_device_time_leaves_the_host_out_or_says_so(monkeypatch, launches, kernel, was_busy):
    """The GPU is a model, with a queue of 20 entries. A launch takes its host 10 ms."""
    now, ends = [0.0], [0.0] * 20

    def enqueue(seconds):
        now[0] = max(now[0], ends[-20])
        ends.append(max(now[0], ends[-1]) + seconds)
        return ends[-1]

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.time = enqueue(0)

        def query(self):
            return self.time <= now[0]

        def elapsed_time(self, end):
            assert end.query()
            return 1e3 * (end.time - self.time)

    def turn():
        for _ in range(launches):
            now[0] += 0.01
            enqueue(kernel)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: enqueue(cycles / 2e9))
    monkeypatch.setattr(Device, "wait", lambda _: now.__setitem__(0, max(now[0], ends[-1])))
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    comm = SimpleNamespace(Barrier=lambda: None, allgather=lambda mine: [mine])
    job = SimpleNamespace(comm=comm, device=Device(torch.device("cuda"), "nccl"))

    seconds, found = timing.time_on_device(job, {"turn": turn}, iters=3, warmup=1)

    assert found == was_busy
    assert (seconds["turn"] == pytest.approx(launches * kernel)) == was_busy


def test_gpt2_has_its_stated_size_and_refuses_a_sequence_that_is_too_long():
    with torch.device("meta"):
        counts = [parameter.numel() for parameter in workloads.gpt2(1, 8).model.parameters()]
    assert (len(counts), sum(counts)) == (148, 124_439_808)
    with pytest.raises(ValueError, match="1 to 1024 tokens, got length=1025"):
        workloads.gpt2(1, 1025)


@pytest.mark.thorough
def test_every_figure_is_journaled_with_its_card(launch, tmp_path):
    flags = ["--parts", "kernel,call,many", "--journal", tmp_path / "journal"]
    job = launch([REHEARSE, "-m", "rondel.cli", *TARGETS, *flags])
    assert job.status == 0, job.output
    rows = list(map(json.loads, (tmp_path / "journal").read_text().splitlines()))
    assert [row["verdict"] for row in rows] == ["not run"] * 6 + ["not measurable"] * 6
    for row in rows[6:]:
        assert (row["card"], row["ratio"]) == ("stand-in", row["rondel"] / row["peer"])
        assert "meaningless for speed" in row["reason"]


@pytest.mark.thorough
def test_a_crash_beside_torch_distributed_shows_its_traceback(program):
    job = program(
        """
        from rondel.bench.job import BenchJob

        BenchJob().start_torch_distributed()
        raise KeyError(6 * 7)
        """
    )
    assert job.status == 1, job.output
    assert "KeyError: 42" in job.output


@pytest.mark.thorough
def test_a_contender_that_skips_its_work_fails_the_benchmark(launch, tmp_path):
    (tmp_path / "sabotaged.py").write_text(
        "import sys, rondel.cli, rondel.torch as hvd\n"
        "hvd.allreduce_ = rondel._core.run_kernel = lambda *given, **options: None\n"
        "hvd.distribute = lambda _, plain, shard: setattr(plain, 'close', str) or plain\n"
        "sys.exit(rondel.cli.main())\n"
    )
    job = launch([REHEARSE, tmp_path / "sabotaged.py", *TARGETS, "--parts", "call,many,kernel"])
    assert job.status == 1, job.output
    assert "error: wrong results in 1 KiB, many, 16 KiB of float32" in job.output
