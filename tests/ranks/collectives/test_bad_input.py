"""A bad argument raises on the rank that passed it, before anything is sent."""

import numpy as np
import pytest
import torch
from harness import data, training

import rondel
import rondel.torch as hvd

pytestmark = pytest.mark.layouts("alone", "openmpi-2-shm")


@pytest.fixture(autouse=True)
def job_stays_in_step(rank, size):
    """Only the last rank makes the bad call, so a number or a name that it used up would show."""
    yield
    assert hvd.allreduce(torch.tensor(rank), op=hvd.Max) == size - 1


@pytest.fixture
def refused(rank, size):
    def check(error, pattern, call, *arguments, **options):
        __tracebackhide__ = True
        if rank == size - 1:
            with pytest.raises(error, match=pattern):
                call(*arguments, **options)

    return check


@pytest.fixture
def array(api):
    return api.array(data.sample(0, 4))


@pytest.mark.parametrize("value", [None, "text", [1.0, 2.0], {}], ids=lambda v: type(v).__name__)
def test_no_array(api, refused, value):
    for call in api.allreduce, api.allreduce_async_, api.allgather, api.reducescatter:
        refused(TypeError, type(value).__name__, call, value)
    refused(TypeError, type(value).__name__, api.broadcast_, value, 0)


def test_an_unknown_reduction(api, refused, array):
    refused(ValueError, "17", api.allreduce, array, op=17)
    refused(ValueError, "median", api.allreduce_async, array, op="median")


def test_op_together_with_average(api, refused, array):
    refused(ValueError, "average", api.allreduce, array, average=True, op=api.Sum)


def test_an_unknown_algorithm(api, refused, array):
    refused(
        ValueError, "(?s)(?=.*butterfly)(?=.*ring)", api.allreduce, array, algorithm="butterfly"
    )


def test_a_root_outside_the_job(api, refused, array, size):
    for root in -1, size, 2**40:
        refused(ValueError, str(root), api.broadcast, array, root)
        refused(ValueError, str(root), api.broadcast_object, "object", root)
    refused((TypeError, ValueError), "root", api.broadcast_, array, 0.5)


def test_a_name_that_is_no_string(api, refused, array):
    refused(TypeError, "name", api.allreduce, array, name=3)


def test_a_reduction_that_the_type_lacks(api, refused):
    for op in api.Min, api.Max, api.Product:
        complexes = api.array(data.sample(0, 4, torch.complex64))
        refused(ValueError, "complex", api.allreduce, complexes, op=op)
    refused(ValueError, "bool", api.allreduce, api.array(data.sample(0, 4, torch.bool)))


def test_only_rows_can_be_scattered(api, refused):
    refused(ValueError, "dimension", api.reducescatter, api.array(data.sample(0, ())))
    refused(ValueError, "dimension", api.scatter, api.array(data.sample(0, ())), 0)


def test_only_whole_integers_have_bitwise_reductions(api, refused):
    floats, integers = (api.array(data.sample(0, 3, d)) for d in (torch.float32, torch.int32))
    refused(ValueError, "BitwiseOr of float32", api.allreduce, floats, op=api.BitwiseOr)
    refused(ValueError, "scaled", api.allreduce, integers, op=api.BitwiseOr, prescale_factor=2)


def test_an_unknown_handle(api, refused):
    refused(ValueError, "handle", api.poll, 10**9)


@pytest.mark.parametrize("dtype", ["object", "U3", "datetime64[s]", "longdouble"])
def test_a_numpy_type_that_is_no_number_of_ours(refused, dtype):
    refused(ValueError, "dtype|type", rondel.allreduce, np.zeros(4, dtype))


def test_a_torch_type_that_has_no_arithmetic(refused):
    refused(ValueError, "float8", hvd.allreduce, torch.zeros(4, dtype=torch.float8_e5m2))


def test_the_other_byte_order_is_never_added_as_ours(rank, size):
    array = np.array([rank + 255], np.dtype("int32").newbyteorder())
    try:
        result = rondel.allreduce(array, op=rondel.Sum)
    except ValueError as error:
        assert "order" in str(error) or str(array.dtype) in str(error)
    else:
        assert result.tolist() == [sum(range(255, 255 + size))]


def test_a_tensor_without_dense_memory(refused):
    refused(ValueError, "sparse", hvd.allgather, torch.eye(3).to_sparse())
    refused(ValueError, "sparse", hvd.allreduce, torch.eye(3).to_sparse(), op=hvd.Max)
    refused(ValueError, "takes no out", hvd.allreduce, torch.eye(3).to_sparse(), out=torch.eye(3))
    refused(ValueError, "meta", hvd.allreduce, torch.empty(3, device="meta"))


def test_in_place_needs_memory_that_can_take_the_result(refused):
    frozen = np.frombuffer(bytes(16), np.float32)
    refused(ValueError, "read-only", rondel.allreduce_, frozen)
    refused(ValueError, "read-only", rondel.broadcast_async_, frozen, 0)
    refused(ValueError, "memory", hvd.allreduce_, torch.ones(1).expand(4))


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"backward_passes_per_step": 0}, "backward_passes_per_step"),
        ({"op": hvd.Sum, "gradient_predivide_factor": 2.0}, "gradient_predivide_factor"),
        ({"gradient_predivide_factor": 0.0}, "gradient_predivide_factor"),
        ({"bucket_bytes": -1}, "bucket_bytes"),
        ({"algorithm": "butterfly"}, "butterfly"),
    ],
    ids=["passes", "predivided_sum", "predivide_by_zero", "bucket_bytes", "algorithm"],
)
def test_a_bad_optimizer_option(refused, options, pattern):
    optimizer = training.sgd(training.network().parameters())
    refused(ValueError, pattern, hvd.DistributedOptimizer, optimizer, **options)


def test_bad_parameter_names(refused):
    model = training.network()
    optimizer, named = training.sgd(model.parameters()), list(model.named_parameters())
    twins = [("twin", parameter) for _, parameter in named]
    refused(ValueError, "twin", hvd.DistributedOptimizer, optimizer, twins)
    refused(ValueError, "named_parameters", hvd.DistributedOptimizer, optimizer, named[1:])
    refused(ValueError, "named_parameters", hvd.DistributedOptimizer, optimizer, model.parameters())
