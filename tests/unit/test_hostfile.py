"""Hostfiles, host lists and Slurm's allocations, as people and schedulers write them."""

import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rondel.launch import hosts, plan, slurm
from rondel.launch.config import LaunchConfig
from rondel.launch.hosts import Host

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
names = st.text("abz019", min_size=1, max_size=3).map("{}.lab-1".format)
clusters = st.dictionaries(names, st.integers(1, 5), min_size=1, max_size=4)


def read(tmp_path, data):
    (tmp_path / "hosts").write_bytes(data)
    return hosts.read_file(tmp_path / "hosts")


@pytest.mark.parametrize(
    "data",
    [
        b"a slots=2\nb slots=1\n",
        b"a:2\nb:1",
        b"a\na\nb\n",
        b"a\nb\nA\n",
        b"a slots=2 max_slots=8\nb max-slots=1\n",
        b"a cpu=2\nb count=1 cores=16\n",
        b"a:2 binding=user:0,1 ifhn=a-ib\nb\n",
        b"  a \t slots = 2  \n\tb : 1\t\n",
        b"# caf\xe9\n\na SLOTS=2 # big\n#c slots=9\n \nb#small\n",
        b"\xef\xbb\xbfa slots=2\r\nb slots=1\r\n",
        b"a slots=2\rb\r",
        "a\N{NO-BREAK SPACE}slots=2\nb\n".encode(),
        b"head slots=0\na slots=2\nb\n",
    ],
)
def test_every_spelling_reads_alike(data, tmp_path):
    assert read(tmp_path, data) == [("a", 2), ("b", 1)]


def test_a_user_goes_with_the_name():
    assert hosts.parse_file("me@a:2\nb username=you", "f") == [("me@a", 2), ("you@b", 1)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("b slots=two", "whole number"),
        ("b slots=-1", "whole number"),
        ("b slots=", "whole number"),
        ("b:99999999", "whole number"),
        ("b slot=2", "Did you mean slots"),
        ("b 2", "such as slots=2"),
        ("b c", "one host"),
        ("b:2 slots=3", "two different"),
        ("b slots=4 max_slots=2", "above max_slots"),
        ("b port=2222", "--ssh-port"),
        ("fe80::1", "IPv6"),
        ("slots=2", "not a host name"),
        ("-oProxyCommand=x", "not a host name"),
        ("b user=-x", "not a host name"),
        ("b;date", "not a host name"),
        ("$(date)", "not a host name"),
        ("+n1", "not a host name"),
        ("b\0", "plain text"),
    ],
)
def test_a_bad_line_is_quoted_with_its_number(line, cause):
    with pytest.raises(ValueError, match=re.escape(f"f, line 3: {line!r}: ") + f".*{cause}"):
        hosts.parse_file(f"a\r\n\r\n{line}\r\nc\r\n", "f")


def test_files_that_are_no_hostfiles_are_refused_quickly(tmp_path):
    start = time.process_time()
    for data, cause in [
        (b"", "no host"),
        ("a slots=2\n".encode("utf-16"), "line 1.*UTF-8"),
        (b"a" + b" " * (hosts.MAX_BYTES - 2) + b"b", "line 1"),
        (b"a\n" * hosts.MAX_BYTES, "limit of 1024 KiB"),
    ]:
        with pytest.raises(ValueError, match=cause) as caught:
            read(tmp_path, data)
        assert len(str(caught.value)) < 500
    for path, cause in [("/dev/zero", "limit"), (tmp_path, "directory"), ("/none", "No such")]:
        with pytest.raises(ValueError, match=cause):
            hosts.read_file(path)
    assert time.process_time() - start < 1


@quick
@given(clusters, st.randoms(use_true_random=False))
def test_a_file_in_any_mix_of_styles_equals_the_list(cluster, random):
    lines = []
    for name, slots in cluster.items():
        styles = [f"{name}:{slots}"], [f"{name}\tslots={slots} max_slots=9"], [name] * slots
        lines += [line + random.choice(["", " ", " # x:1"]) for line in random.choice(styles)]
        lines += random.choice([[], [""], ["# y slots=3"]])
    listed = hosts.parse_list(", ".join(f"{name}:{slots}" for name, slots in cluster.items()))
    text = random.choice(["\n", "\r\n"]).join(lines)
    assert hosts.parse_file(text, "f") == listed == list(cluster.items())


@quick
@given(st.text("ab1-.@:=,;$`'\" \n#", max_size=6))
def test_no_accepted_name_means_anything_to_ssh_or_a_shell(text):
    for parse in (hosts.parse_list, lambda text: hosts.parse_file(text, "f")):
        try:
            found = parse(text)
        except ValueError:
            continue
        assert found
        for name, slots in found:
            assert slots > 0 and set(name) <= set("ab1-.@")
            assert not any(part.startswith("-") for part in name.split("@"))


@quick
@given(clusters, st.integers(1, 12))
def test_ranks_fill_the_hosts_in_order(cluster, ranks):
    given_hosts = [Host(*pair) for pair in cluster.items()]
    slots = [name for name, count in cluster.items() for _ in range(count)]
    if ranks > len(slots):
        with pytest.raises(ValueError, match=f"{ranks} ranks.*slots for {len(slots)}"):
            hosts.fill(given_hosts, ranks)
    else:
        filled = hosts.fill(given_hosts, ranks)
        assert [name for name, count in filled for _ in range(count)] == slots[:ranks]
        assert all(host.slots for host in filled)


def allocation(nodes, tasks):
    return {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": nodes, "SLURM_TASKS_PER_NODE": tasks}


@pytest.mark.parametrize(
    ("nodes", "tasks", "ranks", "expected"),
    [
        ("g[08-10,15]", "2(x3),1", None, "g08:2,g09:2,g10:2,g15:1"),
        ("a,r[1-2]n[9-10]", "1(x5)", 5, "a:1,r1n9:1,r1n10:1,r2n9:1,r2n10:1"),
        ("g[1-2]", "3,1", 4, "g1:3,g2:1"),
        ("g[1-2]", "1(x2)", 8, "g1:4,g2:4"),
        ("g[1-2]", "64(x2)", 5, "g1:3,g2:2"),
        ("g[1-3]", "4(x3)", 2, "g1:1,g2:1"),
        ("g[1-2]", "1", 4, "g1:2,g2:2"),
        ("here", "1", 4, "localhost:4"),
    ],
)
def test_ranks_in_a_slurm_allocation(nodes, tasks, ranks, expected):
    placed = plan.place_ranks(LaunchConfig(["x"], ranks), allocation(nodes, tasks), "here.lab")
    assert placed == hosts.parse_list(expected)


def test_localhost_gets_its_name_only_among_other_hosts():
    for given_hosts, placed in [
        ("b:2,localhost,here", "b:2,here:2"),
        ("127.0.0.1:3,here:1,b:9", "localhost:4"),
    ]:
        config = LaunchConfig(["x"], 4, hosts.parse_list(given_hosts))
        assert plan.place_ranks(config, {}, "here") == hosts.parse_list(placed)


def test_named_hosts_win_over_the_allocation():
    config = LaunchConfig(["x"], 1, [Host("g2", 1)])
    assert plan.place_ranks(config, allocation("g[1-2]", "1(x2)"), "here") == [("g2", 1)]


@pytest.mark.parametrize(
    ("nodes", "tasks"),
    [("g[2-1]", "1"), ("g[1", "1"), ("g[1-999][1-999]", "1"), ("g", "1(x999999999)"), ("-g", "1")],
)
def test_an_allocation_that_makes_no_sense_is_refused(nodes, tasks):
    with pytest.raises(ValueError, match=r"Slurm allocation.*-H"):
        slurm.allocation(allocation(nodes, tasks))
