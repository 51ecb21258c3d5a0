"""Every pair of options is either refused by name, or trains as each of the two promises."""

import contextlib
import itertools
import re
from typing import NamedTuple

import pytest
import torch
from harness import peers, stage3, training
from harness.training import network, sgd
from torch.nn.utils import parameters_to_vector

import rondel.torch as hvd
from rondel.torch._optimizer import compatibility

pytestmark = [pytest.mark.layouts("openmpi-2-shm"), pytest.mark.gpu(None)]
without_torchs_group = stage3.without_torchs_group
C, A = hvd.Compression, hvd.Averaging
EXACT, ROUNDED = 1e-12, 2e-3


class Narrow(C.fp16):
    @staticmethod
    def compress(tensor):
        return tensor.float(), tensor.dtype


class Sample(NamedTuple):
    keyword: str
    value: object
    tolerance: float | None = EXACT
    """How far the option may move the weights, or None if it trains in another way on purpose."""


SAMPLES = {
    "shard=True": Sample("shard", True),
    "shard=2 or 3": Sample("shard", 2),
    "shard=3": Sample("shard", 3),
    "master_weights=True": Sample("master_weights", True),
    "overlap_forward=True": Sample("overlap_forward", True),
    "monitor=": Sample("monitor", hvd.GradientMonitor(training.ROWS)),
    "compression=fp16 or bf16": Sample("compression", C.fp16, ROUNDED),
    "compression=power_sgd or random_k": Sample("compression", C.power_sgd(1), None),
    "compression=int8, sign, qsgd, terngrad, top_k, dgc or a Codec": Sample(
        "compression", C.top_k(0.25), None
    ),
    "compression=a Compressor": Sample("compression", Narrow, 1e-6),
    "averaging=local_sgd or sma": Sample("averaging", A.sma(0.5), None),
    "averaging=diloco": Sample("averaging", A.diloco(2), None),
    "averaging=pairs": Sample("averaging", A.pairs(), None),
    "op=Sum": Sample("op", hvd.Sum),
    "op=Min, Max or Product": Sample("op", hvd.Max, None),
    "op=Adasum": Sample("op", hvd.Adasum, None),
    "algorithm=": Sample("algorithm", "tree"),
    "gradient_predivide_factor=": Sample("gradient_predivide_factor", 4.0),
    "RONDEL_WAIT=step": Sample("RONDEL_WAIT", "step"),
    "mark_local()": Sample("local", True),
}
# These options have no conflicts, and so are no features in the table.
BUCKETS = {"bucket_bytes": Sample("bucket_bytes", 256), "groups": Sample("groups", 2)}
FEATURES = [*compatibility.FEATURES, *(compatibility.Feature(name, bool) for name in BUCKETS)]
SAMPLES |= BUCKETS
BOTH_STAGES = next(feature for feature in FEATURES if feature.name == "shard=2 or 3")
PAIRS = [
    pytest.param(one, other, id=f"{one.name[:24]} + {other.name[:24]}")
    for one, other in itertools.combinations(FEATURES, 2)
    if SAMPLES[one.name].keyword != SAMPLES[other.name].keyword
]


def trained(run, samples):
    options = {s.keyword: s.value for s in samples if not s.keyword.startswith("RONDEL_")}
    torch.manual_seed(0)
    model = network()
    parameters = list(model.parameters())
    if options.pop("local", False):
        parameters.append(torch.nn.Parameter(torch.full([2], float(hvd.rank()))))
        hvd.mark_local(parameters[-1])
    rate = 0.1 / hvd.size() if options.get("op") == hvd.Sum else 0.1
    optimizer = run.wrap(model, sgd(parameters, lr=rate, weight_decay=0), **options)
    run.steps(model, optimizer, range(5))
    if run.distributed:
        optimizer.average_weights()
        optimizer.close()
    return parameters_to_vector(stage3.weights_of(model).values())


@pytest.mark.parametrize(("one", "other"), PAIRS)
def test_a_pair_is_refused_or_works(run, request, one, other):
    samples = [SAMPLES[one.name], SAMPLES[other.name]]
    if settings := {s.keyword: s.value for s in samples if s.keyword.startswith("RONDEL_")}:
        request.getfixturevalue("restart")(**settings)
    # Stage 3 also has the conflicts that it shares with stage 2.
    if one.name == "shard=3" and compatibility.conflict(BOTH_STAGES, other):
        one = BOTH_STAGES
    if compatibility.conflict(one, other):
        with pytest.raises(ValueError, match="cannot be used with") as caught:
            trained(run, samples)
        assert one.name in str(caught.value) and other.name in str(caught.value)
        return
    weights = trained(run, samples)
    peers.assert_same_bits(weights)
    # The reference is one process, or the option that changes training, which has its own tests.
    changing = [sample for sample in samples if sample.tolerance is None]
    assert len(changing) < 2, "this pair needs a reference of its own"
    expected = trained(run if changing else training.OneProcess(run.device), changing)
    tolerance = max(sample.tolerance or 0 for sample in samples)
    torch.testing.assert_close(weights, expected, rtol=0, atol=tolerance)


def test_a_new_way_of_averaging_is_refused_as_the_others_are(run):
    new = A(type("New", (A.local_sgd(1)._kind,), {}), {"period": 1})
    with pytest.raises(ValueError, match=r"averaging=.* cannot be used with shard=True"):
        trained(run, [Sample("averaging", new), Sample("shard", True)])


@pytest.mark.parametrize("feature", compatibility.FEATURES[:-2], ids=lambda f: f.name[:24])
def test_join_is_refused_or_works(run, rank, feature):
    sample, model = SAMPLES[feature.name], network()
    optimizer = run.wrap(model, sgd(model.parameters()), **{sample.keyword: sample.value})
    feature = BOTH_STAGES if feature.name == "shard=3" else feature
    is_refused = compatibility.conflict(feature, compatibility.JOIN)
    run.steps(model, optimizer, range(2 if is_refused else 2 + rank))
    refusal = pytest.raises(hvd.RondelError, match=re.escape(feature.name))
    with refusal if is_refused else contextlib.nullcontext():
        hvd.join()
    optimizer.average_weights()
    peers.assert_same_bits(*stage3.weights_of(model).values())
