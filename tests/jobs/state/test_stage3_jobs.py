"""Whole jobs at stage 3: the memory of a save and a load, and jobs that lose a rank."""

import re
import runpy

import pytest
import safetensors.torch
import torch
from harness import elastic

import rondel.torch as hvd

pytestmark = pytest.mark.thorough

MEMORY = """
    import ctypes, re, torch
    from pathlib import Path
    import rondel.torch as hvd

    def peak():
        return 1024 * int(re.findall(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[0])

    def restart_peak():
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        return peak()

    def measure(name, action):
        restart_peak()
        result = action()
        most = max(hvd.allgather_object(peak() - before))
        if hvd.rank() == 0 and layers > 2:
            print(f"{name}: {most / (layers * 1024 * 1025):.2f} bytes")
        return result

    def train():
        optimizer.zero_grad()
        model(torch.randn(4, 1024)).square().mean().backward()
        optimizer.step()

    def build():
        with torch.device("meta"):
            model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(layers)))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        return model, hvd.distribute(model, optimizer, shard=3)

    hvd.init()
    for layers in 2, 96:  # The first model pays for what is loaded only once.
        before = restart_peak()
        model, optimizer = measure("build", build)
        measure("train", lambda: (train(), train()))
        measure("save", lambda: hvd.save_checkpoint("saved", model, optimizer))
        measure("load", lambda: hvd.load_checkpoint("saved", model, optimizer))
        measure("export", lambda: hvd.export_weights("exported", model))
        measure("load_weights", lambda: hvd.load_weights("exported", model))
        measure("resume", train)
        saving = lambda: hvd.save_checkpoint("saved", model, optimizer, background=True).wait()
        measure("background", saving)
"""


def test_saving_and_loading_need_no_more_memory_than_training(program):
    job = program(MEMORY, ranks=4, timeout=240)
    assert job.status == 0, job.output
    peaks = {name: float(size) for name, size in re.findall(r"(\w+): ([\d.]+) bytes", job.output)}
    print(peaks)
    assert peaks.pop("background") <= peaks["train"] + 3.1
    assert len(peaks) == 7 and max(peaks.values()) <= min(peaks["train"] + 0.1, 5.5)


CAPPED = """
    import re, resource, torch
    from pathlib import Path
    import rondel.torch as hvd

    for width in 8, 4096:  # The first model pays for what is loaded only once.
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4)))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        optimizer = hvd.distribute(model, optimizer, shard={stage})
        model(torch.randn(4, width)).square().mean().backward()
        optimizer.step()
        if width > 8:
            used = re.findall(r"VmData:\\s*(\\d+)", Path("/proc/self/status").read_text())[0]
            resource.setrlimit(resource.RLIMIT_DATA, [1024 * int(used) + (48 << 20)] * 2)
        hvd.save_checkpoint(f"saved{{width}}", model, optimizer, {{"seed": torch.ones(2)}})
        assert hvd.load_checkpoint(f"saved{{width}}", model, optimizer)["seed"].tolist() == [1, 1]
"""


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_saving_and_loading_fit_under_a_limit_on_data_at_which_training_fits(program, stage):
    job = program(CAPPED.format(stage=stage), ranks=2)
    assert job.status == 0, job.output


TRAIN = """
import os, pathlib, signal, sys, time, torch

def made():
    torch.manual_seed(0)
    blocks = [torch.nn.Sequential(torch.nn.Linear(7, 7), torch.nn.Tanh()) for _ in range(3)]
    model = torch.nn.Sequential(*blocks, torch.nn.Linear(7, 1)).double()
    return model, torch.optim.AdamW(model.parameters(), lr=0.05)

def step(model, optimizer, number, rank=0, size=1):
    rows = torch.randn(12, 7, generator=torch.Generator().manual_seed(number)).double()
    optimizer.zero_grad()
    (model(rows[rank::size]) - rows[rank::size, :1]).square().mean().backward()
    optimizer.step()

def train(state):
    rank, size = hvd.rank(), hvd.size()
    if rank == 0:
        print(f"from step {state.step} on {size} ranks")
    while state.step < 12:
        step(state.model, state.optimizer, state.step, rank, size)
        state.step += 1
        state.commit()
        if (state.step, rank) == (3, 1) and not os.path.exists("killed"):
            pathlib.Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if state.step in (6, 9):
            if rank == 0:
                pathlib.Path("new").write_text("localhost:3" if state.step == 6 else "localhost:1")
                os.replace("new", "hosts")
            for _ in range(600):
                state.check_host_updates()
                time.sleep(0.05)

if __name__ == "__main__":
    import rondel.torch as hvd

    model, optimizer = made()
    optimizer = hvd.distribute(model, optimizer, shard=int(sys.argv[1]))
    hvd.elastic.run(train)(hvd.elastic.TorchState(model, optimizer, step=0))
    hvd.export_weights("weights.safetensors", model)
"""


@pytest.mark.parametrize(("stage", "transport"), [(1, "tcp"), (2, "tcp"), (2, "auto"), (3, "auto")])
def test_an_elastic_job_loses_a_rank_grows_and_shrinks(tmp_path, stage, transport):
    script = (
        f"rondel run -np 2 --min-np 1 --host-discovery-script ./discover python train.py {stage}"
    )
    files = {"train.py": TRAIN, "hosts": "localhost:2"}
    job = elastic.run(
        script, tmp_path, files=files, env={"RONDEL_TRANSPORT": transport}, timeout=240
    )
    assert job.status == 0, job.output
    first, killed, *changes = elastic.launches(job)
    assert (first, changes) == ((0, 2), [(6, 3), (9, 1)]) and killed in [(2, 2), (3, 2)]
    alone = runpy.run_path(str(tmp_path / "train.py"))
    model, optimizer = alone["made"]()
    for number in range(12):
        alone["step"](model, optimizer, number)
    found = safetensors.torch.load_file(tmp_path / "weights.safetensors")
    torch.testing.assert_close(found, dict(model.state_dict()), rtol=0, atol=1e-11)


def test_a_background_save_that_is_killed_leaves_the_earlier_checkpoint(program, tmp_path):
    source = """
        import os, torch
        import rondel.torch as hvd

        model = torch.nn.Linear(50, 50)
        optimizer = hvd.distribute(model, torch.optim.Adam(model.parameters()), shard=3)
        for step in (1, 2):
            model(torch.ones(50) * hvd.rank()).sum().backward()
            optimizer.step()
            extra = model.weight.full_tensor(), optimizer.state_dict()["state"]
            hvd.save_checkpoint("saved", model, optimizer, extra, background=True).wait()
            if hvd.rank() == 1:
                os.fsync = lambda file: (os.ftruncate(file, 99), os.kill(os.getpid(), 9))
    """
    assert program(source).status != 0
    assert len(list(tmp_path.glob("saved/save-*"))) == 2
    optimizer = torch.optim.Adam((model := torch.nn.Linear(50, 50)).parameters())
    weight, state = hvd.load_checkpoint(tmp_path / "saved", model, optimizer)
    assert torch.equal(model.weight, weight) and state[0]["step"] == 1
    torch.testing.assert_close(optimizer.state_dict()["state"], state, rtol=0, atol=0)
