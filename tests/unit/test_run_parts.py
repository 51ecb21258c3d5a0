"""The launcher's pure functions: output, cores, interfaces and the ranks' arguments."""

import math
import os
import re
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rondel._bootstrap import topology
from rondel._reporting import messages
from rondel._reporting.messages import Message
from rondel.launch import cpu_binding, mpirun_args, network, rank_wrapper
from rondel.launch.mpirun import MPICH, OPEN_MPI, Mpirun
from rondel.launch.mpirun_output import FLUSH_SECONDS, Demultiplexer, Line
from rondel.launch.output import JobOutput, Prefixer

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
TAGS = {
    b"[1,%d]<stdout>:": Mpirun("", OPEN_MPI, (4, 1)),
    b"[1,%d]<stdout>: ": Mpirun("", OPEN_MPI, (5, 0)),
    b"[hydra,%d]<out>:": Mpirun("", MPICH, (4, 3)),
}


def demultiplexer(tag=b"[1,%d]<stdout>:"):
    return Demultiplexer(mpirun_args.tag_format(TAGS[tag]), "token")


def cut(data, random):
    while data:
        count = random.randint(1, 20)
        yield data[:count]
        data = data[count:]


@quick
@given(st.sampled_from(list(TAGS)), st.integers(0, 2**32))
def test_lines_and_messages_survive_any_tearing(tag, seed):
    random = Random(seed)
    expected, pending = {}, {}
    for who in (0, 1, 12):
        texts = [bytes(random.choices(b" [1,]<a\xff", k=random.randrange(30))) for _ in range(3)]
        message = Message(who, "part", random.randbytes(20))
        expected[who] = [message, *(Line(who, text + b"\n") for text in texts)]
        # The message comes in the middle of a line, as after print(..., end="").
        written = texts[0] + messages.encode("token", message) + b"\n" + b"\n".join(texts[1:])
        pending[who] = list(cut(written + b"\n", random))
    stream = b""
    while waiting := [who for who in pending if pending[who]]:
        who = random.choice(waiting)
        piece = pending[who].pop(0)
        parts = (
            piece.splitlines(True) if mpirun_args.tag_format(TAGS[tag]).on_every_line else [piece]
        )
        stream += b"".join(tag % who + part for part in parts)

    taking = demultiplexer(tag)
    found = [item for piece in cut(stream, random) for item in taking.feed(piece, 0)]
    assert {who: [item for item in found if item.rank == who] for who in expected} == expected
    assert len(found) == 12 and not taking.finish()


def test_mpiruns_own_lines_have_no_rank():
    found = demultiplexer().feed(b"warning\n[1,0]<stdout>:a\n----\n", 0)
    assert found == [(None, b"warning\n"), (0, b"a\n"), (None, b"----\n")]
    banner = b"-" * 74 + b"\n"
    stderr = Demultiplexer(mpirun_args.tag_format(TAGS[b"[1,%d]<stdout>: "]))
    found = stderr.feed(b"[1,3]<stderr>: " + banner + b"b\n" + banner + b"aborted\n", 0)
    assert found == [(3, banner), (3, b"b\n"), (None, banner), (None, b"aborted\n")]


def test_a_prompt_is_shown_after_a_moment_but_half_a_message_never():
    taking = demultiplexer()
    half = messages.encode("token", Message(1, "part", b"data"))[:-3]
    assert not taking.feed(b"[1,1]<stdout>:" + half + b"[1,0]<stdout>:name? ", 10)
    assert not taking.overdue(10 + FLUSH_SECONDS / 2)
    assert taking.overdue(10 + FLUSH_SECONDS) == [(0, b"name? ")]
    assert not taking.finish()


@pytest.mark.parametrize(
    ("texts", "shown"),
    [
        ([(0, b"a\n"), (1, b"\n"), (None, b"b\n")], b"[0]<e>:a\n[1]<e>:\nb\n"),
        ([(0, b"a"), (0, b"b\n")], b"[0]<e>:ab\n"),
        ([(0, b"a"), (1, b"b\n"), (0, b"c")], b"[0]<e>:a\n[1]<e>:b\n[0]<e>:c\n"),
        ([(0, b"\r"), (0, b"1%"), (0, b"\r"), (0, b"2%\n")], b"[0]<e>:1%\r[0]<e>:2%\n"),
        ([(0, b"1%"), (1, b"\r"), (1, b"2%")], b"[0]<e>:1%\n[1]<e>:2%\n"),
        ([(0, b"a\r"), (0, b"\n")], b"[0]<e>:a\r\n"),
    ],
)
def test_every_line_has_one_rank_and_its_tag(texts, shown):
    prefixer = Prefixer("e", timestamps=False)
    assert prefixer.render(Line(*text) for text in texts) + prefixer.end_line() == shown


@pytest.mark.parametrize(("ranks", "last"), [(1, "rank.0"), (10, "rank.9"), (11, "rank.10")])
def test_output_folders_sort_by_rank(ranks, last, tmp_path):
    JobOutput(str(tmp_path)).create_files(ranks)
    found = sorted(os.listdir(tmp_path))
    assert [int(name.removeprefix("rank.")) for name in found] == list(range(ranks))
    assert found[-1] == last


@quick
@given(st.lists(st.binary(max_size=8).map(os.fsdecode) | st.sampled_from([":", "--mca", "%41"])))
def test_a_command_passes_through_mpirun_as_harmless_words(words):
    setup = rank_wrapper.RankSetup(folder="/a b/'é'", counts="2,1")
    encoded = rank_wrapper.encode(setup, words)
    assert rank_wrapper.decode(encoded) == (setup, words)
    assert all(re.fullmatch(r"[+a-z][\w/=,@+^%.~-]*", word, re.ASCII) for word in encoded)


@quick
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_horovods_variables_agree_with_init(counts):
    places = [host for host, count in enumerate(counts) for _ in range(count)]
    local = topology.local_ranks(places)
    for who, host in enumerate(places):
        found = rank_wrapper.horovod_variables(who, len(places), local[who], counts[host], counts)
        assert found["HOROVOD_CROSS_RANK"] == str(local[:who].count(local[who]))
        assert found["HOROVOD_CROSS_SIZE"] == str(local.count(local[who]))


@quick
@given(st.integers(1, 40), st.integers(1, 2), st.integers(2, 12))
def test_ranks_divide_whole_cores_and_get_equal_threads(count, width, ranks):
    machine = [[core + count * i for i in range(width)] for core in range(count)]
    shares = [cpu_binding.choose(machine, math.inf, who, ranks, None) for who in range(ranks)]
    assert {share.threads for share in shares} == {max(1, count // ranks)}
    assert {share.is_oversubscribed for share in shares} == {ranks > count * width}
    if ranks > count:
        assert {share.cpus for share in shares} == {None}
    else:
        assert sorted(cpu for share in shares for cpu in share.cpus) == list(range(count * width))
        assert all(len({cpu % count for cpu in s.cpus}) * width == len(s.cpus) for s in shares)
        assert all(len(share.cpus) >= share.threads * width for share in shares)


@pytest.mark.parametrize(
    ("quota", "ranks", "threads", "expected"),
    [
        (math.inf, 1, None, (None, 8, False)),
        (math.inf, 2, 3, ({0, 1, 2, 3}, 3, False)),
        (math.inf, 2, 6, (None, 6, False)),
        (4.0, 2, None, (None, 2, False)),
        (1.5, 2, None, (None, 1, True)),
    ],
)
def test_a_quota_and_the_users_threads_are_respected(quota, ranks, threads, expected):
    assert cpu_binding.choose([[cpu] for cpu in range(8)], quota, 0, ranks, threads) == expected


OWN = {"lo": "127.0.0.1", "ens3": "10.1.2.3", "br0": "10.9.0.1", "docker0": "172.17.0.1"}


def test_interfaces_are_chosen_by_name_or_subnet():
    assert network.matching(["eth0", "10.9.0.0/16", "ens3", "br0"], OWN) == ["br0", "ens3"]
    variables = network.using(["10.1.0.0/16"], OWN, fabric=False)
    assert variables.pop("RONDEL_NETWORK_INTERFACE") == "10.1.0.0/16"
    assert set(variables.values()) == {"ens3"}
    assert "UCX_NET_DEVICES" not in network.using(["ens3"], OWN, fabric=True)
    with pytest.raises(ValueError, match=r"matches eth0.*ens3 \(10.1.2.3\)"):
        network.using(["eth0"], OWN, fabric=False)


def test_private_bridges_are_avoided_unless_the_user_has_chosen():
    avoided = network.avoiding_bridges(OWN, {})["OMPI_MCA_btl_tcp_if_exclude"]
    assert avoided == "127.0.0.0/8,docker0"
    assert not network.avoiding_bridges(OWN, {"OMPI_MCA_btl_tcp_if_include": "docker0"})
    assert not network.avoiding_bridges({"lo": "127.0.0.1", "docker0": "172.17.0.1"}, {})
