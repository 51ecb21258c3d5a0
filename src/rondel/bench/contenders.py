"""The allreduces that are compared, each in the fastest form that its library offers Python."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
import torch.distributed as dist

import rondel.torch as hvd
from rondel.bench.job import Job
from rondel.bench.nccl import Nccl
from rondel.bench.sweep import DATATYPES, Case

Call = Callable[[], object]


class Contender(Protocol):
    """Binds arguments ahead of time, so that the clock sees only the library's own work."""

    note: str
    """What a reader must know about its figures."""

    def supports(self, case: Case) -> bool:
        """Whether the library has this type and reduction. Every rank must ask."""

    def in_place(self, case: Case, tensor: torch.Tensor) -> Call: ...

    def out_of_place(self, case: Case, tensor: torch.Tensor, output: torch.Tensor) -> Call:
        """The call either fills `output`, or returns a tensor of its own."""


def contender(name: str, job: Job) -> Contender:
    if name == "mpi":
        return Mpi(job)
    if name == "nccl":
        return Nccl(job)
    if name == "gloo":
        return TorchDistributed(job)
    return Rondel(name)


class Rondel:
    note = "Out of place, Rondel allocates and frees its result in each call, as it does for users."

    def __init__(self, algorithm: str) -> None:
        self._algorithm = algorithm
        self._ops = {
            "sum": hvd.Sum,
            "prod": hvd.Product,
            "max": hvd.Max,
            "min": hvd.Min,
            "avg": hvd.Average,
        }

    def supports(self, case: Case) -> bool:
        return True

    def in_place(self, case: Case, tensor: torch.Tensor) -> Call:
        return partial(hvd.allreduce_, tensor, op=self._ops[case.op], algorithm=self._algorithm)

    def out_of_place(self, case: Case, tensor: torch.Tensor, output: torch.Tensor) -> Call:
        return partial(hvd.allreduce, tensor, op=self._ops[case.op], algorithm=self._algorithm)


class Mpi:
    note = "mpi is MPI_Allreduce through mpi4py, on buffers made beforehand."

    def __init__(self, job: Job) -> None:
        from mpi4py import MPI

        self._mpi = MPI
        self._allreduce = job.comm.Allreduce
        self._ops = {"sum": MPI.SUM, "prod": MPI.PROD, "max": MPI.MAX, "min": MPI.MIN}
        names = {"half": "FLOAT16_T", "float": "FLOAT", "double": "DOUBLE"}
        self._types = {
            name: getattr(MPI, names.get(name, f"{name.upper()}_T")) for name in DATATYPES
        }

    def supports(self, case: Case) -> bool:
        datatype = self._types[case.datatype]
        if case.op not in self._ops or datatype == self._mpi.DATATYPE_NULL:
            return False
        try:
            self._ops[case.op].Reduce_local([bytes(8), 1, datatype], [bytearray(8), 1, datatype])
        except self._mpi.Exception:
            return False
        return True

    def in_place(self, case: Case, tensor: torch.Tensor) -> Call:
        message = self._message(case, tensor)
        return partial(self._allreduce, self._mpi.IN_PLACE, message, self._ops[case.op])

    def out_of_place(self, case: Case, tensor: torch.Tensor, output: torch.Tensor) -> Call:
        messages = self._message(case, tensor), self._message(case, output)
        return partial(self._allreduce, *messages, self._ops[case.op])

    def _message(self, case: Case, tensor: torch.Tensor) -> tuple:
        memory = self._mpi.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes)
        return memory, case.count, self._types[case.datatype]


class TorchDistributed:
    def __init__(self, job: Job) -> None:
        job.start_torch_distributed()
        self.note = (
            f"{job.device.backend} is torch.distributed.all_reduce; "
            "out of place, it first copies into a buffer made beforehand."
        )
        self._place = job.device.place
        self._ops = {
            "sum": dist.ReduceOp.SUM,
            "prod": dist.ReduceOp.PRODUCT,
            "max": dist.ReduceOp.MAX,
            "min": dist.ReduceOp.MIN,
            "avg": dist.ReduceOp.AVG,
        }

    def supports(self, case: Case) -> bool:
        # This varies with torch's version, so try it.
        dtype = getattr(torch, DATATYPES[case.datatype][0])
        try:
            self.in_place(case, torch.ones(1, dtype=dtype, device=self._place))()
        except (RuntimeError, TypeError, ValueError):
            return False
        return True

    def in_place(self, case: Case, tensor: torch.Tensor) -> Call:
        return partial(dist.all_reduce, tensor, self._ops[case.op])

    def out_of_place(self, case: Case, tensor: torch.Tensor, output: torch.Tensor) -> Call:
        op = self._ops[case.op]
        return lambda: dist.all_reduce(output.copy_(tensor), op)
