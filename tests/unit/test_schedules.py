"""Proves every schedule without a network, by playing all ranks' steps round by round.

A value is the set of ranks that it holds a contribution from, as the bits of an integer.
"""

import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import pytest

from rondel import _core

SEND, RECEIVE, REDUCE = range(3)
NOWHERE = 2**64 - 1
SIZES = range(1, 65)


@dataclass
class Outcome:
    blocks: list  # by rank: (count, place in the input, place in the output)
    values: list  # by rank and block: (contributions, a number for the order of their additions)
    rounds: int
    sent: list  # elements, by rank
    crossings: Counter  # elements, by the pair of ranks


def simulate(name, hosts, counts, root=0, servers=0):
    blocks, rounds = [], defaultdict(list)
    for rank, (raw_blocks, raw_steps) in enumerate(
        _core.schedules(name, hosts, counts, root, servers)
    ):
        blocks.append(np.frombuffer(raw_blocks, np.uint64).reshape(-1, 3).tolist())
        steps = np.frombuffer(raw_steps, np.int32).reshape(-1, 6).tolist()
        order = [(step[0], step[3], step[1] != SEND) for step in steps]
        assert order == sorted(order), "the executor relies on this order"
        for number, *step in steps:
            rounds[number].append((rank, *step))
    assert all([b[0] for b in own] == [b[0] for b in blocks[0]] for own in blocks)

    values = [
        [None if source == NOWHERE else (1 << rank, rank) for _, source, _ in own]
        for rank, own in enumerate(blocks)
    ]
    sent, crossings = [0] * len(blocks), Counter()
    for number in sorted(rounds):
        # No round can deadlock: each send has its data beforehand, and its receive in the same
        # round, in the same order on both ends of the link.
        links = defaultdict(list)
        for rank, action, peer, block, _, _ in rounds[number]:
            if action == SEND:
                assert peer != rank and values[rank][block] is not None
                links[rank, peer].append((block, values[rank][block]))
                sent[rank] += blocks[rank][block][0]
                crossings[rank, peer] += blocks[rank][block][0]
        for rank, action, peer, block, own, incoming in rounds[number]:
            if action == SEND:
                continue
            label, theirs = links[peer, rank].pop(0)
            assert label == block and blocks[rank][block][2] != NOWHERE
            if action == REDUCE:
                mine = values[rank][block]
                assert not mine[0] & theirs[0], "a contribution is added twice"
                assert (own, incoming) == (mine[0].bit_count(), theirs[0].bit_count())
                theirs = mine[0] | theirs[0], hash(tuple(sorted((mine[1], theirs[1]))))
            values[rank][block] = theirs
        assert not any(links.values()), "a send has no receive"
    return Outcome(blocks, values, len(rounds), sent, crossings)


def assert_covers(blocks, place, total):
    end = 0
    for block in blocks:
        assert block[place] == end
        end += block[0]
    assert end == total


def allreduce(name, hosts, count, servers=0):
    outcome = simulate(name, hosts, [count], servers=servers)
    for blocks, values in zip(outcome.blocks[: len(hosts)], outcome.values, strict=False):
        assert_covers(blocks, 1, count)
        assert_covers(blocks, 2, count)
        assert all(ranks == 2 ** len(hosts) - 1 for ranks, _ in values)
        assert values == outcome.values[0], "ranks add in different orders, so their bits differ"
    return outcome


def scattered(size, seed):
    """Ranks dealt out to hosts at random."""
    generator = random.Random(seed)
    picks = [generator.randrange(1 + size // 3) for _ in range(size)]
    return [list(dict.fromkeys(picks)).index(pick) for pick in picks]


@pytest.mark.parametrize("size", [*SIZES, 257])
def test_ring(size):
    outcome = allreduce("ring", [0] * size, 128 * size)
    assert outcome.rounds == 2 * (size - 1)
    assert outcome.sent == [2 * 128 * (size - 1)] * size


@pytest.mark.parametrize("size", [1000, pytest.param(2049, marks=pytest.mark.thorough)])
def test_ring_of_thousands(size):
    """The same proof, a round of all ranks at a time. A value is a sum of random marks."""
    raw = _core.schedules("ring", [0] * size, [64 * size])
    steps = np.stack([np.frombuffer(own, np.int32).reshape(-1, 2, 6) for _, own in raw])
    assert steps.shape[1] == 2 * (size - 1)
    marks = np.random.default_rng(0).integers(2**40, size=size)
    values, ranks = np.repeat(marks[:, None], size, axis=1), np.arange(size)
    for number in range(steps.shape[1]):
        pair = steps[:, number]
        sends = pair[:, :, 1] == SEND
        assert (sends.sum(axis=1) == 1).all() and (pair[:, :, 0] == number).all()
        (_, _, to, out, _, _), (_, action, source, into, _, _) = pair[sends].T, pair[~sends].T
        assert (to[source] == ranks).all() and (out[source] == into).all()
        values[ranks, into] = values[source, into] + values[ranks, into] * (action == REDUCE)
    assert (values == marks.sum()).all()


@pytest.mark.parametrize("size", [*SIZES, 1000, 2048, 3001])
def test_tree(size):
    outcome = allreduce("tree", [0] * size, 256)
    assert outcome.rounds == 2 * math.ceil(math.log2(size))
    assert max(outcome.sent) <= 2 * 256
    assert sum(outcome.sent) == 2 * 256 * (size - 1)


@pytest.mark.parametrize("size", [*SIZES, 1000, 2048, 3001])
def test_doubling(size):
    outcome = allreduce("doubling", [0] * size, 10)
    levels = size.bit_length() - 1
    extra = size - 2**levels
    assert outcome.rounds == levels + (2 if extra else 0)
    assert sum(outcome.sent) == 10 * (2**levels * levels + 2 * extra)


@pytest.mark.parametrize("size", [*SIZES[:16], 33, 64, 257])
def test_direct(size):
    outcome = allreduce("direct", [0] * size, 128 * size)
    assert outcome.rounds == (2 if size > 1 else 0)
    assert outcome.sent == [2 * 128 * (size - 1)] * size


@pytest.mark.parametrize("size", [*SIZES, 200])
def test_hierarchical_on_unequal_hosts_sends_a_rings_bytes_between_them(size):
    hosts = scattered(size, size)
    count, many = max(hosts) + 1, 2**30
    outcome = allreduce("hierarchical", hosts, many)
    assert outcome.rounds <= 2 * count
    assert sum(outcome.sent) == 2 * many * (size - 1)
    for host in range(count):
        across = sum(n for (a, b), n in outcome.crossings.items() if hosts[a] == host != hosts[b])
        assert across == pytest.approx(2 * many * (count - 1) / count, rel=1e-3)


@pytest.mark.parametrize(("hosts", "count", "rounds"), [(128, 64, 9), (100, 2**20, 16)])
def test_hierarchical_doubles_or_takes_a_tree_between_many_hosts(hosts, count, rounds):
    places = [host for host in range(hosts) for _ in range(1 + host % 3)]
    assert allreduce("hierarchical", places, count).rounds == rounds


@pytest.mark.parametrize("size", [2, 3, 5, 8, 13, 24])
@pytest.mark.parametrize("servers", [1, 2, 4, 9])
def test_servers_make_all_links_equally_busy(size, servers):
    for hosts in list(range(size)), scattered(size, size + servers):
        for count in 0, 1, 1000:
            allreduce("servers", hosts, count, servers)
        h, k, many = max(hosts) + 1, servers, 2**30
        places, loads = [*hosts, *range(h, h + k)], Counter()
        for (a, b), n in allreduce("servers", hosts, many, servers).crossings.items():
            loads[places[a]] += n * (places[a] != places[b])
        busiest = 1 if k >= h else 2 * h * (h - 1) / (h * h + k * h - 2 * k)
        assert [loads[host] for host in range(h)] == pytest.approx([busiest * many] * h, rel=1e-3)
        assert max(loads.values()) == pytest.approx(busiest * many, rel=1e-3)


def test_auto_takes_servers_only_where_they_save_time():
    hosts = list(range(4))
    assert _core.cheapest_allreduce(hosts, 16 << 20, servers=4) == "servers"
    assert _core.cheapest_allreduce(hosts, 16 << 20) != "servers"
    assert _core.cheapest_allreduce(hosts, 16 << 10, servers=4) != "servers"
    assert _core.cheapest_allreduce([0] * 4, 16 << 20, servers=4) != "servers"


def test_a_ranks_plans_and_messages_grow_no_faster_than_the_job():
    assert _core.rehearse_planning([rank // 8 for rank in range(4096)]) <= 4 * 4096
    assert _core.rehearse_a_wait(4096, False).startswith("Rondel: rank 4095 on host is late")
    assert _core.rehearse_a_wait(4096, True).count("\n") == 8


@pytest.mark.parametrize("name", _core.allreduce_algorithms())
@pytest.mark.parametrize("count", [0, 1, 63, 1000, 2**33 + 5])
def test_allreduce_of_any_length_on_any_hosts(name, count):
    for size in 1, 2, 3, 5, 8, 13, 24:
        assert len(allreduce(name, scattered(size, size + count), count).values) == size


def test_ring_crosses_the_network_once_for_each_host():
    hosts = [0, 1, 2] * 4
    outcome = allreduce("ring", hosts, 1024)
    assert sum(hosts[a] != hosts[b] for a, b in outcome.crossings) == 3


@pytest.mark.parametrize("size", [*SIZES, 1000, 3001])
@pytest.mark.parametrize("shape", ["chain", "tree"])
def test_broadcast(shape, size):
    root = size * 2 // 3
    outcome = simulate(f"{shape} broadcast", scattered(size, size), [7], root)
    assert outcome.values == [[(1 << root, root)]] * size
    assert outcome.rounds == (size - 1 if shape == "chain" else size.bit_length() - 1)
    assert sum(outcome.sent) == 7 * (size - 1)
    assert max(outcome.sent) <= (7 if shape == "chain" else 14)


@pytest.mark.parametrize("size", [*SIZES, 1000])
@pytest.mark.parametrize("shape", ["chain", "tree"])
def test_reduce(shape, size):
    root = size * 2 // 3
    outcome = simulate(f"{shape} reduce", scattered(size, size), [7], root)
    assert outcome.values[root][0][0] == 2**size - 1
    assert outcome.rounds == (size - 1 if shape == "chain" else size.bit_length() - 1)
    assert outcome.sent == [7 * (rank != root) for rank in range(size)]


@pytest.mark.parametrize("size", [*SIZES, 257])
def test_allgather(size):
    counts = [rank * 7 % 5 for rank in range(size)]
    outcome = simulate("allgather", scattered(size, size), counts)
    assert outcome.values == [[(1 << rank, rank) for rank in range(size)]] * size
    for rank, blocks in enumerate(outcome.blocks):
        assert [block[0] for block in blocks] == counts and blocks[rank][1] == 0
        assert_covers(blocks, 2, sum(counts))
    assert outcome.rounds == size - 1
    assert sum(outcome.sent) == sum(counts) * (size - 1)


@pytest.mark.parametrize("size", [*SIZES, 257])
def test_reducescatter(size):
    counts = [rank * 7 % 5 for rank in range(size)]
    outcome = simulate("reducescatter", scattered(size, size), counts)
    for rank, blocks in enumerate(outcome.blocks):
        assert outcome.values[rank][rank][0] == 2**size - 1
        assert [block[0] for block in blocks] == counts and blocks[rank][2] == 0
        assert_covers(blocks, 1, sum(counts))
    assert outcome.rounds == size - 1
    assert outcome.sent == [sum(counts) - own for own in counts]


@pytest.mark.parametrize("size", [*SIZES, 257])
def test_shares_are_reduced_and_gathered_with_the_bytes_of_one_allreduce(size):
    hosts, counts = scattered(size, size), [rank * 7 % 5 for rank in range(size)]
    reduced, gathered = (simulate(f"{half} shares", hosts, counts) for half in ("reduce", "gather"))
    assert all(reduced.values[rank][rank][0] == 2**size - 1 for rank in range(size))
    assert gathered.values == [[(1 << rank, rank) for rank in range(size)]] * size
    for outcome in reduced, gathered:
        assert outcome.rounds <= max(hosts) + 1
        assert sum(outcome.sent) == sum(counts) * (size - 1)
        across = sum(n for (a, b), n in outcome.crossings.items() if hosts[a] != hosts[b])
        assert across == sum(counts) * max(hosts)


@pytest.mark.parametrize(
    ("hosts", "size", "best"),
    [
        (list(range(64)), 16 << 10, "doubling"),
        (list(range(512)), 4 << 20, "tree"),
        (list(range(8)), 256 << 20, "ring"),
        ([0] * 8, 64 << 20, "direct"),
        ([0, 0, 1, 1, 1], 16 << 20, "hierarchical"),
    ],
)
def test_auto_takes_each_algorithm_where_it_wins(hosts, size, best):
    assert _core.cheapest_allreduce(hosts, size) == best


@pytest.mark.parametrize("size", SIZES)
def test_alltoall(size):
    counts = np.random.default_rng(size).integers(3, size=(size, size))
    sends, receives = {}, {}
    for rank, raw in enumerate(
        _core.schedules("alltoall", scattered(size, size), counts.ravel().tolist())
    ):
        blocks = np.frombuffer(raw[0], np.uint64).reshape(-1, 3).tolist()
        steps = np.frombuffer(raw[1], np.int32).reshape(-1, 6).tolist()
        assert blocks[rank] == [
            counts[rank, rank],
            counts[rank, :rank].sum(),
            counts[:rank, rank].sum(),
        ]
        assert len(steps) == 2 * (size - 1)
        for number, action, peer, block, _, _ in steps:
            assert number < size - 1
            if action == SEND:
                assert blocks[block] == [counts[rank, peer], counts[rank, :peer].sum(), NOWHERE]
                sends[rank, peer] = number
            else:
                assert blocks[block] == [counts[peer, rank], NOWHERE, counts[:peer, rank].sum()]
                receives[peer, rank] = number
    assert sends == receives, "each send meets its receive in the same round"
    assert len(sends) == size * (size - 1)
