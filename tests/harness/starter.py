"""Starts ranks without MPI, and waits for all of them. Usage: starter.py WAY HOST,... COMMAND...

`torchrun` starts one agent on each host. `hand` sets torch's variables, and `store` those of
Rondel's own store, which spares NumPy ranks the import of torch. With those two, nothing but Rondel
ends a rank when another has failed. A host is "here", or one of tests/testnet.
"""

import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

TESTNET = str(Path(__file__).resolve().parents[1] / "testnet")


def start(host, command, variables):
    words = (
        command if host in ("here", "h1") else [TESTNET, "on", host, f"exec {shlex.join(command)}"]
    )
    return subprocess.Popen(words, env=os.environ | {k: str(v) for k, v in variables.items()})


def wait_for(running):
    """The statuses in their order. Rondel cannot end a frozen rank, so those are killed last."""
    statuses, frozen = [], set()
    while running - frozen:
        pid, status = os.waitpid(-1, os.WUNTRACED)
        if os.WIFSTOPPED(status):
            frozen.add(pid)
        else:
            running.remove(pid)
            statuses.append(os.waitstatus_to_exitcode(status))
    for pid in running:
        os.kill(pid, signal.SIGKILL)
    return statuses


def main(way, hosts, command):
    nodes = list(dict.fromkeys(hosts))
    master = "127.0.0.1" if hosts[0] == "here" else hosts[0]
    with socket.socket() as reservation:  # While it is bound, no other job picks the port.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        if way == "torchrun":
            agent = [str(Path(sys.executable).with_name("torchrun")), "--no-python"]
            agent += [f"--nnodes={len(nodes)}", f"--master-addr={master}", f"--master-port={port}"]
            agent += shlex.split(os.environ.get("TORCHRUN_FLAGS", ""))
            processes = [
                start(
                    n,
                    [*agent, f"--node-rank={i}", f"--nproc-per-node={hosts.count(n)}", *command],
                    {},
                )
                for i, n in enumerate(nodes)
            ]
        else:
            shared = {"WORLD_SIZE": len(hosts), "MASTER_ADDR": master, "MASTER_PORT": port}
            if way == "store":
                shared |= {
                    "_RONDEL_STORE": f"{port} {master}",
                    "RONDEL_SECRET": secrets.token_hex(16),
                }
            processes = [start(host, command, shared | {"RANK": r}) for r, host in enumerate(hosts)]
        statuses = wait_for({process.pid for process in processes})
    first = next(filter(None, statuses), 0)
    return first if first >= 0 else 128 - first


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2].split(","), sys.argv[3:]))
