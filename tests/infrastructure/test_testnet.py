"""The hosts of tests/testnet must be as far apart as real ones, or tests of links mean nothing."""

from harness import shell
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
