"""The parts of elastic training that need no job."""

import math
import os
import random
import signal

import numpy as np
import pytest

from rondel import RondelError
from rondel._elastic.commits import files, replication, snapshot, writer
from rondel._elastic.supervisor.pool import HostPool
from rondel._elastic.supervisor.restart_policy import ExitCause, RestartBudget, classify
from rondel._reporting.messages import Message
from rondel.launch import hosts
from rondel.launch.hosts import Host

COMMIT = files.Commit(7, "0123abcd", 1)


def stored(folder):
    part = {
        "a": snapshot.Snapshot.of({"x": np.arange(5.0), "y": "text"}),
        "b": snapshot.Snapshot.of(np.ones(0)),
    }
    blobs = [blob for some in files.blobs_of(part).values() for blob in some]
    store = files.CommitFolder(folder / "commits", 1)
    return store, store.write(
        COMMIT, 0, files.encode(files.index_of(part), map(files.chunks, blobs))
    )


def test_no_damage_to_a_file_goes_unseen(tmp_path):
    _, path = stored(tmp_path)
    with open(path, "rb") as file:
        sound = file.read()
    for place in range(len(sound)):
        flipped = sound[:place] + bytes([sound[place] ^ 4]) + sound[place + 1 :]
        for data in (sound[:place], flipped, sound + bytes(1 + place)):
            (tmp_path / "copy").write_bytes(data)
            with pytest.raises(files.Damaged):
                files.read(str(tmp_path / "copy"), verify=True)
    assert files.read(path, verify=True)["a"].load()["x"].tolist() == [0, 1, 2, 3, 4]


def test_a_later_format_is_not_taken_for_damage(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(files, "VERSION", 3)
        _, path = stored(tmp_path)
    with pytest.raises(RondelError, match=r"version 3.*upgrade"):
        files.read(path, verify=True)


def test_a_write_that_fails_leaves_nothing_and_pruning_only_takes_commits(tmp_path):
    def pieces():
        yield b"some"
        raise OSError(28, "full")

    store, path = stored(tmp_path)
    with pytest.raises(OSError):
        store.write(COMMIT._replace(number=8), 0, pieces())
    assert list(map(str, store.folder.iterdir())) == [path]
    (store.folder / "commit-6-0123abcd.part-0-of-1.h.x_1").write_text("cut off by a kill")
    (store.folder / "notes.txt").write_text("mine")
    assert store.commits() == {COMMIT}
    store.prune(9, [COMMIT])
    assert sorted(os.listdir(store.folder)) == [os.path.basename(path), "notes.txt"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_what_another_user_owns_is_refused(tmp_path):
    store, path = stored(tmp_path)
    os.chown(path, 12345, -1)
    with pytest.raises(files.Damaged, match="another user"):
        files.read(path, verify=False)
    os.chown(store.folder.parent, 12345, -1)
    with pytest.raises(PermissionError, match="another user"):
        store.prepare()


@pytest.mark.parametrize("seed", range(20))
def test_every_part_is_on_two_hosts_and_reaches_all(seed):
    draw = random.Random(seed)
    places = [host for host in range(draw.randint(2, 9)) for _ in range(draw.randint(1, 4))]
    plan = writer.copies(places, 1 + len(places))
    assert [(c.part, c.source) for c in plan] == [(0, 0), *((r + 1, r) for r in range(len(places)))]
    assert all(places[c.source] != places[c.target] for c in plan)
    ranks = draw.sample(range(40), draw.randint(2, 40))
    have = set(ranks[: (some := draw.randint(1, 2))])
    for source, target in replication.relays(ranks[:some], ranks[some:]):
        assert source in have and target not in have
        have.add(target)
    assert have == set(ranks)


@pytest.mark.parametrize("seed", range(30))
def test_a_launch_always_gets_the_hosts_that_the_commit_needs(seed):
    draw, names = random.Random(seed), list("abcdef")
    pool = HostPool(draw.choice([1, 3, math.inf]), None)
    holders = draw.sample(names, draw.randint(1, 5))
    pool.last_commits[1].note_counted(4, holders)
    whole = draw.sample(holders, draw.randint(0, 1))
    for name in whole:
        pool.last_commits[1].note_whole_copy(4, name)
    pool.last_commits[2].note_counted(1, other := [draw.choice(names)])
    listed = [Host(name, draw.randint(1, 3)) for name in draw.sample(names, draw.randint(2, 5))]
    pool.update(listed, trusted=True)
    pool.blacklist(listed[0].name, 0)
    placement = pool.placement()
    got = {host.name for host in placement}
    for part in zip(holders, holders[1:] + holders[:1], strict=True):
        assert got & {*part, *whole}
    assert got >= set(other)
    assert got >= {host.name for host in pool.wanted()} and len(got) == len(placement)
    assert hosts.total_slots(placement) <= max(
        hosts.total_slots(pool.wanted()) + len(holders) + 1, len(got)
    )


def test_older_hosts_keep_lower_ranks_and_a_cool_down_doubles():
    pool = HostPool(5, (10, 100))
    pool.update([Host("a", 2), Host("b", 2)], trusted=True)
    pool.update([Host("c", 2), Host("b", 2), Host("a", 2)])
    assert pool.wanted() == [("a", 2), ("b", 2)] and pool.awaited() == ["c"]
    pool.unverified.clear()
    assert pool.wanted() == [("a", 2), ("b", 2), ("c", 1)]
    assert [pool.blacklist("a", 0) // 10 for _ in range(4)] == [2, 4, 8, 10]
    pool.end_cooldowns(99)
    assert pool.blacklisted() == ["a"] and pool.wanted() == [("b", 2), ("c", 2)]
    pool.end_cooldowns(100)
    pool.unverified.clear()
    assert pool.wanted() == [("b", 2), ("c", 2), ("a", 1)]


@pytest.mark.parametrize(
    ("status", "events", "expected"),
    [
        (0, "", (ExitCause.FINISHED, None)),
        (137, "0:paused 1:failed:-9", (ExitCause.PAUSED, None)),
        (1, "0:broken 2:failed:-9", (ExitCause.KILLED, 2)),
        (1, "0:failed:1 2:failed:137", (ExitCause.KILLED, 2)),
        (1, "0:bug 2:failed:-9", (ExitCause.BUG, None)),
        (1, "0:broken 1:bug", (ExitCause.CRASHED, None)),
        (137, "1:oom_killed 1:failed:-9", (ExitCause.CRASHED, 1)),
        (139, f"1:failed:-{signal.SIGSEGV}", (ExitCause.CRASHED, 1)),
        (9, "1:failed:9", (ExitCause.BUG, None)),
        (1, "1:ousted 0:bug", (ExitCause.KILLED, 1)),
        (137, "", (ExitCause.KILLED, None)),
        (255, "", (ExitCause.CRASHED, None)),
    ],
)
def test_why_a_launch_ended(status, events, expected):
    words = (f"{event}:".split(":") for event in events.split())
    assert classify(status, [Message(int(w[0]), w[1], w[2].encode()) for w in words]) == expected


def test_what_a_discovery_script_prints():
    output = "\ufeffa:2\r\n\r\n  b  # new\nA:2\nc slots=0\n".encode()
    assert hosts.parse_discovered(output, 4) == [("A", 2), ("b", 4), ("c", 0)]
    for rubbish in b"a:two", b"-oProxyCommand=x:1", b"\xff\x00", b"Error: no such group":
        with pytest.raises(ValueError, match="printed a bad line 1"):
            hosts.parse_discovered(rubbish, 1)


@pytest.mark.parametrize(
    ("commits", "last"), [([40, 0, 1], 3), ([5, 4] * 9, 10), ([0, 0, 9, 0, 30, 1, 7] * 3, 9)]
)
def test_crashes_end_a_job_that_gets_nowhere(commits, last):
    budget = RestartBudget()
    reasons = [budget.spend(ExitCause.CRASHED, count) for count in commits]
    assert [bool(reason) for reason in reasons].index(True) + 1 == last
