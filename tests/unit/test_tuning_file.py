"""The file of `rondel tune`, as it is written, mailed, edited and damaged."""

import json
import os
import random
from pathlib import Path

import pytest

from rondel import RondelError
from rondel._bootstrap import topology
from rondel._bootstrap.topology import Place
from rondel._storage import tuning
from rondel._storage.tuning import Layout, Link, Tuning

FIXTURE = Path(__file__).parents[1] / "fixtures" / "tuning_1.json"
LAYOUT = Layout([1, 1, 1, 1], 0, "MPI")
WINNERS = [(0, "doubling"), (32768, "direct"), (131072, "ring")]
SAVED = Tuning(LAYOUT, None, Link(1.27e-05, 1.2e8), WINNERS, 1 << 20)
TEXT = FIXTURE.read_text()


def read(folder, data, layout=LAYOUT):
    (path := folder / "tuning.json").write_bytes(data if isinstance(data, bytes) else data.encode())
    return tuning.read(str(path), layout)


SPELLINGS = {
    "version_1": TEXT,
    "written_now": SAVED.text(),
    "crlf": TEXT.replace("\n", "\r\n\r\n"),
    "bom": TEXT.encode("utf-8-sig"),
    "utf_16": TEXT.encode("utf-16"),
    "reformatted": json.dumps(json.loads(TEXT), indent="\t", sort_keys=True),
}


@pytest.mark.parametrize("data", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_reads_the_same(tmp_path, data):
    assert read(tmp_path, data) == SAVED


BAD = {
    "empty": ("", "no JSON"),
    "cut": (TEXT[:100], "no JSON"),
    "nested": ("[" * 100_000, "no JSON"),
    "large": (" " * tuning.MOST_BYTES + TEXT, "more than the 1,048,576 bytes"),
    "foreign": ("[1]", "has no version"),
    "newer": (TEXT.replace('"version": 1', '"version": 2'), "version 2, and this Rondel reads 1"),
    "edited": (TEXT.replace("32768", "32769"), "checksum"),
    "unknown": (SAVED._replace(allreduce=[(0, "star")]).text(), "no algorithm 'star'"),
    "no_bucket": (SAVED._replace(bucket_bytes=0).text(), "out of range"),
    "no_speed": (SAVED._replace(between_hosts=Link(1.0, 0.0)).text(), "out of range"),
}


@pytest.mark.parametrize(("data", "reason"), BAD.values(), ids=BAD)
def test_a_bad_file_is_refused_with_the_reason(tmp_path, data, reason):
    with pytest.raises(RondelError, match=f"tuning.json: .*{reason}.*rondel tune"):
        read(tmp_path, data)


def test_no_changed_byte_gives_another_tuning(tmp_path):
    draw, refused = random.Random(0), 0
    for _ in range(500):
        data = bytearray(TEXT.encode())
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        try:
            assert read(tmp_path, bytes(data)) == SAVED
        except RondelError:
            refused += 1
    assert refused > 450


def test_writing_keeps_links_and_pipes(tmp_path):
    (link := tmp_path / "link").symlink_to("file")
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        for path in link, pipe:
            tuning.write(path, TEXT)
        assert reader.read() == (tmp_path / "file").read_text() == TEXT
    assert link.is_symlink() and pipe.is_fifo()
    with pytest.raises(IsADirectoryError):
        tuning.write(tmp_path, TEXT)


def test_another_layout_is_refused_with_both(tmp_path):
    both = "made for 4 hosts with 1 rank each, over MPI, but this job has 2 hosts with 3, 1 ranks"
    with pytest.raises(RondelError, match=both):
        read(tmp_path, TEXT, Layout([3, 1], 0, "shared memory and MPI"))
    with pytest.raises(RondelError, match=r"cannot read it \(No such file"):
        tuning.read(str(tmp_path / "missing"), LAYOUT)


def test_a_ranks_node_and_threads_follow_from_its_cores(tmp_path):
    for number, mask in enumerate(["00000000,0000000f", "00000001,000000f0"]):
        (tmp_path / f"node{number}").mkdir()
        (tmp_path / f"node{number}/cpumap").write_text(f"{mask}\n")
    nodes = [topology._node_of(frozenset(cores), tmp_path) for cores in ({0, 3}, {4, 32}, {3, 4})]
    assert nodes == [0, 1, -1]

    def threads(ranks, given=None, quota=99):
        places = [Place("a", "k", frozenset(range(24)), quota, threads=given)] * ranks
        return topology.threads_of(places, 0)

    assert [threads(4), threads(4, 2), threads(4, 64), threads(4, quota=8)] == [6, 2, 6, 2]
    assert [threads(48), threads(1)] == [1, 16]
