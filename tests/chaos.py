"""Kills an elastic job's ranks at random moments, and compares its weights with one process's.

    chaos.py KILLS [SEED]

The optimizer is sharded, every step is a commit, and the number of ranks changes on the way. So
kills fall in steps, commits, pauses and launches.
"""

import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BATCH, SAMPLES = 12, 96


def build():
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 512), torch.nn.Tanh(), torch.nn.Linear(512, 8)
    model = torch.nn.Sequential(*layers).double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    data = torch.randn(2, SAMPLES, 8, dtype=torch.float64)

    def step(indices):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(data[0, indices]), data[1, indices]).backward()
        optimizer.step()
        schedule.step()

    return model, optimizer, schedule, step


def rank(folder):
    print(f"rank pid {os.getpid()}.")
    import torch

    import rondel.torch as hvd

    model, optimizer, schedule, step = build()
    optimizer = hvd.distribute(model, optimizer, shard=True)
    sampler = hvd.elastic.ElasticSampler(range(SAMPLES))

    @hvd.elastic.run
    def train(state):
        print("training")
        while sampler.processed_num or not hvd.broadcast_object((folder / "enough").exists()):
            sampler.set_epoch(sampler.epoch)
            for index, batch in enumerate(torch.utils.data.BatchSampler(sampler, share, False)):
                step(batch)
                sampler.record_batch(index, share)
                state.commit()
            sampler.set_epoch(sampler.epoch + 1)

    share = BATCH // hvd.size()
    train(hvd.elastic.TorchState(model, optimizer, sampler=sampler, schedule=schedule))
    if hvd.rank() == 0:
        torch.save((sampler.epoch, model.state_dict()), folder / "result.pt")


def kill(job, folder, kills, draw):
    log, done, seen = folder / "log", 0, 0
    while done < kills:
        assert job.poll() is None, log.read_text()
        time.sleep(0.02)
        launches = log.read_text().split("launching again")
        pids = re.findall(r"rank pid (\d+)\.", launches[-1])
        if len(launches) == seen or not pids:
            continue
        in_start = done % 3 == 1
        if not in_start and "training" not in launches[-1]:
            continue
        if draw.random() < 0.3:
            (folder / "new").write_text(f"localhost:{draw.choice([2, 3])}")
            (folder / "new").replace(folder / "hosts")
        time.sleep(draw.uniform(0, 4 if in_start else 1.2))
        seen = len(launches)
        if log.read_text().count("launching again") + 1 == seen:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(draw.choice(pids)), signal.SIGKILL)
                done += 1
    (folder / "enough").touch()


def main(kills, seed):
    with tempfile.TemporaryDirectory() as name, open(f"{name}/log", "w") as log:
        folder = Path(name)
        (folder / "hosts").write_text("localhost:2")
        flags = "-np", "2", "--host-discovery-script", f"cat {folder}/hosts"
        command = sys.executable, "-m", "rondel.cli", "run", *flags, sys.executable, __file__, name
        variables = os.environ | {"TMPDIR": name}  # A job that fails keeps its commits there.
        with subprocess.Popen(command, stdout=log, stderr=log, env=variables) as job:
            try:
                kill(job, folder, kills, random.Random(seed))
                assert job.wait(120) == 0, (folder / "log").read_text()
            finally:
                job.send_signal(signal.SIGINT)  # SIGTERM would wait for a commit.
        import torch

        epochs, weights = torch.load(folder / "result.pt")
        launches = (folder / "log").read_text().count("launching again") + 1
    model, _, _, step = build()
    for epoch in range(epochs):
        random.Random(epoch).shuffle(order := list(range(SAMPLES)))
        for start in range(0, SAMPLES, BATCH):
            step(order[start : start + BATCH])
    assert epochs > 0
    torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=1e-9)
    print(f"{kills} kills, {launches} launches, {epochs} epochs: the weights are one process's")


if __name__ == "__main__":
    if sys.argv[1].isdecimal():
        main(int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0)
    else:
        rank(Path(sys.argv[1]))
