"""`make gpu-wheels`, and then `make gpu-verdict` on the stand-in, with no network and no MPI."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUDGET = 660  # two cores take several minutes over the build alone
CUT_OFF = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)),
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        **options,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def clone(folder):
    """A fresh clone, with the changes that are not committed yet."""
    run("git", "clone", "--quiet", "--no-checkout", ROOT, folder)
    run("git", "reset", "--quiet", cwd=folder)
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


@pytest.mark.thorough
@pytest.mark.timeout(BUDGET + 900)
def test_two_commands_give_the_verdict_on_a_bare_machine(tmp_path):
    bare = {"PATH": "/usr/bin:/bin:/usr/sbin:/sbin", "HOME": str(tmp_path)}
    bare["PIP_CONFIG_FILE"] = os.devnull  # or pip might find wheels elsewhere on the disk
    if subprocess.run(["env", *CUT_OFF, "true"], env=bare).returncode:
        pytest.skip("this machine cannot make a network namespace")
    outer = "MAKE", "ARGS", "PYTHONPATH"  # `make test-all` exports its ARGS.
    online = {k: v for k, v in os.environ.items() if not k.startswith(outer)}
    (torch,) = (line for line in (ROOT / "requirements-dev.txt").open() if line[:6] == "torch=")
    python = tmp_path / "only-torch/bin/python"
    run(sys.executable, "-m", "venv", python.parents[1])
    run(python, "-m", "pip", "install", "--quiet", torch, env=online)

    folder, make = clone(tmp_path / "clone"), ["make", "GPU=standin", f"PYTHON={python}"]
    print(run(*make, "gpu-wheels", cwd=folder, env=online))
    shutil.rmtree(folder / ".venv")
    started = time.monotonic()
    print(run(*CUT_OFF, *make, "gpu-verdict", f"BUDGET={BUDGET}", cwd=folder, env=bare))
    assert time.monotonic() - started < BUDGET

    files = {file.name: file.read_text() for file in (folder / "gpu-results").iterdir()}
    assert len(files) <= 8
    assert "held-out images" in files["tests.log"]
    assert "meaningless for speed" in files["summary.txt"]
    results = json.loads(files["results.json"])
    stages = {stage["name"]: stage for stage in results["stages"]}
    for name in ("training job", "GPU cases at 2-nccl", "GPU cases at 2-mpi"):
        assert stages[name]["outcome"] == "passed"
        assert "passed" in stages[name]["tests"].values()
    assert len({figure["target"] for figure in results["figures"]}) == 4
    assert {(f["card"], f["verdict"]) for f in results["figures"]} == {
        ("stand-in", "not measurable")
    }
