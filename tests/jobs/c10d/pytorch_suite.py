"""Runs the `distributed_test.py` of torch's wheel, and writes each case's outcome as JSON.

Usage: WORLD_SIZE=N pytorch_suite.py FILE POSE BACKEND [PATTERN...]

The suite chooses its cases by the back end's name. So it is told that the back end is POSE, while
every group that it asks of that back end is made by BACKEND.
"""

import fnmatch
import json
import multiprocessing
import os
import sys
import unittest
from pathlib import Path

import torch.distributed as dist

file, pose, backend, *patterns = sys.argv[1:]
os.environ["BACKEND"] = pose
del sys.argv[1:]


def replace_backend(module, name, place):
    plain = getattr(module, name)

    def call(*args, **kwargs):
        args = list(args)
        where, key = (args, place) if len(args) > place else (kwargs, "backend")
        if (len(args) > place or key in kwargs) and where[key] == pose:
            where[key] = dist.Backend(backend)
        return plain(*args, **kwargs)

    setattr(module, name, call)


replace_backend(dist, "init_process_group", 0)
replace_backend(dist.distributed_c10d, "_new_process_group_helper", 3)

from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

import rondel.torch  # noqa: E402, F401 (so that no rank has to import it)


class Cases(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)


outcomes = {}
Cases.setUpClass()
for name in unittest.TestLoader().getTestCaseNames(Cases):
    if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or ["*"]):
        Cases(name).run(result := unittest.TestResult())
        problems = [text for _, text in result.errors + result.failures]
        outcomes[name] = "\n".join(problems) or ("skipped" if result.skipped else "passed")
        Path(file).write_text(json.dumps(outcomes, indent=1))
