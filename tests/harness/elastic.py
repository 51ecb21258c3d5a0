"""A small elastic program, and how to disturb it. It needs no torch, so a launch is quick."""

import re
import textwrap

import numpy as np

from harness import shell

_TRAIN = """
import os, pathlib, signal, socket, subprocess, sys, time
import numpy as np
import rondel
from rondel._elastic.commits import store
from rondel.common.elastic import ObjectState, run_fn

def once(name):
    try:
        os.close(os.open(f"{FOLDER}/{name}.done", os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True

def settle():
    store.wait_until_written()
    time.sleep(0.5)  # Rank 0 tells the launcher that the commit counts.

def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)

def hosts(text):
    pathlib.Path(FOLDER, "hosts.new").write_text(text)
    os.replace(f"{FOLDER}/hosts.new", f"{FOLDER}/hosts")

def until_the_launch_ends(state):
    for _ in range(600):
        state.check_host_updates()
        time.sleep(0.05)
    raise AssertionError("nothing has happened")

def disturb(state, step):
%s

@run_fn
def train(state):
    if rank == 0:
        print(f"from step {state.step} on {size} ranks, after {state.resets} resets")
    while state.step < %d:
        rows = np.random.RandomState(state.step).randn(12, 20_000)[rank::size]
        gradient = (state.weights - rows).sum(axis=0) / 12
        state.weights -= 0.1 * rondel.allreduce(gradient, op=rondel.Sum)
        state.step += 1
        state.commit()
        disturb(state, state.step)

FOLDER = os.path.dirname(os.path.abspath(__file__))
rondel.init()
rank, size, host = rondel.rank(), rondel.size(), socket.gethostname()
state = ObjectState(weights=np.zeros(20_000), step=0, resets=0)
state.register_reset_callbacks([lambda: setattr(state, "resets", state.resets + 1)])
train(state)
if rank == 0:
    np.save(f"{FOLDER}/weights.npy", state.weights)
"""
DISCOVER = '#!/bin/sh\ncat "$(dirname "$0")/hosts"\n'
STEPS = 12


def run(script, folder, disturb="pass", files=None, env=None, timeout=90, **options):
    """`disturb` is the body of a function that every rank calls after each commit."""
    __tracebackhide__ = True
    source = _TRAIN % (textwrap.indent(textwrap.dedent(disturb), "    "), STEPS)
    (folder / "tmp").mkdir(exist_ok=True)
    env = {"TMPDIR": folder / "tmp", "DISK": folder / "tmp", "OMP_NUM_THREADS": 1} | (env or {})
    files = {"train.py": source, "discover": DISCOVER} | (files or {})
    return shell.run(script, folder, env=env, files=files, timeout=timeout, **options)


def launches(job):
    """The first step and the number of ranks of each launch that got as far as training."""
    return [tuple(map(int, x)) for x in re.findall(r"from step (\d+) on (\d+) ranks", job.output)]


def assert_trained(job, folder):
    __tracebackhide__ = True
    assert job.status == 0, job.output
    weights = np.zeros(20_000)
    for step in range(STEPS):
        weights -= 0.1 * (weights - np.random.RandomState(step).randn(12, 20_000).mean(axis=0))
    np.testing.assert_allclose(np.load(folder / "weights.npy"), weights, rtol=0, atol=1e-12)


def resuming(job):
    """The one command that the job has printed for resuming it."""
    (command,) = re.findall(r"To resume:\n  (.*)", job.output)
    return command


def left_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.glob("tmp*/rondel-*"))
