"""One Chrome trace for all ranks."""

import json
import random
import textwrap
from collections import defaultdict

import pytest

from rondel._timeline import clocks

START = """
import os, time
import numpy as np
import rondel
"""


def read(path):
    """By rank and name, the spans of a trace, which must nest on each row as Perfetto demands."""
    events, rows, spans = json.loads(path.read_text()), defaultdict(list), defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            rows[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
        spans[event["pid"], event["name"]].append(event)
    for row in rows.values():
        for start, end in row:
            assert 0 <= start <= end
            assert not any(start < other < end < until for other, until in row)
    return spans


def run(program, source, **options):
    job = program(START + textwrap.dedent(source), **options)
    assert job.status == 0, job.output
    assert "Warning" not in job.output
    return job


@pytest.mark.parametrize("mpi", ["openmpi", "store"])
@pytest.mark.parametrize("hosts", [None, ["h1", "h2", "h2"]], ids=["one_host", "two_hosts"])
def test_every_rank_is_in_one_file_on_one_clock(program, tmp_path, hosts, mpi):
    run(
        program,
        """
        # Each rank's time of day is off by hours.
        rank = int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
        true_time, shift = time.time_ns, rank * 10**13
        time.time_ns = lambda: true_time() + shift
        rondel.init()
        for step in range(4):
            time.sleep(0.1 * (rondel.rank() == 1))
            names = ['"</script>\\n', "b"]
            for handle in [rondel.allreduce_async(np.ones(9000), name=name) for name in names]:
                rondel.synchronize(handle)
            rondel.barrier()
        """,
        ranks=3,
        hosts=hosts,
        mpi=mpi,
        env={"RONDEL_TIMELINE": "trace.json"},
    )
    spans = read(tmp_path / "trace.json")
    for step in range(4):
        calls = [spans[rank, 'allreduce."</script>\n'][step] for rank in range(3)]
        assert calls[0]["args"]["bytes"] == 72_000
        assert "program.py:" in calls[0]["args"]["line"]
        assert max(c["ts"] for c in calls) <= min(c["ts"] + c["dur"] for c in calls) + 1
    for rank in range(3):
        assert len(spans[rank, "NEGOTIATE_ALLREDUCE"]) == len(spans[rank, "ALLREDUCE"]) == 8
        assert spans[rank, "process_name"][0]["args"]["name"].startswith(f"rank {rank} on ")
        assert not spans[rank, "CYCLE_START"]


def test_a_labels_fields_reach_the_trace_even_from_a_rank_that_has_joined(program, tmp_path):
    run(
        program,
        """
        from rondel._collectives.labels import Label

        class Name(str):
            pass

        rondel.init()
        rondel.allreduce(np.ones(1), name=Name("plain"))
        label = Label("first", role="gradients", optimizer=2, bucket=3)
        if rondel.rank() == 0:
            rondel.grouped_allreduce([np.ones(1), np.ones(1, np.float32)], name=label)
        rondel.join()
        """,
        ranks=2,
        env={"RONDEL_TIMELINE": "trace.json"},
    )
    spans = read(tmp_path / "trace.json")
    for rank in range(2):
        for part, name in enumerate(["first", "first, part 2"]):
            [span] = spans[rank, f"allreduce.{name}"]
            fields = [span["args"][key] for key in ("role", "optimizer", "bucket", "part")]
            assert fields == ["gradients", 2, 3, part]
        assert "role" not in spans[rank, "allreduce.plain"][0]["args"]


def test_traces_start_and_stop_on_all_ranks_or_on_the_first_alone(program, tmp_path):
    run(
        program,
        """
        import json
        rondel.init()
        first = rondel.rank() == 0
        for name, others_start, others_stop in ("a", 1, 1), ("b", 1, 1), ("c", 0, 0), ("d", 1, 0):
            if first or others_start:
                for _ in range(2):
                    rondel.start_timeline(f"{name}.json", mark_cycles=name == "a")
            rondel.allreduce(np.ones(3), name=name)
            if first or others_stop:
                rondel.stop_timeline()
            if first:
                os.rename(f"{name}.json", f"{name}.done")
                with open(f"{name}.done") as file:
                    assert f"allreduce.{name}" in str(json.load(file))
        rondel.allreduce(np.ones(3), name="untraced")
        """,
        env={"HOROVOD_TIMELINE": "DYNAMIC"},
    )
    for name, ranks in ("a", [0, 1]), ("b", [0, 1]), ("c", [0]), ("d", [0, 1]):
        spans = read(tmp_path / f"{name}.done")
        calls = {key for key in spans if key[1].startswith("allreduce.")}
        assert calls == {(rank, f"allreduce.{name}") for rank in ranks}
        assert ((0, "CYCLE_START") in spans) == (name == "a")
        assert "start_time_since_epoch_in_micros" in str(spans)
    assert not (tmp_path / "DYNAMIC").exists()


def test_the_calls_of_a_private_group_align_the_clocks(program, tmp_path):
    run(
        program,
        """
        from rondel._runtime.process_sets import PrivateSet

        true_time, shift = time.time_ns, int(os.environ["OMPI_COMM_WORLD_RANK"]) * 10**13
        time.time_ns = lambda: true_time() + shift
        rondel.init()
        members = PrivateSet([0, 1], "torch's default group", 30)
        rondel.allreduce(np.ones(1), process_set=members)
        rondel.start_timeline("trace.json")
        for _ in range(4):
            time.sleep(0.1)
            rondel.allreduce(np.ones(1), name="loss", process_set=members)
        rondel.stop_timeline()
        """,
        ranks=2,
        mpi="openmpi",
    )
    spans = read(tmp_path / "trace.json")
    calls = spans[0, "allreduce.loss"][-1], spans[1, "allreduce.loss"][-1]
    assert max(c["ts"] for c in calls) <= min(c["ts"] + c["dur"] for c in calls) + 1


def test_a_job_that_is_killed_leaves_a_trace_that_opens(program, tmp_path):
    source = """
    rondel.init()
    rondel.allreduce(np.ones(3), name="loss")
    while open("trace.json").read().count("allreduce.loss") < 2:
        time.sleep(0.01)
    os.kill(os.getpid(), 9)
    """
    job = program(START + textwrap.dedent(source), env={"HOROVOD_TIMELINE": "trace.json"})
    assert job.status != 0
    assert len(read(tmp_path / "trace.json")[1, "allreduce.loss"]) == 1


def test_a_file_that_cannot_be_written_is_named(program):
    job = program(START + "rondel.init()", env={"RONDEL_TIMELINE": "missing/trace.json"})
    assert job.status != 0
    assert "cannot write the timeline to 'missing/trace.json'" in job.output


@pytest.mark.parametrize("seed", range(20))
def test_the_offset_is_found_to_within_the_latency(seed):
    draw, latency = random.Random(seed), 50_000
    true_offset, pairs = draw.randrange(-(10**15), 10**15), []
    for index in range(draw.randrange(1, 30)):
        offers = [index * 10**9 + draw.randrange(10**8) for _ in range(2)]
        own, first = ((offer, max(offers) + draw.randrange(latency)) for offer in offers)
        pairs.append(((own[0] - true_offset, own[1] - true_offset), first))
    assert abs(clocks.offset(0, pairs, is_trusted=True) - true_offset) <= latency
    assert clocks.offset(true_offset, pairs, is_trusted=False) == true_offset


@pytest.mark.parametrize("room", [pytest.param(0, marks=pytest.mark.thorough), 20_000])
def test_a_full_disk_costs_the_timeline_which_still_opens(program, tmp_path, room):
    job = run(
        program,
        f"""
        import warnings
        warnings.simplefilter("error")
        rondel.init()

        def on_small_disk(descriptor, data, offset, write=os.pwrite):
            if offset >= {room}:
                raise OSError(28, os.strerror(28))
            return write(descriptor, data[: {room} - offset], offset)

        os.pwrite = on_small_disk
        rondel.start_timeline("trace.json")
        for step in range(200):
            rondel.allreduce(np.ones(3), name="loss")
            time.sleep(0.3 * (step == 0))
        rondel.stop_timeline()
        """,
    )
    assert job.output.count("cannot write trace.json: No space left on device") == 1
    if room:
        assert 0 < len(read(tmp_path / "trace.json")[0, "allreduce.loss"]) < 200
    else:
        assert not (tmp_path / "trace.json").exists()
