"""examples/dlrm.py, against one process that holds every table and sees the whole batch."""

import importlib.util
from pathlib import Path

import pytest
import torch
from harness import layouts, peers
from torch.nn.functional import binary_cross_entropy_with_logits

pytestmark = pytest.mark.layouts("alone", *layouts.LOOPS, "openmpi-5-mpi")
STEPS = 5


@pytest.fixture
def dlrm():
    path = Path(__file__).resolve().parents[3] / "examples/dlrm.py"
    spec = importlib.util.spec_from_file_location("dlrm", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    torch.set_default_dtype(torch.float64)
    yield module
    torch.set_default_dtype(torch.float32)


def one_process(dlrm, device):
    torch.manual_seed(0)
    dense = dlrm.DenseLayers().to(device)
    tables = [dlrm.make_table(n).to(device).weight for n in range(len(dlrm.TABLE_ROWS))]
    optimizers = torch.optim.Adam(dense.parameters(), lr=0.003), torch.optim.SGD(tables, lr=0.5)
    for step in range(1, STEPS + 1):
        numbers, ids, clicked = dlrm.clicks(step, device)
        embedded = [table[bags].sum(1) for table, bags in zip(tables, ids, strict=True)]
        scores = dense.score(dense.bottom(numbers), embedded)
        binary_cross_entropy_with_logits(scores, clicked).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return dense, tables


@pytest.mark.parametrize("rows", [(500, 90, 70, 50, 30, 10, 3), (40,)], ids=["seven", "one"])
def test_it_matches_one_process(dlrm, rows, device):
    dlrm.TABLE_ROWS, dlrm.BATCH_SIZE = rows, 47
    dense, tables = dlrm.train(STEPS, device)
    expected, all_tables = one_process(dlrm, device)
    torch.testing.assert_close(dense.state_dict(), expected.state_dict())
    for number, table in tables.items():
        torch.testing.assert_close(table.weight, all_tables[number])
        assert not torch.equal(table.weight.cpu(), dlrm.make_table(number).weight)
    assert sorted(n for own in peers.gather(list(tables)) for n in own) == list(range(len(rows)))
    peers.assert_same_bits(*dense.parameters())
