"""The trainers' examples, run as a user runs them."""

import re
import shlex
from pathlib import Path

import pytest
from harness import shell

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"

pytestmark = pytest.mark.thorough


def accuracy_of(example, folder, flags=""):
    script = f"rondel run -np 2 python {shlex.quote(str(EXAMPLES / example))} {flags}"
    job = shell.run(script, folder, env={"HF_HUB_OFFLINE": 1}, timeout=240)
    assert job.status == 0, job.output
    (accuracy,) = re.findall(r"accuracy: ([\d.]+)%", job.output)
    return float(accuracy)


@pytest.mark.parametrize("example", ["lightning_digits.py", "accelerate_digits.py"])
def test_the_digits_are_learnt(example, tmp_path):
    assert 93 <= accuracy_of(example, tmp_path) <= 100


def test_gpt2_learns_to_count_and_saves(tmp_path):
    assert accuracy_of("transformers_counting.py", tmp_path) >= 99
    assert (tmp_path / "counting/checkpoint-60/optimizer.pt").exists()
