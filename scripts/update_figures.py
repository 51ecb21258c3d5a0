"""Measures the figures of the docs again, and writes them between their markers.

Usage: update_figures.py [SECTION...]. All sections take about 55 minutes on a quiet machine, and
the sections on links need what tests/testnet needs. `allreduce` and `stages` need DeepSpeed.
Logs and results stay in build/bench.
"""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tabulate import tabulate

from rondel.bench.cases import size_text
from rondel.bench.outcome import times_of
from rondel.bench.standalone import plots, sweep
from rondel.report import analyse, read

ROOT = Path(__file__).resolve().parents[1]
WORK, IMAGES = ROOT / "build/bench", ROOT / "docs/images"
PROBES = ROOT / "scripts/probes"
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
ALGORITHMS = "ring", "tree", "doubling", "direct", "hierarchical"
EVERYONE = ",".join(["auto", *ALGORITHMS, "mpi", "gloo"])
# A layout is a number of hosts, and the number of ranks on each.
LAYOUTS = (2, 1), (2, 2), (4, 1)
# The test network carries 0.956 Gbit/s once Ethernet, IP and TCP have added their headers, and a
# small call on it takes 100 µs.
TESTNET = "0.956,100,1"

TORCHRUN = "torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node"
MPIRUN = "mpirun", "--allow-run-as-root", "--bind-to", "none", "-n"

_OF_MPICH = Path(sys.prefix, "mpich")  # `make setup` installs it there.
MPICH = {
    "RONDEL_MPIRUN": f"{_OF_MPICH}/bin/mpiexec",
    "MPI4PY_LIBMPI": f"{_OF_MPICH}/lib/libmpi.so.12",
}

TRACED = """
import torch, rondel.torch as hvd
from rondel.bench.training import trainers, workloads
torch.set_flush_denormal(True)
work = workloads.transformer()
model, optimizer = trainers.make("rondel", work.model)
for _ in range(10):
    work.step(model, optimizer)
"""


def run(name: str, *command: object, hosts: int = 0, rate: str = "1gbit", **variables: str) -> str:
    """Run the command, on a test network of `hosts` hosts if given, and return its log."""
    print(name, flush=True)
    network = [ROOT / "tests/testnet", "run", hosts, rate] if hosts else []
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    words = list(map(str, ["timeout", 900, *network, *command]))
    with (WORK / f"{name}.log").open("w") as log:
        environment = os.environ | {"PATH": path} | variables
        subprocess.run(words, stdout=log, stderr=log, env=environment, cwd=WORK, check=True)
    return (WORK / f"{name}.log").read_text()


def bench(
    name: str,
    flags: str,
    hosts: int = 0,
    each: int = 2,
    program: tuple[object, ...] = ("rondel",),
    launch: str = "",
    **variables: str,
) -> dict[str, Any]:
    ranks = max(hosts, 1) * each
    # Open MPI cannot see that the hosts share this machine's cores.
    variables |= {"OMPI_MCA_mpi_yield_when_idle": "1"} if ranks > (os.cpu_count() or 1) else {}
    command = "rondel", "run", "-np", ranks, *places(hosts, each), *launch.split(), *program
    words = *command, "bench", *flags.split(), "--json", f"{name}.json"
    run(
        name,
        *words,
        hosts=hosts * (2 if "--servers" in launch else 1),
        OMP_NUM_THREADS="1",
        **variables,
    )
    return json.loads((WORK / f"{name}.json").read_text())


def places(hosts: int, each: int) -> list[str]:
    return ["-H", ",".join(f"h{n + 1}:{each}" for n in range(hosts))] if hosts else []


def without_mpi(hosts: int) -> list[object]:
    """Return the start of a command that runs a Python script once on each host, with no MPI."""
    return ["rondel", "run", "--gloo", "-np", hosts, *places(hosts, 1), sys.executable]


def new_folder(name: str) -> Path:
    shutil.rmtree(WORK / name, ignore_errors=True)
    return WORK / name


def results_in(folder: Path) -> list[Any]:
    """Return what a probe has left in its files `0.json`, `1.json` and so on."""
    files = sorted(folder.glob("*.json"), key=lambda file: int(file.stem))
    return [json.loads(file.read_text()) for file in files]


def put(name: str, text: str) -> None:
    """Write the text between the figure's markers, on the one page that has them."""
    pattern = rf"(?s)(<!-- figure {name} -->\n).*?(<!-- end -->)"
    (page,) = (page for page in PAGES if re.search(pattern, page.read_text()))
    page.write_text(
        re.sub(pattern, lambda match: f"{match[1]}{text}\n{match[2]}", page.read_text())
    )


def table(name: str, headers: list[str], rows: list[list[Any]]) -> None:
    aligned = ["left", *["right"] * (len(headers) - 1)]
    put(name, tabulate(rows, headers, "pipe", disable_numparse=True, colalign=aligned))


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def over(one: float, *others: float) -> str:
    return f"{one / min(others):.2f}"


def spread(ratios: list[float]) -> str:
    return f"{min(ratios):.2f} to {max(ratios):.2f}"


def over_best(times: dict[str, dict[int, float]], size: int) -> str:
    return over(times["auto"][size], *(times[name][size] for name in ALGORITHMS))


def machine(results: dict[str, Any]) -> str:
    facts = sweep.machine()
    return (
        f"{facts['cpus']} CPUs of an {facts['processor']}, torch {results['torch']} and "
        f"{results['mpi']}, with one thread a rank."
    )


def allreduce() -> None:
    sizes = "-b 4 -e 1K -f 256 -n 200", "-b 32K -e 1M -f 32 -n 100", "-b 16M -e 256M -f 16 -n 11"
    contenders = f"--contenders {EVERYONE},shared --deepspeed"
    parts = [bench(f"allreduce-{n}", f"allreduce {s} {contenders}") for n, s in enumerate(sizes)]
    rows = [row for part in parts for row in part["rows"]]
    times = times_of({"rows": rows})
    ours, mpi, gloo = (times[name] for name in ("auto", "mpi", "gloo"))
    apart = {(row["contender"], row["size"]): row["out_of_place"]["time_us"] for row in rows}
    headers = ["Size", "Rondel (µs)", "Open MPI (µs)", "/ Open MPI", "/ Gloo", "Shared / Open MPI"]
    body = []
    for s, own in ours.items():
        cells = *map(number, (own, mpi[s])), over(own, mpi[s]), f"{own / gloo[s]:.3f}"
        shared, out_of_place = (
            over(times["shared"][s], mpi[s]),
            over(apart["auto", s], apart["mpi", s]),
        )
        body.append([size_text(s), *cells, shared, over_best(times, s), out_of_place])
    table("allreduce", [*headers, "/ best forced", "Out of place / Open MPI"], body)
    under = [
        bench(f"mpich-{n}", f"allreduce {s} --contenders auto,mpi", **MPICH)
        for n, s in enumerate(sizes)
    ]
    assert "MPICH" in under[0]["mpi"]
    mpich = times_of({"rows": [row for part in under for row in part["rows"]]})
    body = [
        ["DeepSpeed", *(over(own, times["deepspeed"][s]) for s, own in ours.items())],
        ["MPICH", *(over(own, mpich["mpi"][s]) for s, own in mpich["auto"].items())],
    ]
    table("peers", ["Rondel /", *map(size_text, ours)], body)
    shown = [row for row in rows if row["contender"] in ("auto", "mpi", "gloo")]
    plots.save(plots.collective(parts[0] | {"rows": shown}), IMAGES / "allreduce.svg")
    small, large = ([ours[s] / mpi[s] for s in ours if (s > 1024) == big] for big in (False, True))
    put(
        "headline-allreduce",
        f"- Allreduce in place / Open MPI: {spread(small)} at 4 B and 1 KiB, and {spread(large)} "
        "from 32 KiB to 256 MiB.",
    )
    put("machine", machine(parts[0]))


def collectives() -> None:
    rows = []
    for name in "broadcast", "allgather", "reducescatter", "alltoall":
        times = times_of(bench(name, f"{name} -b 32K -e 128M -f 8 -n 25 --contenders auto,mpi"))
        rows.append([name, *(over(time, times["mpi"][s]) for s, time in times["auto"].items())])
    table("collectives", ["Rondel / Open MPI", *map(size_text, times["auto"])], rows)


def calls() -> None:
    times = bench("calls", "calls -n 101")["seconds"]
    titles = {"named": "Named", "scaled": "Scaled", "process_set": "On a process set"}
    rows = [
        [f"{title} / plain", f"{1e6 * times[name]:.2f}", over(times[name], times["plain"])]
        for name, title in (titles | {"numpy": "On a NumPy array"}).items()
    ]
    ratio = over(times["async"], times["mpi_async"])
    rows.append(["Asynchronous / Open MPI", f"{1e6 * times['async']:.2f}", ratio])
    table("calls", ["", "µs", "Ratio"], rows)
    flags = "allreduce -b 4 -e 16M -f 64 -n 60 --contenders auto,mpi"
    found = times_of(bench("crowded", flags, each=4))
    ratios = [over(time, found["mpi"][size]) for size, time in found["auto"].items()]
    table(
        "crowded", ["Four ranks", *map(size_text, found["auto"])], [["Rondel / Open MPI", *ratios]]
    )


def servers() -> None:
    flags = "allreduce -b 16M -e 16M -n 7 -w 1 --contenders auto,ring"
    times = times_of(bench("servers", flags, 4, 1, launch="--servers h5,h6,h7,h8"))
    ours, ring = (times[name][16 << 20] / 1e3 for name in ("auto", "ring"))
    table(
        "servers",
        ["`auto` (ms)", "`ring` (ms)", "/ `ring`"],
        [[number(ours), number(ring), over(ours, ring)]],
    )


def step() -> None:
    rows = bench("step", "step -n 31 -w 4")["rows"]

    def body(ours: str, *others: str) -> list[list[str]]:
        return [
            [f"`{row['workload']}`", *(number(1e3 * row[who]) for who in (*others, ours))]
            + [over(row[ours], row[who]) for who in others]
            for row in rows
        ]

    alone = "no_communication"
    headers = ["Workload", "No communication", "DDP", "Rondel", "/ no communication", "/ DDP"]
    table("step", headers, body("rondel", alone, "ddp"))
    headers = ["Workload", "ZeRO", "With views", "Sharded", "/ no communication", "/ ZeRO"]
    sharded = [[r[0], *r[2:]] for r in body("sharded", alone, "zero", "zero_with_views")]
    table("sharded", [*headers, "/ with views"], sharded)
    whole, cut = ([row[who] / row["ddp"] for row in rows] for who in ("rondel", "sharded"))
    put("headline-step", f"- Training step / DDP: {spread(whole)}, and sharded {spread(cut)}.")


def stages() -> None:
    rows = bench("stages", "stages --deepspeed -n 41")["rows"]
    titles = {"stage1": "Stage 1", "stage2": "Stage 2", "stage3": "Stage 3"}
    titles |= {"deepspeed": "DeepSpeed", "fsdp2": "FSDP2", "ddp": "DDP"}

    def put_stages(name: str, shown: list[str], pairs: list[tuple[str, str]]) -> None:
        ratios = [f"{titles[one]} / {titles[other]}" for one, other in pairs]
        body = [
            [f"`{row['workload']}`", *(number(1e3 * row[who]) for who in shown)]
            + [over(row[one], row[other]) for one, other in pairs]
            for row in rows
        ]
        table(name, ["Workload", *map(titles.get, shown), *ratios], body)

    pairs = [("stage2", "stage1"), ("stage2", "deepspeed"), ("stage3", "fsdp2")]
    put_stages("stages", ["stage1", "stage2", "stage3", "deepspeed", "fsdp2"], pairs)
    rows = bench("stages-links", "stages --contenders stage1,stage2,ddp -n 15", 2, 1)["rows"]
    put_stages("stages-links", ["stage1", "stage2", "ddp"], [("stage1", "ddp"), ("stage2", "ddp")])


def memory() -> None:
    titles = {
        "no_communication": "No communication",
        "ddp": "DDP",
        "rondel": "Rondel",
        "zero": "DDP with ZeRO",
        "zero_with_views": "The same, with views",
        "stage1": "Stage 1",
        "stage2": "Stage 2",
        "fsdp2": "FSDP2",
        "stage3": "Stage 3",
        "stage3_from_meta": "Stage 3, from the meta device, through a save and a load",
    }
    rows = bench("memory", "memory", each=4)["rows"]
    peaks = {row["contender"]: number(row["bytes_a_parameter"]) for row in rows}
    table("memory", ["", "Bytes a parameter"], [[titles[name], peaks[name]] for name in titles])


def overhead() -> None:
    found = bench("overhead", "overhead")
    rows = []
    for row in found["rows"]:
        times = map(number, (row["rondel"], row["no_communication"]))
        rows.append([f"A step with {row['tensors']:,} tensors, in µs a tensor", *times])
    rows += [
        ["An idle rank, of a core", f"{found['idle']:.1%}", ""],
        ["A rank that waits, of a core", f"{found['waiting']:.1%}", ""],
        ["A step of `many` with a timeline / without", f"{found['traced']:.3f}", ""],
        ["The timeline's own CPU time, of that step", f"{found['timeline_thread']:.2%}", ""],
    ]
    table("overhead", ["", "Rondel", "No communication"], rows)


def links() -> None:
    rows = []
    for hosts, each in (*LAYOUTS, (1, 4)):
        name, sizes = (
            f"links-{hosts}x{each}",
            ("-b 64K -e 64K -n 60", "-b 1M -e 16M -f 16 -n 5 -w 1"),
        )
        small, large = (
            bench(name, f"allreduce {s} --contenders {EVERYONE}", hosts, each) for s in sizes
        )
        both = large | {"rows": small["rows"] + large["rows"]}
        (WORK / f"{name}.json").write_text(json.dumps(both))
        times = times_of(both)
        for size, ours in times["auto"].items():
            peers = times["mpi"][size], times["gloo"][size]
            cells = *(f"{t / 1e3:.2f}" for t in (ours, *peers)), over(ours, *peers)
            layout = f"{hosts} \N{MULTIPLICATION SIGN} {each}"
            rows.append([layout, size_text(size), *cells, over_best(times, size)])
    headers = ["Hosts and ranks", "Size", "Rondel (ms)", "Open MPI (ms)", "Gloo (ms)"]
    table("links", [*headers, "/ the better", "/ best forced"], rows)

    files = [f"links-{hosts}x{each}.json" for hosts, each in LAYOUTS]
    flags = f"model --network {TESTNET} --json errors.json --measured"
    run("errors", "rondel", "bench", *flags.split(), *files)
    errors = json.loads((WORK / "errors.json").read_text())["errors"]
    body = [[size_text(e["size"]), f"{e['median']:+.0%}", f"{e['worst']:+.0%}"] for e in errors]
    table("errors", ["Size", "Median error", "Worst"], body)


def tcp_loopback() -> None:
    only_tcp = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp", "RONDEL_TRANSPORT": "tcp"}
    only_tcp["OMPI_MCA_btl_tcp_if_include"] = "lo"
    rows = []
    for part, sizes in enumerate(["-b 4 -e 1K -f 16", "-b 8K -e 1M -f 4", "-b 4M -e 16M -f 4"]):
        flags = f"allreduce {sizes} -n 100 --contenders auto,mpi"
        times = times_of(bench(f"tcp-loopback-{part}", flags, **only_tcp))
        for size, ours in times["auto"].items():
            theirs = times["mpi"][size]
            rows.append([size_text(size), number(ours), number(theirs), over(ours, theirs)])
    table("tcp-loopback", ["Size", "Rondel (µs)", "Open MPI (µs)", "/ Open MPI"], rows)


def tcp_links() -> None:
    flags = "allreduce -b 16M -e 16M -n 9 -w 2 --contenders auto,mpi,gloo"
    program, rows = (sys.executable, PROBES / "beside_mpi.py"), []
    for hosts, each in LAYOUTS:
        store = {"MASTER_ADDR": "h1", "MASTER_PORT": "29500"}
        times = times_of(bench(f"tcp-links-{hosts}x{each}", flags, hosts, each, program, **store))
        ours, *peers = (times[name][16 << 20] / 1e3 for name in ("auto", "mpi", "gloo"))
        layout = f"{hosts} \N{MULTIPLICATION SIGN} {each}"
        rows.append([layout, *(f"{time:.1f}" for time in (ours, *peers)), over(ours, *peers)])
    headers = ["Hosts and ranks", "Rondel (ms)", "Open MPI (ms)", "Gloo (ms)", "/ the better"]
    table("tcp-links", headers, rows)


def tcp_flows() -> None:
    command = *without_mpi(2), PROBES / "flows.py", "tcp-flows.json"
    run("tcp-flows", *command, hosts=2, rate="1gbit/250mbit")
    default, one = json.loads((WORK / "tcp-flows.json").read_text()).values()
    row = [number(1e3 * default), number(1e3 * one), over(default, one)]
    table("tcp-flows", ["Default flows (ms)", "One flow (ms)", "/ one flow"], [row])


def torchrun() -> None:
    launchers = {"torchrun": (*TORCHRUN, 2), "mpirun": (*MPIRUN, 2, sys.executable)}
    seconds: dict[str, dict[str, list[float]]] = {name: {} for name in launchers}
    for pair in range(4):
        folder, names = new_folder("two-jobs"), sorted(launchers, reverse=pair % 2 == 1)
        with ThreadPoolExecutor() as pool:
            probe = PROBES / "two_jobs.py", folder
            jobs = [
                pool.submit(run, name, *launchers[name], *probe, job, OMP_NUM_THREADS="1")
                for job, name in enumerate(names)
            ]
        for job in jobs:
            job.result()
        for name, by_size in zip(names, results_in(folder), strict=True):
            for size, turns in by_size.items():
                seconds[name].setdefault(size, []).extend(turns)
    rows = []
    for size in seconds["mpirun"]:
        times = [1e6 * statistics.median(seconds[name][size]) for name in launchers]
        rows.append([size_text(int(size)), *map(number, times), over(*times)])
    table("torchrun", ["Size", "torchrun (µs)", "mpirun (µs)", "torchrun / mpirun"], rows)


def start() -> None:
    names, rows = ("rondel", "gloo"), []
    for ranks in 2, 4:
        jobs = []
        for job in range(6):
            folder, order = new_folder("start"), names[:: -1 if job % 2 else 1]
            command = *TORCHRUN, ranks, PROBES / "start.py", folder, *order
            run(f"start-{ranks}", *command, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
            jobs.append(results_in(folder))
        times = [
            1e3 * statistics.median(max(r[name] for r in job) for job in jobs) for name in names
        ]
        rows.append([ranks, *map(number, times), over(*times)])
    table("start", ["Ranks", "`init()` (ms)", "Gloo (ms)", "/ Gloo"], rows)


def sockets() -> None:
    def typical_and_most(values: list[int]) -> str:
        return f"{statistics.median_low(values):,} / {max(values):,}"

    rows = []
    for hosts in 8, 16, 32, 64:
        command = *without_mpi(hosts), PROBES / "sockets.py", (folder := new_folder("sockets"))
        # So many ranks take a while to start on few cores.
        patience = {"HOROVOD_START_TIMEOUT": "120", "OMP_NUM_THREADS": "1"}
        run(f"sockets-{hosts}", *command, hosts=hosts, rate="none", **patience)
        ranks = results_in(folder)
        cells = [
            typical_and_most([rank[stage][key] for rank in ranks])
            for key in ("open", "control_bytes")
            for stage in ("init", "small", "large")
        ]
        rows.append([hosts, *cells, f"{max(rank['waiting'] for rank in ranks[1:]):.1%}"])
    stages = "4 B", "16 MiB"
    headers = ["Ranks", "Sockets: `init()`", *stages, "Bytes: `init()`", *stages, "Waiting"]
    table("sockets", headers, rows)


def backend() -> None:
    command = "rondel", "run", "-np", 2, sys.executable, PROBES / "backend.py", "backend.json"
    run("backend", *command, OMP_NUM_THREADS="1")
    results, rows = json.loads((WORK / "backend.json").read_text()), []
    for size, seconds in results["allreduce"].items():
        ours, gloo, direct = (1e6 * seconds[name] for name in ("rondel", "gloo", "direct"))
        times = map(number, (ours, gloo, direct))
        rows.append([size_text(int(size)), *times, over(ours, gloo), over(ours, direct)])
    headers = ["Size", "Rondel (µs)", "Gloo (µs)", "`hvd` (µs)", "/ Gloo", "/ `hvd`"]
    table("backend-allreduce", headers, rows)
    rows = []
    for row in results["steps"]:
        times = 1e3 * row["rondel"], 1e3 * row["gloo"]
        rows.append([row["way"], f"`{row['workload']}`", *map(number, times), over(*times)])
    table("backend-step", ["Step of", "Workload", "Rondel (ms)", "Gloo (ms)", "/ Gloo"], rows)


def frameworks() -> None:
    rows, titles = [], {"jax": "JAX", "tensorflow": "TensorFlow", "torch": "torch"}
    for kind, backend in [
        *((n, n) for n in ("jax", "tensorflow")),
        *(("keras", n) for n in titles),
    ]:
        name, variables = f"{kind}-{backend}", {"KERAS_BACKEND": backend}
        if backend == "tensorflow":
            variables["PYTHONPATH"] = f"{sys.prefix}/tensorflow"
        command = sys.executable, PROBES / "frameworks.py", kind, f"{name}.json"
        run(name, "rondel", "run", "-np", 2, *command, **variables)
        seconds = json.loads((WORK / f"{name}.json").read_text())
        others = [seconds.get(contender) for contender in ("alone", "own")]
        times = [number(1e3 * time) if time else "" for time in (seconds["rondel"], *others)]
        ratios = [over(seconds["rondel"], time) if time else "" for time in others]
        rows.append([("Keras on " if kind == "keras" else "") + titles[backend], *times, *ratios])
    headers = ["Step of", "Rondel (ms)", "No communication (ms)", "Its own (ms)"]
    table("frameworks", [*headers, "/ no communication", "/ its own"], rows)


def overlap() -> None:
    (row,) = bench("overlap", "step --workloads transformer -n 7 -w 2", 2, 1)["rows"]
    command = "rondel", "run", "-np", 2, "-H", "h1,h2", "--timeline-filename", "trace.json"
    run("traced", *command, sys.executable, "-c", TRACED, hosts=2, OMP_NUM_THREADS="1")
    parts = analyse(read(WORK / "trace.json")).mean
    assert parts is not None
    times = row["no_communication"], row["ddp"], row["rondel"]
    cells = [number(1e3 * t) for t in (*times, parts.hidden, parts.exposed)]
    headers = ["No communication", "DDP", "Rondel", "Hidden", "Exposed", "Rondel / DDP"]
    table("overlap", headers, [[*cells, over(row["rondel"], row["ddp"])]])


def slow_step() -> None:
    times = bench("slow-step", "slow-step -n 9", 2, 1)["seconds"]
    alone, hooks = times["no_communication"], (times["ddp_fp16"], times["ddp_power_sgd"])
    rows = [
        [f"`{name}`", number(1e3 * time), over(time, alone), over(time, *hooks)]
        for name, time in times.items()
    ]
    table("slow-step", ["", "ms", "/ no communication", "/ DDP's better hook"], rows)


def power_sgd() -> None:
    flags = "slow-step -n 21 --contenders ddp_fp16,ddp_power_sgd,power_sgd"
    found = bench("power-sgd", flags, 2, 1)
    alone, *hooks, ours = times = found["seconds"].values()
    ratios = over(ours, alone), over(ours, *hooks)
    headers = ["No communication", "DDP, float16", "DDP, PowerSGD", "`power_sgd`"]
    headers += ["/ no communication", "/ DDP's better hook"]
    table("power-sgd", headers, [[*(number(1e3 * time) for time in times), *ratios]])
    put(
        "headline-slow",
        f"- On two hosts with 1 Gbit/s links, a step with `power_sgd(4)` / DDP with its better "
        f"compression hook: {ratios[1]}, and / no communication: {ratios[0]}.",
    )


def digits() -> None:
    found = bench("digits", "digits", 2, 1)
    plain, body = found["rows"][0], []
    for row in found["rows"]:
        sizes = number(row["bytes"] / 1e6), number(plain["bytes"] / row["bytes"])
        ends = f"{row['accuracy']:.1%}", f"{row['seconds'][-1]:.2f}"
        body.append([f"`{row['method']}`", *sizes, *ends])
    table("digits", ["", "MB sent", "Times fewer", "Held-out accuracy", "Seconds"], body)
    plots.save(plots.digits(found), IMAGES / "slow-links.svg")


def model() -> None:
    run("model", "rondel", "bench", "model", "--plot", IMAGES / "model.svg", "--json", "model.json")
    work = json.loads((WORK / "model.json").read_text())["own_work"][3::3]
    rows = [[f"{row.pop('ranks'):,}", *(f"{1e3 * t:.2f}" for t in row.values())] for row in work]
    table("own-work", ["Ranks", "Planning", "One rank is late", "All calls differ"], rows)


def gpt2() -> None:
    example = sys.executable, ROOT / "examples/finetune_gpt2.py", "--model", "openai-community/gpt2"
    capped = "rondel", "run", "-np", 4, "prlimit", f"--data={1850 << 20}", *example
    for folder in "gpt2-checkpoint", "alone":
        shutil.rmtree(WORK / folder, ignore_errors=True)
    job = run("gpt2-2", *capped, "--shard", 2, "--steps", 4, OMP_NUM_THREADS="1")
    job += run("gpt2-3", *capped, "--shard", 3, "--steps", 8, OMP_NUM_THREADS="1")
    alone = run("gpt2-alone", *example, "--steps", 8, "--checkpoint", "alone")
    curves = (re.findall(r"step +\d+ +loss ([\d.]+)", log) for log in (alone, job))
    rows = [[step, *losses] for step, losses in enumerate(zip(*curves, strict=True), 1)]
    table("gpt2", ["Step", "Loss of one process", "Stage 2, and stage 3 from step 5"], rows)


def elastic() -> None:
    rows = []
    for hosts, each in (0, 2), (2, 1):
        for row in bench(f"commit-{hosts}", "commit -n 5", hosts, each)["rows"]:
            where = "Two hosts" if hosts else "One host"
            label = where + (", sharded" if row["contender"] == "sharded" else "")
            times = (f"{row[key]:.2f}" for key in ("copy", "commit", "counts", "cpu"))
            rows.append([label, *times, over(row["commit"], row["copy"])])
    headers = ["Two ranks", "Copy", "`commit()`", "Until it counts", "CPU time meanwhile"]
    table("commit", [*headers, "`commit()` / copy"], rows)
    run("recovery", "rondel", "bench", "recovery", "--json", "recovery.json")
    found = json.loads((WORK / "recovery.json").read_text())
    headers = ["Cold start", "After SIGKILL", "Difference", "Worst difference"]
    table("recovery", headers, [[f"{seconds:.1f}" for seconds in found.values()]])


SECTIONS = allreduce, collectives, calls, step, stages, memory, overhead, links, overlap, servers
SECTIONS += tcp_loopback, tcp_links, tcp_flows, torchrun, start, sockets, backend, frameworks
SECTIONS += slow_step, power_sgd, digits, model, gpt2, elastic

if __name__ == "__main__":
    known = {section.__name__: section for section in SECTIONS}
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"there is no section {unknown.pop()!r}: choose from {', '.join(known)}")
    for folder in WORK, IMAGES:
        folder.mkdir(parents=True, exist_ok=True)
    for chosen in sys.argv[1:] or known:
        known[chosen]()
