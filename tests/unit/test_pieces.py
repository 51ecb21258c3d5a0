"""Boxes that are read from files and joined, against plain indexing of the whole tensor."""

import copy
import itertools
import math
import random
from zipfile import ZipFile

import pytest
import torch

from rondel.torch._checkpoints import torch_files
from rondel.torch._state import stored
from rondel.torch._state.boxes import Box
from rondel.torch._state.pieces import Split, fill, plan_state


def indexed(tensor, box):
    return tensor[tuple(map(slice, *box))]


def shuffled(tensor, draw):
    """Return a copy whose dimensions lie in memory in any order."""
    order = draw.sample(range(tensor.dim()), tensor.dim())
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)


def grid(shape, draw):
    cuts = [[0, *sorted(draw.choices(range(length + 1), k=2)), length] for length in shape]
    corners = itertools.product(*map(itertools.pairwise, cuts))
    return [Box(tuple(a for a, _ in runs), tuple(b for _, b in runs)) for runs in corners]


@pytest.mark.parametrize("seed", range(40))
def test_any_box_is_read_from_any_pieces(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(stored, "BUFFER", draw.choice([4, 40, 4000]))
    shape = draw.choices(range(1, 8), k=seed % 4)
    whole = torch.arange(float(math.prod(shape))).view(shape)
    boxes, path = grid(shape, draw), tmp_path / "file.pt"
    views = [indexed(shuffled(whole, draw), box) for box in boxes]
    torch.save(views if seed % 3 else [*views, whole.to_sparse()], path)  # That needs a map.
    values = torch_files.opened(path)
    split = Split(tuple(shape), dict(enumerate(boxes)), values.__getitem__)
    for wanted in grid(shape, draw):
        pieces = split.pieces(wanted)
        assert all(isinstance(value, stored.Stored) for _, value in pieces)
        dtype = draw.choice([torch.float32, torch.float64])
        found = fill(shuffled(torch.full(wanted.shape, -1, dtype=dtype), draw), wanted, pieces)
        assert torch.equal(found, indexed(whole, wanted).to(dtype))
    slabs = list(Box.whole(shape).slabs(most := draw.randint(1, 30)))
    assert max(slab.size for slab in slabs) <= most
    assert torch.equal(torch.cat([indexed(whole, s).flatten() for s in slabs]), whole.flatten())


def test_a_file_that_was_packed_again_gives_its_own_values(tmp_path):
    tensors = [torch.arange(100.0) * number for number in range(3)]
    torch.save(tensors, tmp_path / "first.pt")
    with ZipFile(tmp_path / "first.pt") as first, ZipFile(tmp_path / "again.pt", "w") as again:
        for name in first.namelist():
            again.writestr(name, first.read(name))
    torch.testing.assert_close(copy.deepcopy(torch_files.opened(tmp_path / "again.pt")), tensors)


def test_sparse_state_is_cut_and_joined():
    whole = torch.arange(12.0).view(6, 2) * torch.tensor([1, 0, 1, 1, 0, 1]).view(6, 1)
    boxes = {0: Box((3, 0), (6, 2)), 1: Box((0, 0), (3, 2))}
    split = Split((6, 2), boxes, lambda rank: {"sum": indexed(whole, boxes[rank]).to_sparse(1)})
    for wanted in Box.whole((6, 2)), Box((2, 0), (4, 2)), Box((4, 0), (6, 2)):
        found = plan_state(split, wanted, indexed(whole, wanted))()["sum"]
        assert found.is_sparse and torch.equal(found.to_dense(), indexed(whole, wanted))


def test_state_that_cannot_be_cut_or_has_a_gap_is_refused():
    weight, half = torch.ones(6, 2), Box((0, 0), (3, 2))
    factored = Split.of({"row_var": torch.ones(6, 1)}, weight.shape)
    assert plan_state(factored, Box.whole(weight.shape), weight)()["row_var"].shape == (6, 1)
    with pytest.raises(ValueError, match=r"'row_var' has the shape \[6, 1\]"):
        plan_state(factored, half, weight[:3])
    with pytest.raises(ValueError, match="do not make up the shape"):
        Split((6, 2), {0: half}, lambda _: weight[:3]).pieces(Box.whole(weight.shape))
