"""Times `init()` and torch's `init_process_group("gloo")` under torchrun.

Usage: start.py FOLDER CONTENDER... Each contender starts and ends before the next one starts. Each
rank leaves its seconds in FOLDER.
"""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path

import torch.distributed as dist
from meeting import meet

import rondel.torch as hvd

CONTENDERS = {
    "rondel": (hvd.init, hvd.shutdown),
    "gloo": (partial(dist.init_process_group, "gloo"), dist.destroy_process_group),
}

if __name__ == "__main__":
    folder, rank, size = Path(sys.argv[1]), os.environ["RANK"], int(os.environ["WORLD_SIZE"])
    seconds = {}
    for name in sys.argv[2:]:
        begin, end = CONTENDERS[name]
        meet(folder / f"before-{name}", rank, size)
        start = time.perf_counter()
        begin()
        seconds[name] = time.perf_counter() - start
        meet(folder / f"after-{name}", rank, size)
        end()
    (folder / f"{rank}.json").write_text(json.dumps(seconds))
