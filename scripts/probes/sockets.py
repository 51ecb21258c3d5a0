"""Counts a rank's sockets and set-up traffic as a job goes on, and the CPU time of a wait.

Usage: sockets.py FOLDER. Each rank leaves its figures there.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
from meeting import meet

import rondel
from rondel import _core

SIZES = {"small": 4, "large": 16 << 20}
SECONDS_OF_A_WAIT = 5

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    rondel.init()
    rank, size, found = rondel.rank(), rondel.size(), {}

    def count(stage: str) -> None:
        # A barrier of Rondel's would open sockets, and so would a peer that ran ahead.
        meet(folder / f"before-{stage}", str(rank), size)
        found[stage] = _core.socket_statistics()
        meet(folder / f"after-{stage}", str(rank), size)

    count("init")
    for stage, nbytes in SIZES.items():
        total = rondel.allreduce_(np.full(nbytes // 4, rank, np.float32), op=rondel.Sum)
        assert (total == sum(range(size))).all()
        count(stage)
    used, start = time.process_time(), time.monotonic()
    time.sleep(SECONDS_OF_A_WAIT if rank == 0 else 0)
    rondel.barrier()
    found["waiting"] = (time.process_time() - used) / (time.monotonic() - start)
    (folder / f"{rank}.json").write_text(json.dumps(found))
