"""Horovod's names, argument orders and variables, which its scripts rely on."""

import importlib
import inspect

import pytest

import rondel
import rondel.torch as hvd
from rondel._settings import Settings

REDUCE = "average name op prescale_factor postscale_factor process_set"
SCATTER = "name op process_set prescale_factor postscale_factor"
ARGUMENTS = {
    "init": "comm process_sets",
    "start_timeline": "file_path mark_cycles",
    "allreduce": "tensor " + REDUCE.replace("op ", "compression op "),
    "grouped_allreduce": "tensors " + REDUCE.replace("op ", "compression op "),
    "allreduce_ allreduce_async allreduce_async_": f"tensor {REDUCE}",
    "grouped_allreduce_ grouped_allreduce_async grouped_allreduce_async_": f"tensors {REDUCE}",
    "allgather allgather_async": "tensor name process_set",
    "grouped_allgather grouped_allgather_async": "tensors name process_set",
    "broadcast broadcast_ broadcast_async broadcast_async_": "tensor root_rank name process_set",
    "alltoall alltoall_async": "tensor splits name process_set",
    "reducescatter": "tensor " + SCATTER.replace("op ", "compression op "),
    "grouped_reducescatter": "tensors " + SCATTER.replace("op ", "compression op "),
    "reducescatter_async": f"tensor {SCATTER}",
    "grouped_reducescatter_async": f"tensors {SCATTER}",
    "sparse_allreduce_async": "tensor name op process_set",
    "poll synchronize": "handle",
    "join": "device",
    "barrier add_process_set remove_process_set": "process_set",
    "ProcessSet": "ranks_or_comm",
    "shutdown is_initialized is_homogeneous stop_timeline rank size local_rank local_size "
    "cross_rank cross_size mpi_threads_supported mpi_enabled gloo_enabled mpi_built gloo_built "
    "nccl_built ddl_built ccl_built cuda_built rocm_built": "",
}
ELSEWHERE = [
    ("functions", "broadcast_parameters", "params root_rank process_set"),
    ("functions", "broadcast_optimizer_state", "optimizer root_rank model process_set"),
    ("functions", "broadcast_object", "obj root_rank name process_set"),
    ("functions", "allgather_object", "obj name process_set"),
    ("sync_batch_norm", "SyncBatchNorm", "num_features eps momentum affine track_running_stats"),
    (
        "optimizer",
        "DistributedOptimizer",
        "optimizer named_parameters compression backward_passes_per_step op "
        "gradient_predivide_factor num_groups groups sparse_as_dense process_set",
    ),
]
CALLS = [("mpi_ops", n, order) for names, order in ARGUMENTS.items() for n in names.split()]


@pytest.mark.parametrize(("module", "name", "order"), CALLS + ELSEWHERE)
def test_a_call_is_in_its_submodule_and_takes_its_arguments_in_order(module, name, order):
    function = getattr(importlib.import_module(f"rondel.torch.{module}"), name)
    assert function is getattr(hvd, name)
    parameters = inspect.signature(function).parameters.values()
    assert [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] == order.split()


def test_the_reductions_and_the_exceptions():
    from rondel.common import exceptions, process_sets

    assert [hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product] == list(range(6))
    assert exceptions.HorovodInternalError is hvd.HorovodInternalError is rondel.RondelError
    assert issubclass(exceptions.HorovodVersionMismatchError, ImportError)
    interrupt = exceptions.HostsUpdatedInterrupt(skip_sync=True)
    assert isinstance(interrupt, RuntimeError) and interrupt.skip_sync
    assert process_sets.global_process_set is hvd.global_process_set


def test_horovods_variables_are_read_as_people_type_them():
    given = {
        "FUSION_THRESHOLD": " 4096\r",
        "TIMELINE": "Trace.json",
        "TIMELINE_MARK_CYCLES": "True",
    }
    given |= {"LOG_LEVEL": "INFO", "CYCLE_TIME": "5", "AUTOTUNE": "", "RANK": "0"}
    settings = Settings.read({f"HOROVOD_{name}": value for name, value in given.items()})
    assert settings == Settings(
        bucket_bytes=4096,
        timeline="Trace.json",
        mark_cycles=True,
        log_level="info",
        without_effect=("HOROVOD_CYCLE_TIME",),
    )
    for name in ("HOROVOD_FUSION_THRESHOLD", "HOROVOD_LOG_LEVEL", "RONDEL_WAIT"):
        with pytest.raises(rondel.RondelError, match=f"{name} is '64MB'"):
            Settings.read({name: "64MB"})


def test_one_line_names_the_variables_that_have_no_effect(program):
    variables = {
        "HOROVOD_CYCLE_TIME": 5,
        "HOROVOD_CACHE_CAPACITY": 1,
        "HOROVOD_FUSION_THRESHOLD": 9,
    }
    job = program("import rondel; rondel.init()", env=variables)
    names = "HOROVOD_CACHE_CAPACITY, HOROVOD_CYCLE_TIME"
    assert job.output == f"Rondel: these have no effect: {names}\n"


def test_the_hierarchical_flag_chooses_that_algorithm_unless_another_is_named():
    flag = {"HOROVOD_HIERARCHICAL_ALLREDUCE": "1"}
    assert Settings.read(flag).algorithm == "hierarchical"
    assert Settings.read(flag | {"RONDEL_ALGORITHM": "tree"}).algorithm == "tree"
