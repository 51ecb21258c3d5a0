"""How gradients are cut into buckets."""

import random

import pytest

from rondel._training import assignment


def test_a_bucket_closes_as_soon_as_it_is_full():
    assert assignment.plan([4, 4, 4, 100, 1, 1], "aaaaaa", 8) == [[0, 1], [2, 3], [4, 5]]


def test_kinds_never_share_a_bucket():
    assert assignment.plan([4, 4, 4, 4, 4], "abbaa", 8) == [[1, 2], [0, 3], [4]]


@pytest.mark.parametrize("seed", range(30))
def test_every_tensor_is_in_one_bucket_and_buckets_complete_in_order(seed):
    generator = random.Random(seed)
    count, limit = generator.choice([0, 1, 50, 9000]), generator.choice([1, 500, 10**9])
    sizes = [generator.choice([0, 1, 100, 2000]) for _ in range(count)]
    kinds = [generator.randrange(1 + seed % 3) for _ in range(count)]
    buckets = assignment.plan(sizes, kinds, limit)
    assert sorted(index for bucket in buckets for index in bucket) == list(range(count))
    assert [max(bucket) for bucket in buckets] == sorted(map(max, buckets))
    for bucket in buckets:
        assert len({kinds[index] for index in bucket}) == 1
        assert sum(sizes[index] for index in bucket[:-1]) < limit
        assert len(bucket) <= assignment.MOST_TENSORS
