"""An option of the wrong type is refused by name, though Python would take "no" for true."""

import pytest
import torch

import rondel.torch as hvd

pytestmark = [pytest.mark.layouts("alone", "mpich-h1h1h2-auto"), pytest.mark.gpu(None)]


def wrap(**options):
    model = torch.nn.Linear(2, 2)
    return hvd.distribute(model, torch.optim.SGD(model.parameters(), lr=1), **options)


def shard_sampler(**options):
    return hvd.ShardSampler(range(4), **options)


def elastic_sampler(**options):
    return hvd.elastic.ElasticSampler(range(4), **options)


SWITCHES = [
    *((wrap, name) for name in ("master_weights", "overlap_forward", "sparse_as_dense")),
    (wrap, "shard_within_hosts"),
    *((shard_sampler, name) for name in ("shuffle", "pad", "drop_last")),
    (elastic_sampler, "shuffle"),
    (hvd.Compression.int8, "error_feedback"),
    (hvd.Compression.random_k, "error_feedback"),
    (lambda **options: hvd.start_timeline("unused.json", **options), "mark_cycles"),
]
NUMBERS = [
    *((wrap, name) for name in ("backward_passes_per_step", "bucket_bytes", "groups", "op")),
    (wrap, "gradient_predivide_factor"),
    (shard_sampler, "seed"),
    (elastic_sampler, "seed"),
    (hvd.Compression.top_k, "ratio"),
    (hvd.Compression.terngrad, "clip"),
    (hvd.Compression.power_sgd, "rank"),
    (lambda **options: hvd.allreduce(torch.ones(1), **options), "prescale_factor"),
    (lambda **options: hvd.grouped_allreduce([torch.ones(1)], **options), "postscale_factor"),
    (hvd.Averaging.local_sgd, "period"),
    (lambda **options: hvd.GradientMonitor(8, **options), "interval"),
    (lambda **options: hvd.broadcast(torch.ones(1), **options), "root_rank"),
]


@pytest.mark.parametrize(("call", "name"), SWITCHES)
def test_a_switch_takes_only_true_or_false(call, name):
    for value in 3, "none", "False", 1.0, [], None:
        with pytest.raises(ValueError, match=f"{name} must be True or False, but is"):
            call(**{name: value})


def test_shard_takes_a_switch_or_a_stage():
    for value in 4, -1, "2", "False", 1.0, [], None:
        with pytest.raises(ValueError, match="shard must be True or False, or the stage 1, 2 or 3"):
            wrap(shard=value)


@pytest.mark.parametrize(("call", "name"), NUMBERS)
def test_a_number_is_neither_text_nor_true(call, name):
    for value in "1", True:
        with pytest.raises((TypeError, ValueError), match=name):
            call(**{name: value})


def test_true_is_no_rank_even_where_1_has_been_one(size):
    hvd.broadcast(torch.ones(1), root_rank=min(1, size - 1))
    with pytest.raises(TypeError, match="root_rank"):
        hvd.broadcast(torch.ones(1), root_rank=size > 1)
