"""No job exits with success before its replicas have been compared."""

import pytest

SCRIPT = """
import torch
import rondel.torch as hvd

def steps(count):
    for _ in range(count):
        optimizer.zero_grad()
        model(torch.full([1, 2], hvd.rank() + 1.0)).sum().backward()
        optimizer.step()

model = torch.nn.Linear(2, 1)
optimizer = hvd.distribute(model, torch.optim.SGD(model.parameters(), lr=0.1))
steps(5)
other = {name: value + 1 for name, value in model.state_dict().items()}
"""
LOAD = "if hvd.rank() == 0: model.load_state_dict(other)\n"


ENDINGS = {
    "plain": "",
    "dropped": "del model, optimizer",
    "collected": "optimizer.me = optimizer\ndel model, optimizer\nimport gc\ngc.collect()",
    "load": LOAD,
}


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_drift_in_the_last_steps_fails_the_job(program, ending):
    job = program(SCRIPT + LOAD + "steps(1)\n" + ending, ranks=2)
    assert job.status != 0
    assert "weight of optimizer 1 differs between rank 0 and rank 1, at the end" in job.output


def test_one_rank_may_load_or_cast_the_model_after_training(program):
    job = program(SCRIPT + LOAD + "if hvd.rank() == 1: model.half()\n", ranks=2)
    assert job.status == 0, job.output


def test_drift_fails_the_job_even_if_the_optimizer_never_steps(program):
    by_hand = "del optimizer\nmodel.weight.data -= hvd.rank()\n"
    job = program(SCRIPT.replace("steps(5)", "") + by_hand, ranks=2)
    assert job.status != 0 and "weight of optimizer 1 differs" in job.output


@pytest.mark.thorough
def test_drift_fails_a_job_without_mpi(program):
    job = program(SCRIPT + LOAD + "steps(1)\n", mpi="torchrun")
    assert job.status != 0 and "differs between rank 0 and rank 1, at the end" in job.output
