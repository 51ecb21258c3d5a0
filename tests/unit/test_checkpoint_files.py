"""The parts of a checkpoint that need no job."""

import random
import shutil
from pathlib import Path

import pytest

from rondel._storage.checkpoint import checksums, index

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("version", [1, 2])
def test_no_flipped_bit_of_an_index_leads_to_a_save(tmp_path, version):
    folder = shutil.copytree(FIXTURES / f"checkpoint_{version}", tmp_path / "copy")
    sound, draw = (folder / index.NAME).read_bytes(), random.Random(version)
    assert index.read(folder).version == version
    for place in range(len(sound)):
        data = bytearray(sound)
        data[place] ^= 1 << draw.randrange(8)
        (folder / index.NAME).write_bytes(data)
        try:
            found = index.read(folder)
        except ValueError:
            continue
        assert version == 1 and found.save and not (folder / found.save).exists()


@pytest.mark.parametrize("seed", range(20))
def test_the_ranks_check_each_block_once(seed):
    draw = random.Random(seed)
    saved, count = draw.randint(1, 4), draw.randint(1, 5)
    names = ["common.pt", *(f"own-{rank}.pt" for rank in range(saved))]
    names += [f"rank-{rank}.pt" for rank in range(draw.choice([1, saved]))]
    names += [f"weights-{rank}.pt" for rank in range(7) if draw.random() < 0.7]
    files = {name: [0] * draw.randint(2, 9) for name in names}
    shares = [checksums.share(files, place, count) for place in range(count)]
    checked = [(name, block) for its in shares for name in its for block in its[name]]
    assert sorted(checked) == sorted((n, b) for n in files for b in range(len(files[n]) - 1))
