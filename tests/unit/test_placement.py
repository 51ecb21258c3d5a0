"""How parameters are shared out among ranks."""

import random

import pytest

from rondel.torch._sharding.placement import PIECE, place


def test_equal_tensors_are_dealt_out_whole():
    assert place([(100, 10, True)] * 4, [0, 0]) == [{r: (0, 10)} for r in (0, 1, 0, 1)]


@pytest.mark.parametrize("seed", range(60))
def test_every_row_has_one_owner_and_ranks_have_about_as_much(seed):
    draw = random.Random(seed)
    ranks, may_cut = draw.choice([1, 2, 3, 8, 500]), seed % 2 == 0
    spreads = seed % 4 < 2
    shapes = [
        (draw.choice([1, 3, 64, 1000, 250_000]), draw.choice([0, 1, 64]))
        for _ in range(draw.choice([1, 5, 200]))
    ]
    loads = [0] * ranks
    owners = place(
        [(rows * width, rows, may_cut) for rows, width in shapes], loads, spreads=spreads
    )
    held = [0] * ranks
    for (rows, width), its in zip(shapes, owners, strict=True):
        starts, stops = zip(*sorted(its.values()), strict=True)
        assert [*starts, rows] == [0, *stops]
        for rank, (start, stop) in its.items():
            held[rank] += (stop - start) * width
    assert held == loads
    share, largest = sum(held) / ranks, max(rows * width for rows, width in shapes)
    spread = [(rows, width) for rows, width in shapes if spreads and rows * width >= 2 * PIECE]
    assert max(held) <= share + (share / 4 + 64 * ranks if may_cut else largest)
    most_cuts = 2 * ranks + sum(rows * width // PIECE for rows, width in spread)
    assert sum(map(len, owners)) - len(owners) <= (most_cuts if may_cut else 0)


@pytest.mark.parametrize("ranks", [2, 3, 8, 40])
def test_any_run_of_large_tensors_has_about_as_much_for_each_rank(ranks):
    owners = place([(1000 * 1024, 1000, True), (1000, 1000, True)] * 60, [0] * ranks, spreads=True)
    for first in range(0, 110, 7):
        held = [0] * ranks
        for index in range(first, first + 10):
            for rank, (start, stop) in owners[index].items():
                held[rank] += (stop - start) * (1 if index % 2 else 1024)
        assert max(held) <= sum(held) / ranks + 2 * PIECE
