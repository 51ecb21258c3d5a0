"""The hosts of tests/testnet must be as far apart as real ones, or tests of links mean nothing."""

import sys

from harness import launcher, shell
from harness.launcher import TESTNET

SENDER = """
    import os
    from pathlib import Path
    from mpi4py import MPI

    world, data = MPI.COMM_WORLD, bytearray(1 << 20)
    world.Send(data, 1) if world.rank == 0 else world.Recv(data, 0)
    world.Barrier()
    if world.rank == 1:
        received = Path("/sys/class/net/eth0/statistics/rx_bytes").read_text()
        os.write(1, f"received {received}".encode())
"""

# h1 listens, and prints the Mbit/s at which 1, 4 and 8 flows from h2 arrive.
FLOWS = """
import socket, subprocess, sys, time
from concurrent.futures import ThreadPoolExecutor

ADDRESS, COUNTS = ("10.77.0.1", 5000), (1, 4, 8)

def send(flow):
    with flow:
        flow.sendall(flow.recv(1) * 1_500_000)

def receive(flow):
    flow.sendall(b"x")
    return len(flow.makefile("rb").read())

with ThreadPoolExecutor(8) as pool:
    if socket.gethostname() == "h2":
        for count in COUNTS:
            list(pool.map(send, [socket.create_connection(ADDRESS) for _ in range(count)]))
    else:
        server = socket.create_server(ADDRESS)
        with subprocess.Popen([sys.argv[1], "on", "h2", sys.executable, __file__]):
            for count in COUNTS:
                flows = [server.accept()[0] for _ in range(count)]
                start = time.monotonic()
                size = sum(pool.map(receive, flows))
                print(8 * size / (time.monotonic() - start) / 1e6)
"""


def test_bytes_cross_the_link_under_mpich(program):
    job = program(SENDER, mpi="mpich", hosts=["h1", "h2"])
    assert job.status == 0, job.output
    assert int(job.output.partition("received ")[2].split()[0]) > 1 << 20


def test_only_one_hosts_processes_share_memory(tmp_path):
    look = "echo $(readlink /proc/self/ns/ipc) $(ls /dev/shm)"
    script = f"""
        touch /dev/shm/one; {TESTNET} on h2 touch /dev/shm/two
        {look}
        for host in h1 h2 h2; do {TESTNET} on $host '{look}'; done"""
    job = shell.run(script, tmp_path, hosts=2)
    h1, h1_again, h2, h2_again = (line.split() for line in job.output.splitlines())
    assert (h1, h2) == (h1_again, h2_again)
    assert h1[0] != h2[0] and (h1[1:], h2[1:]) == (["one"], ["two"])


def test_a_capped_flow_gets_its_rate_and_many_flows_get_the_links(launch, tmp_path):
    (tmp_path / "flows.py").write_text(FLOWS)
    launcher._network(["h1"])  # skips if there can be no hosts
    command = [TESTNET, "run", 2, "80mbit/20mbit", sys.executable, "flows.py", TESTNET]
    job = launch(command, mpi=None, cwd=tmp_path)
    assert job.status == 0, job.output
    one, four, eight = map(float, job.output.split())
    # A busy machine can only lower a rate, so the lower bounds leave more room.
    assert one < 22 and four > 2 * 22 and 2 * 22 < eight < 88, job.output
