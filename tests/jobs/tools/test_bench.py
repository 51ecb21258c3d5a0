"""The `rondel` command and its benchmarks: what they print and check, never how fast they are."""

import argparse
import functools
import json
import re
from types import SimpleNamespace

import pytest
import torch
from harness import shell

import rondel
from rondel._settings import ALGORITHMS
from rondel.bench import cases, timing
from rondel.bench.collectives import operands
from rondel.bench.collectives.operands import Operands
from rondel.bench.device import Device
from rondel.bench.standalone.simulation import SimulatedNetwork
from rondel.bench.training import workloads
from rondel.cli import main
from rondel.cli.parser import size_in_bytes

CPU = Device.select("cpu", None)
OURS = [*(name for name in ALGORITHMS if name != "servers"), "shared"]
BENCH = ["-m", "rondel.cli", "bench"]
TORCHRUN = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
BRIEFLY = ["-n", "1", "-w", "0"]


def rows_of(output):
    """The cells of each line in nccl-tests' table."""
    return [line.split() for line in output.splitlines() if re.match(r" *\d+ +\d+ +\w+ ", line)]


def sabotaged(folder, code):
    """A script that runs `code`, then the `rondel` command."""
    script = folder / "sabotaged.py"
    script.write_text(
        f"import sys\nimport rondel.torch as hvd\n{code}\n"
        "from rondel.cli import main\nsys.exit(main())\n"
    )
    return script


@pytest.mark.parametrize(
    ("text", "size"),
    [("1", 1), ("500", 500), ("32K", 32768), ("2k", 2048), ("1.5M", 1572864), ("8G", 8 << 30)],
)
def test_sizes_take_binary_units(text, size):
    assert size_in_bytes(text) == size


@pytest.mark.parametrize("text", ["", "0", "-4", "K", "4T", "4 K", "1e3", "0.5", "nan"])
def test_a_bad_size_is_quoted(text):
    with pytest.raises(argparse.ArgumentTypeError, match=re.escape(repr(text))):
        size_in_bytes(text)


def test_a_sweep_stops_at_the_largest_size_and_repeats_no_count():
    assert cases.sizes(8, 512, 4) == [8, 32, 128, 512]
    assert cases.sizes(8, 511, 4) == [8, 32, 128]
    found = cases.combine([2, 4, 8, 20], ["double"], ["sum"])
    assert [(case.count, case.size) for case in found] == [(1, 8), (2, 16)]


@pytest.mark.parametrize("size", [2, 5, 130])
@pytest.mark.parametrize("datatype", ["int8", "bfloat16"])
@pytest.mark.parametrize(
    ("op", "combine"),
    [("sum", torch.add), ("prod", torch.mul), ("min", torch.minimum), ("max", torch.maximum)],
)
def test_the_expected_result_is_exact_and_needs_every_rank(
    size, datatype, op, combine, monkeypatch
):
    # Each rank works out all contributions, and here all ranks are in one process.
    monkeypatch.setattr(operands, "_contribution", functools.cache(operands._contribution))
    case = cases.Case(256, datatype, op)
    ranks = [Operands(case, rank, size, CPU.place) for rank in range(size)]

    def count_wrong(members):
        results = torch.stack(members[0].inputs)
        for member in members[1:]:
            results = combine(results, torch.stack(member.inputs))
        return sum(ranks[0].count_wrong(call, result) for call, result in enumerate(results))

    assert count_wrong(ranks) == 0
    assert count_wrong(ranks[:-1]) > 0


def test_a_time_is_the_median_of_the_slowest_rank_after_warm_up(monkeypatch):
    now, events = [0.0], []
    durations = {"a": iter([100, 1, 2, 9]), "b": iter([100, 7, 5, 6])}

    def turn(name):
        events.append(name)
        now[0] += next(durations[name])

    def prepare(name):
        now[0] += 1000

    other_rank = [[3, 0], [0, 0], [0, 0]]
    comm = SimpleNamespace(
        Barrier=lambda: events.append("|"), allgather=lambda mine: [mine, other_rank]
    )
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    turns = {"a": lambda: turn("a"), "b": lambda: turn("b")}
    job = SimpleNamespace(comm=comm, device=CPU)

    seconds = timing.time_in_turns(job, turns, iters=3, warmup=1, prepare=prepare)

    assert seconds == {"a": 3, "b": 6}
    assert re.fullmatch(r"(\|a\|\|b\||\|b\|\|a\|){4}", "".join(events))


@pytest.mark.parametrize(
    ("build", "tensors", "parameters"),
    [
        (workloads.wide, 12, 25_178_112),
        (workloads.many, 600, 643_200),
        (workloads.transformer, 75, 16_946_432),
        (lambda: workloads.resnet50(2, 32), 161, 25_557_032),
    ],
    ids=["wide", "many", "transformer", "resnet50"],
)
def test_the_models_have_their_stated_sizes(build, tensors, parameters):
    with torch.device("meta"):
        counts = [parameter.numel() for parameter in build().model.parameters()]
    assert (len(counts), sum(counts)) == (tensors, parameters)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--version"], f"rondel {rondel.__version__}"),
        (["--help"], "time Rondel beside"),
        (["bench", "allreduce", "--help"], "--minbytes"),
    ],
)
def test_help_and_version_import_neither_torch_nor_mpi(launch, flags, expected):
    job = launch(["rondel", *flags], mpi=None, env={"PYTHONPROFILEIMPORTTIME": 1})
    imported = set(re.findall(r"^import time:.*\| +([\w.]+)$", job.output, re.MULTILINE))
    assert job.status == 0, job.output
    assert expected in job.output
    assert "argparse" in imported
    assert not imported & {"torch", "mpi4py"}


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("allreduce -b 4X", "got '4X'"),
        ("allreduce -b 2M -e 1M", "(-b, 2097152 bytes) is above"),
        ("allreduce -f 1", "at least 2, got '1'"),
        ("allreduce --iters 0", "at least 1, got '0'"),
        ("allreduce -d complex", "got 'complex'"),
        ("allreduce --contenders ring,star", "got 'star'"),
        ("sweep -np 2,x", "got 'x'"),
        ("sweep --contenders auto,nccl", "nccl does not run"),
        ("model --network 10,25", "three numbers"),
        ("model -np 8,5000", "at most 4096"),
        ("step --workloads deep", "wide,transformer,many, got 'deep'"),
    ],
)
def test_a_bad_flag_is_explained(capsys, flags, complaint):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *flags.split()])
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_a_bad_flag_is_reported_once_for_the_job(launch, mpi):
    job = launch([*BENCH, "allreduce", "-o", "xor"], ranks=3, mpi=mpi)
    assert job.status == 2, job.output
    assert job.output.count("got 'xor'") == 1


def test_a_bad_flag_is_explained_in_a_pods_shell_too(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "allreduce", "-o", "xor"])
    assert "got 'xor'" in capsys.readouterr().err


@pytest.mark.thorough
def test_an_unwritable_json_file_is_reported_once_before_any_measuring(launch, tmp_path):
    job = launch([*BENCH, "allreduce", "--json", tmp_path / "missing" / "figures.json"])
    assert job.status == 1, job.output
    assert job.output.count("cannot write the --json file") == 1
    assert not rows_of(job.output)


def test_allreduce_prints_nccl_tests_columns_and_ratios(launch, tmp_path):
    file = tmp_path / "figures.json"
    flags = ["-b", "4", "-e", "256K", "-f", "256", "-n", "2", "-w", "1", "--json", file]
    job = launch([*BENCH, "allreduce", *flags], ranks=3)
    assert job.status == 0, job.output

    columns = "# size count type redop root" + " time algbw busbw #wrong" * 2 + " contender"
    lines = [" ".join(line.split()) for line in job.output.splitlines()]
    assert lines.count(columns) == 1
    assert "buffers made beforehand" in job.output
    rows = rows_of(job.output)
    assert [(*row[:5], row[13]) for row in rows] == [
        (str(size), str(size // 4), "float", "sum", "-1", name)
        for size in (4, 1024, 262144)
        for name in (*OURS, "mpi", "gloo")
    ]

    saved = json.loads(file.read_text())
    assert saved["ranks"] == 3
    for row, record in zip(rows, saved["rows"], strict=True):
        for cells, figures in (row[5:9], record["out_of_place"]), (row[9:13], record["in_place"]):
            algbw = record["size"] / figures["time_us"] / 1e3
            expected = [figures["time_us"], algbw, algbw * 4 / 3, 0]
            assert list(figures.values()) == pytest.approx(expected)
            assert [float(cell) for cell in cells] == pytest.approx(expected, abs=0.0051)

    largest = {record["contender"]: record for record in saved["rows"]}
    ratios = " ".join(
        f"{largest['ring'][form]['time_us'] / largest[peer][form]['time_us']:.3f}"
        for form in ("out_of_place", "in_place")
        for peer in ("mpi", "gloo")
    )
    assert f"# 262144 float sum ring {ratios}" in lines


def test_under_torchrun_all_contenders_but_mpi_run_and_one_rank_reports(launch, tmp_path):
    flags = ["-b", "4K", "-e", "4K", *BRIEFLY, "--json", tmp_path / "f"]
    job = launch([*TORCHRUN, "--no-python", "rondel", "bench", "allreduce", *flags], mpi=None)
    assert job.status == 0, job.output
    rows = [(row[8], row[12], row[13]) for row in rows_of(job.output)]
    assert rows == [("0", "0", name) for name in (*OURS, "gloo")]
    saved = json.loads((tmp_path / "f").read_text())
    assert (saved["ranks"], saved["mpi"]) == (2, "no MPI")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("flags", "complaint"),
    [("--contenders auto,mpi", "mpi needs a job that MPI has started"), ("-o xor", "got 'xor'")],
)
@pytest.mark.parametrize(
    "launcher", [f"{' '.join(TORCHRUN)} --no-python", "rondel run --gloo -np 2"]
)
def test_without_mpi_a_bad_flag_is_reported_once(launcher, flags, complaint, tmp_path):
    job = shell.run(f"{launcher} rondel bench allreduce {flags}", tmp_path)
    assert job.status != 0 and job.output.count(complaint) == 1, job.output


@pytest.mark.thorough
def test_without_mpi_the_barrier_holds_every_rank_and_bypasses_the_engine(launch, tmp_path):
    (tmp_path / "barrier.py").write_text("""
import statistics, time
from rondel._runtime import world
from rondel.bench.job import BenchJob

with BenchJob() as job:
    before, times = world.current().engine.statistics(), []
    for turn in range(40):
        time.sleep(0.003 if turn % 2 == job.rank else 0)
        came = time.monotonic()
        job.comm.Barrier()
        times.append((came, time.monotonic()))
    turns = list(zip(*job.comm.allgather(times)))
    assert world.current().engine.statistics() == before
    assert all(min(a[1], b[1]) > max(a[0], b[0]) for a, b in turns)
    job.say(f"apart {statistics.median(abs(a[1] - b[1]) for a, b in turns)}")
""")
    job = launch([*TORCHRUN, tmp_path / "barrier.py"], mpi=None)
    assert job.status == 0, job.output
    assert float(job.output.partition("apart ")[2].split()[0]) < 50e-6


@pytest.mark.thorough
def test_allreduce_checks_every_type_and_op_and_shows_what_a_peer_lacks(launch):
    flags = ["-b", "32K", "-e", "32K", "-d", "all", "-o", "all", "--contenders", "auto,mpi,gloo"]
    job = launch([*BENCH, "allreduce", *flags, *BRIEFLY])
    assert job.status == 0, job.output
    rows = {(row[2], row[3], row[13]): row for row in rows_of(job.output)}
    for datatype in cases.DATATYPES:
        for op in cases.OPS:
            assert rows[datatype, op, "auto"][8:13:4] == ["0", "0"]
    assert rows["float", "avg", "mpi"][5:] == [*["N/A"] * 8, "mpi", "(lacks", "float", "avg)"]


def test_allreduce_counts_wrong_elements_and_fails(launch, tmp_path):
    code = """
def spoiling(allreduce, elements):
    def call(tensor, *, algorithm, **options):
        result = allreduce(tensor, algorithm=algorithm, **options)
        if algorithm == "tree" and hvd.rank() == 1:
            result[-elements:] += 1
        return result
    return call

hvd.allreduce, hvd.allreduce_ = spoiling(hvd.allreduce, 3), spoiling(hvd.allreduce_, 5)
"""
    flags = ["-b", "1M", "-e", "1M", "--contenders", "ring,tree,mpi", *BRIEFLY]
    job = launch([sabotaged(tmp_path, code), "bench", "allreduce", *flags])
    assert job.status == 1, job.output
    wrong = {row[13]: (row[8], row[12]) for row in rows_of(job.output)}
    assert wrong == {"ring": ("0", "0"), "tree": ("3", "5"), "mpi": ("0", "0")}
    assert job.output.count("error: wrong results from tree\n") == 1


@pytest.mark.thorough
def test_allreduce_runs_across_hosts_and_says_when_nothing_was_checked(launch):
    flags = ["-b", "256K", "-e", "256K", "-c", "0", "--contenders", "auto,gloo", *BRIEFLY]
    job = launch([*BENCH, "allreduce", *flags], hosts=["h1", "h2"])
    assert job.status == 0, job.output
    assert "ranks 2, hosts 2" in job.output
    rows = rows_of(job.output)
    assert [(row[8], row[12], row[13]) for row in rows] == [
        ("N/A", "N/A", "auto"),
        ("N/A", "N/A", "gloo"),
    ]


def test_step_compares_times_and_weights(launch, tmp_path):
    file = tmp_path / "figures.json"
    flags = ["--workloads", "many", "--fused", "-n", "2", "-w", "1", "--json", file]
    job = launch([*BENCH, "step", *flags])
    assert job.status == 0, job.output
    assert "fused AdamW" in job.output
    (record,) = json.loads(file.read_text())["rows"]
    row, sharded = [line.split() for line in job.output.splitlines() if line.startswith("many")]
    others = record["zero"], record["zero_with_views"], record["no_communication"]
    assert sharded[4:] == [f"{record['sharded'] / seconds:.3f}" for seconds in others]
    alone, ddp, ours = record["no_communication"], record["ddp"], record["rondel"]
    assert row[1:4] == [f"{1e3 * seconds:.1f}" for seconds in (alone, ddp, ours)]
    assert row[4:6] == [f"{ours / ddp:.3f}", f"{ours / alone:.3f}"]
    assert row[7] == "agree"


@pytest.mark.thorough
def test_step_fails_when_gradients_are_not_averaged(launch, tmp_path):
    code = """
def distribute(model, optimizer, shard):
    optimizer.describe = optimizer.close = str
    return optimizer

hvd.distribute = distribute
"""
    job = launch([sabotaged(tmp_path, code), "bench", "step", "--workloads", "many", *BRIEFLY])
    assert job.status == 1, job.output
    assert "DIFFER" in job.output
    assert job.output.count("Rondel's weights differ from DDP's on many") == 1


@pytest.mark.thorough
def test_every_other_collective_is_checked_against_each_peer(program):
    source = """
        import rondel.torch as hvd
        from rondel.bench import cases
        from rondel.bench.collectives import measure
        from rondel.bench.job import BenchJob

        options = {"contenders": ["auto", "mpi", "gloo"], "iters": 1, "warmup": 0, "check": 1}
        options["cases"] = cases.combine([4, 100_000], ["float"], ["sum"])
        with BenchJob() as job:
            for name in cases.COLLECTIVES[1:]:
                assert measure.run(job, collective=name, **options).failure is None
            hvd.alltoall = lambda tensor, out: tensor
            outcome = measure.run(job, collective="alltoall", **options)
            assert outcome.failure == "wrong results from auto"
    """
    job = program(source, ranks=3)
    assert job.status == 0, job.output
    assert len(rows_of(job.output)) == 7 * 2 * 3


@pytest.mark.thorough
def test_a_sweep_launches_its_jobs_and_fills_one_folder(tmp_path, capsys):
    flags = "--benchmarks allgather -b 4K -e 64K -f 16 -n 1 -w 0 --contenders auto,mpi"
    env = {"RONDEL_SECRET": "not for the results", "RONDEL_TIMEOUT": "77"}
    job = shell.run(f"rondel bench sweep --out 'a b' -np 2 {flags}", tmp_path, env=env)
    assert job.status == 0, job.output
    assert "1/1" in job.output
    folder = tmp_path / "a b"
    names = [f"allgather-2.{kind}" for kind in ("json", "log", "svg")]
    assert sorted(path.name for path in folder.iterdir()) == [*names, "machine.json"]
    assert json.loads((folder / "machine.json").read_text())["settings"]["RONDEL_TIMEOUT"] == "77"
    assert not any(env["RONDEL_SECRET"] in path.read_text() for path in folder.iterdir())
    rows = json.loads((folder / names[0]).read_text())["rows"]
    assert [(row["size"], row["contender"]) for row in rows] == [
        (size, name) for size in (4096, 65536) for name in ("auto", "mpi")
    ]
    assert "Rondel, auto" in (folder / names[2]).read_text()
    assert main(["bench", "sweep", "--out", str(folder)]) == 1
    assert "is not empty" in capsys.readouterr().err

    failing = ["--out", str(tmp_path / "c"), "-np", "2,3", "--run-flags=--no-such-flag"]
    assert main(["bench", "sweep", *failing, "--benchmarks", "step"]) == 1
    assert "step on 3 ranks ended with status 2: see" in capsys.readouterr().err


@pytest.mark.thorough
def test_memory_and_overhead_give_their_figures(launch, tmp_path):
    file = tmp_path / "figures.json"
    job = launch([*BENCH, "memory", "-p", 25, "--json", file])
    assert job.status == 0, job.output
    peaks = {
        row["contender"]: row["bytes_a_parameter"] for row in json.loads(file.read_text())["rows"]
    }
    assert peaks["no_communication"] >= 15.5 > peaks["stage1"] >= 11.5, "what Adam must hold"
    job = launch([*BENCH, "overhead", "-p", 100, "-s", 1, *BRIEFLY, "--json", file])
    assert job.status == 0, job.output
    assert [row["tensors"] for row in json.loads(file.read_text())["rows"]] == [10, 100]


@pytest.mark.thorough
def test_calls_times_each_way_to_make_a_small_allreduce(launch, tmp_path):
    job = launch([*BENCH, "calls", *BRIEFLY, "--json", tmp_path / "f"])
    assert job.status == 0, job.output
    ways = ["plain", "named", "scaled", "process_set", "numpy", "async", "mpi_async"]
    assert list(json.loads((tmp_path / "f").read_text())["seconds"]) == ways


@pytest.mark.thorough
def test_stages_end_with_the_weights_of_ddp_and_fsdp2(launch, tmp_path):
    job = launch([*BENCH, "stages", "--workloads", "many", *BRIEFLY, "--json", tmp_path / "f"])
    assert job.status == 0, job.output
    (row,) = json.loads((tmp_path / "f").read_text())["rows"]
    assert row["gap"] < 0.05
    assert all(row[name] > 0 for name in ("stage1", "stage2", "stage3", "ddp", "fsdp2"))


@pytest.mark.thorough
def test_slow_step_times_options_beside_ddps_hooks(launch, tmp_path):
    names = ["power_sgd", "sma", "overlap_forward", "ddp_fp16", "ddp_power_sgd"]
    flags = ["--workload", "many", "--contenders", ",".join(names), "--json", tmp_path / "f"]
    job = launch([*BENCH, "slow-step", *flags, *BRIEFLY])
    assert job.status == 0, job.output
    assert list(json.loads((tmp_path / "f").read_text())["seconds"]) == ["no_communication", *names]


@pytest.mark.thorough
def test_compressors_save_bytes_at_the_interface_and_keep_the_accuracy(launch, tmp_path):
    savings = {"bf16": 1.9, "int8": 3.5, "sign": 20, "power_sgd": 20, "top_k": 25}
    flags = ["--contenders", ",".join(savings), "-n", 1, "--json", tmp_path / "f"]
    job = launch([*BENCH, "digits", *flags], hosts=["h1", "h2"], timeout=240)
    assert job.status == 0, job.output
    plain, *rows = json.loads((tmp_path / "f").read_text())["rows"]
    for row, (name, saving) in zip(rows, savings.items(), strict=True):
        assert plain["bytes"] / row["bytes"] >= saving, name
        assert row["accuracy"] >= plain["accuracy"] - 0.015 >= 0.94, name


def test_the_simulation_of_a_ring_and_of_hosts_equals_their_formulas():
    network, size = SimulatedNetwork(8, 100, 1), 2**20
    sending = 2 * 7 * (size / 8 / 1e9 + 40e-6)
    assert network.seconds("ring", range(8), size) == pytest.approx(14 * 100e-6 + sending)
    two_hosts = [network.seconds(name, [0, 0, 1, 1], 10**9) for name in ("ring", "hierarchical")]
    assert two_hosts == pytest.approx([1.5, 1], rel=1e-3)


def test_the_model_plots_its_winners_and_gives_its_error(tmp_path, capsys):
    files = ["--plot", str(tmp_path / "model.svg"), "--json", str(tmp_path / "model.json")]
    assert main(["bench", "model", "-np", "8,128", "--network", "10,25,1", *files]) == 0
    assert "Simulated, not measured" in (tmp_path / "model.svg").read_text()
    rows = json.loads((tmp_path / "model.json").read_text())["simulated"]
    winners = [min(row["seconds"], key=row["seconds"].get) for row in rows if row["ranks"] == 128]
    assert list(dict.fromkeys(winners)) == ["doubling", "tree", "ring"]

    row = {"contender": "ring", "size": 10**9, "in_place": {"time_us": 1.25e6}}
    (tmp_path / "job.json").write_text(json.dumps({"placement": [0, 1], "rows": [row]}))
    for name, status, text in ("job.json", 0, "-20%"), ("model.json", 1, "needs results of"):
        flags = ["--network", "8,0,1", "--measured", str(tmp_path / name)]
        assert main(["bench", "model", *flags]) == status
        assert text in "".join(capsys.readouterr())


@pytest.mark.thorough
@pytest.mark.parametrize(("flags", "ranks"), [("", 2), ("-np 3", 3), ("-np 1", 1)])
def test_a_benchmark_with_no_launcher_starts_its_own_ranks(flags, ranks, tmp_path):
    brief = "-b 4K -e 4K -n 1 -w 0 --contenders auto,mpi --json 'a b.json'"
    job = shell.run(f"rondel bench allreduce {flags} {brief}", tmp_path)
    assert job.status == 0, job.output
    assert json.loads((tmp_path / "a b.json").read_text())["ranks"] == ranks


@pytest.mark.thorough
def test_a_count_of_ranks_that_is_not_the_launchers_is_refused(launch):
    job = launch([*BENCH, "barrier", "-np", "3"])
    assert job.status == 1 and "-np is 3, but the launcher has started 2" in job.output, job.output


@pytest.mark.thorough
def test_the_elastic_benchmarks_give_their_figures(launch, tmp_path):
    job = launch([*BENCH, "commit", "-p", "1", *BRIEFLY], env={"TMPDIR": tmp_path})
    assert job.status == 0 and re.search(r"sharded( +\d+\.\d+){4}", job.output), job.output
    assert not list(tmp_path.glob("rondel-*"))
    job = shell.run("rondel bench recovery -np 2 -n 1", tmp_path, timeout=120)
    assert job.status == 0 and re.search(r"recovery +\d+\.\d+", job.output), job.output
