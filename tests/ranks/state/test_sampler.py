"""ShardSampler."""

import json
from pathlib import Path

import pytest
import torch
from harness import peers
from torch.utils.data import DataLoader

import rondel.torch as hvd

pytestmark = [pytest.mark.layouts("alone", "mpich-h1h1h2-auto"), pytest.mark.gpu(None)]


def everyones(indices):
    return sorted(index for share in peers.gather(list(indices)) for index in share)


@pytest.mark.parametrize("length", [0, 1, 10, 12])
def test_each_sample_goes_to_one_rank_unless_shares_are_to_be_equal(length, rank, size):
    exact = hvd.ShardSampler(range(length))
    assert everyones(exact) == list(range(length))
    assert list(hvd.ShardSampler(range(length), shuffle=False)) == list(range(rank, length, size))
    padded, dropped = (hvd.ShardSampler(range(length), **{o: True}) for o in ("pad", "drop_last"))
    assert (len(padded), len(dropped)) == (-(-length // size), length // size)
    assert set(everyones(padded)) == set(range(length))
    assert len(set(everyones(dropped))) == length // size * size
    assert [len(s) for s in (exact, padded, dropped)] == [
        len(list(s)) for s in (exact, padded, dropped)
    ]


def test_each_epoch_and_seed_has_an_order_of_its_own():
    sampler = hvd.ShardSampler(range(100))
    first = list(sampler)
    assert first == list(sampler) != list(hvd.ShardSampler(range(100), seed=1))
    sampler.set_epoch(1)
    assert list(sampler) != first


@pytest.mark.parametrize("workers", [0, 1])
def test_it_resumes_in_mid_epoch_on_another_number_of_ranks(added, workers, rank):
    sampler = hvd.ShardSampler(range(50), seed=3)
    sampler.set_epoch(4)
    batches = iter(DataLoader(range(50), batch_size=4, sampler=sampler, num_workers=workers))
    seen = everyones(torch.cat([next(batches), next(batches)]).tolist())
    if workers:
        with pytest.raises(ValueError, match="fetch ahead"):
            sampler.state_dict()
    state = sampler.state_dict(8 if workers else None)
    if (alone := added([0])).included():
        resumed = hvd.ShardSampler(range(50), seed=3, process_set=alone)
        resumed.load_state_dict(state)
        resumed.set_epoch(resumed.epoch)
        assert len(resumed) == 50 - len(seen)
        assert sorted([*seen, *resumed]) == list(range(50))
        resumed.set_epoch(5)
        assert len(resumed) == len(list(resumed)) == 50


def test_a_state_of_version_1_opens(rank, size):
    stored = json.loads((Path(__file__).parents[2] / "fixtures/shard_sampler_1.json").read_text())
    sampler = hvd.ShardSampler(range(10), seed=7)
    sampler.load_state_dict(stored["state"])
    assert sampler.state_dict() == stored["state"]
    assert list(sampler) == stored["rest"][rank::size]


def test_bad_arguments_and_states_are_refused():
    sampler = hvd.ShardSampler(range(10))
    state = sampler.state_dict()
    for key, value in (
        ("version", 2),
        ("length", 11),
        ("seed", 1),
        ("position", 11),
        ("epoch", None),
    ):
        with pytest.raises(ValueError, match=key):
            sampler.load_state_dict(state | {key: value})
    with pytest.raises(ValueError, match="consumed"):
        sampler.state_dict(1)
    with pytest.raises(TypeError, match="length"):
        hvd.ShardSampler(iter([]))
