"""This module checks this host, and then runs a small allreduce on the job's hosts."""

import os
import sys
import time
from collections.abc import Iterator

import numpy as np

from rondel import RondelError, Sum, allreduce_, barrier, describe, init, rank, size
from rondel._bootstrap import mpi
from rondel._run import driver
from rondel._runtime import world
from rondel.doctor import findings, host_info
from rondel.doctor.findings import Finding
from rondel.launch import mpirun, plan, slurm
from rondel.launch.config import LaunchConfig
from rondel.launch.hosts import Host, total_slots
from rondel.launch.output import CapturedOutput

_TIMEOUT = 30
"""The job gets so many seconds, on top of the time that its ranks may take to start."""


def run(config: LaunchConfig) -> Iterator[Finding]:
    """Yield the findings as they are made. The config gives the hosts and how to reach them."""
    own = host_info.collect()
    try:
        uses_mpi = plan.uses_mpi(config, os.environ)
    except RondelError:  # The user has asked for MPI, and the findings say which part is missing.
        uses_mpi = True
    yield from findings.of_host(own, uses_mpi=uses_mpi)
    if not uses_mpi:
        yield Finding("Ranks meet", "without MPI, through Rondel's own launcher")
        yield from _try_a_job(config, own, uses_mpi=False)
        return
    yield Finding("Ranks meet", "through MPI")
    try:
        launcher = mpirun.find(os.environ)
    except RondelError as error:
        yield Finding("MPI launcher", "none can be used", str(error)[0].upper() + str(error)[1:])
    else:
        yield Finding("MPI launcher", f"{launcher}, {launcher.path}")
        if own.mpi.version:
            vendor, version = mpi.vendor()
            yield (pairing := findings.of_pairing(vendor, version, launcher))
            if not pairing.remedy:
                yield from _try_a_job(config, own, uses_mpi=True)
                return
    yield Finding("Allreduce", "not tried, since MPI cannot start a job")


def _try_a_job(
    config: LaunchConfig, own: host_info.HostInfo, *, uses_mpi: bool
) -> Iterator[Finding]:
    hosts = config.hosts or slurm.allocation(os.environ) or [Host("localhost", 2)]
    hosts = [Host(host.name, 2 if len(hosts) == 1 else min(host.slots, 2)) for host in hosts]
    command = driver.worker_command(sys.executable)
    config = config._replace(command=command, num_proc=total_slots(hosts), hosts=hosts)
    output, timeout = CapturedOutput(), (config.start_timeout or 30) + _TIMEOUT
    try:
        results = driver.call(config, (_on_each_rank, (), {}), output=output, timeout=timeout)
    except Exception as error:
        is_a_ranks = isinstance(error.__cause__, driver.RankTraceback)
        if not is_a_ranks and not isinstance(error, RondelError):
            raise
        said = output.data.decode(errors="replace").strip().splitlines()[:20]
        remedy = "Fix the cause above, then run this again with --verbose to see the command."
        if len(hosts) > 1:
            remedy += (
                " If the ranks start but cannot talk, open the hosts' firewalls to each other, "
                "and name their common subnet with --network-interfaces."
            )
        yield Finding("Allreduce", "\n".join([f"failed: {error}", *said]), remedy)
        return
    infos, networks, paths, are_right, seconds = zip(*results, strict=True)
    yield from findings.of_cluster(own, infos, uses_mpi=uses_mpi)
    yield findings.of_networks({i.host: name for i, name in zip(infos, networks, strict=True)})
    if wrong := [index for index, is_right in enumerate(are_right) if not is_right]:
        remedy = f"Try RONDEL_TRANSPORT={'mpi' if uses_mpi else 'tcp'}, and report this bug."
        yield Finding("Allreduce", f"a wrong sum on ranks {wrong}", remedy)
    else:
        text = f"right on every rank, 1 MiB in {max(seconds) * 1e3:.2f} ms\n{paths[0]}"
        yield Finding("Allreduce", text)


def _on_each_rank() -> tuple[host_info.HostInfo, str, str, bool, float]:
    """Return the host's facts, its network, the data's path, the sums' check and the best time."""
    init()
    base = np.arange(1 << 18, dtype=np.int32) % 101
    is_right, times = True, []
    for _ in range(3):
        data = base + rank()
        barrier()
        start = time.perf_counter()
        allreduce_(data, op=Sum)
        times.append(time.perf_counter() - start)
        is_right &= np.array_equal(data, base * size() + sum(range(size())))
    network = world.current().bootstrap.network_name
    return host_info.collect(), network, describe(), is_right, min(times)
