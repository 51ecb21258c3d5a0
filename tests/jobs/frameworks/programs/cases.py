"""Runs a program's cases on every rank, and lets the ranks compare notes without Rondel or torch.

`python in_jax.py` runs the cases that are marked `quick`. `all`, or names, choose others.
"""

import contextlib
import hashlib
import importlib.machinery
import itertools
import json
import os
import pickle
import sys
import time
from pathlib import Path

import numpy as np

_cases, _quick, _notes = {}, [], itertools.count()


def forbid(package):
    """Make the package impossible to find, as if it were not installed."""
    find = importlib.machinery.PathFinder.find_spec

    def find_others(name, *args, **kwargs):
        return None if name == package else find(name, *args, **kwargs)

    importlib.machinery.PathFinder.find_spec = find_others


def case(function):
    _cases[function.__name__] = function
    return function


def quick(function):
    _quick.append(function.__name__)
    return case(function)


def main():
    import rondel

    names = {(): _quick, ("all",): _cases}.get(tuple(sys.argv[1:]), sys.argv[1:])
    for name in names:
        start = time.monotonic()
        _cases[name]()
        gather(None)
        if rondel.rank() == 0:
            print(f"passed {name} in {time.monotonic() - start:.1f} s\n", end="", flush=True)
    print(f"rank {rondel.rank()} has passed all\n", end="", flush=True)


def gather(value):
    """Every rank's `value`, through files in the working directory."""
    import rondel

    number = next(_notes)
    paths = [Path(f"note-{number}-{rank}") for rank in range(rondel.size())]
    (draft := Path(f"draft-{os.getpid()}")).write_bytes(pickle.dumps(value))
    draft.rename(paths[rondel.rank()])
    while not all(path.exists() for path in paths):
        time.sleep(1e-3)
    return [pickle.loads(path.read_bytes()) for path in paths]


def assert_same_bits(arrays):
    digests = gather([hashlib.sha256(np.asarray(one).tobytes()).digest() for one in arrays])
    assert all(own == digests[0] for own in digests), "the ranks have different bits"


def assert_close(actual, expected, tolerance=1e-5):
    assert len(actual) == len(expected) > 0
    for have, want in zip(actual, expected, strict=True):
        have, want = np.asarray(have, np.float64), np.asarray(want, np.float64)
        assert have.shape == want.shape and np.isfinite(want).all(), (have.shape, want.shape)
        np.testing.assert_allclose(have, want, rtol=tolerance, atol=tolerance)


def sample(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@contextlib.contextmanager
def raises(kind, *words):
    try:
        yield
    except kind as error:
        assert all(word in str(error) for word in words), error
    else:
        raise AssertionError(f"no {kind} was raised")


def line():
    """The caller's place, as Rondel's errors show it."""
    frame = sys._getframe(1)
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def names_in_timeline(action):
    """Run the action. Rank 0 gets the name of each call that any rank has made meanwhile."""
    import rondel

    rondel.start_timeline("timeline.json")
    action()
    rondel.barrier()
    time.sleep(0.3)  # The ranks send their events to rank 0 ten times a second.
    rondel.stop_timeline()
    gather(None)
    events = json.loads(Path("timeline.json").read_text()) if rondel.rank() == 0 else []
    return [event.get("name") for event in events]
