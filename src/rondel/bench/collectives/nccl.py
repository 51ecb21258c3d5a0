"""Calls `ncclAllReduce` directly, with a blocking communicator, on the current stream."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_char, c_char_p, c_int, c_size_t, c_void_p

import torch
from torch import Tensor

from rondel._runtime import gpu
from rondel.bench.cases import OPS, Case
from rondel.bench.job import BenchJob
from rondel.bench.outcome import BenchError

# These types are in the order of NCCL's enum, as the names in OPS are.
_TYPES = "int8 uint8 int32 uint32 int64 uint64 half float double bfloat16".split()  # noqa: SIM905


class _Id(ctypes.Structure):
    _fields_ = [("bytes", c_char * 128)]


class Nccl:
    note = "nccl is ncclAllReduce through ctypes, on buffers made beforehand."

    def __init__(self, job: BenchJob) -> None:
        try:
            self._library = library = ctypes.CDLL(gpu.find("nccl"))
        except gpu.MissingLibrary as problem:
            raise BenchError(f"NCCL cannot be loaded: {problem}") from None
        library.ncclGetErrorString.restype = c_char_p
        library.ncclCommInitRank.argtypes = c_void_p, c_int, _Id, c_int
        self._stream = c_void_p(torch.cuda.current_stream(job.device.place).cuda_stream)
        self._comm, own = c_void_p(), _Id()
        if job.rank == 0:
            self._check(library.ncclGetUniqueId(byref(own)))
        shared = _Id.from_buffer_copy(job.comm.bcast(bytes(own)))
        self._check(library.ncclCommInitRank(byref(self._comm), job.size, shared, job.rank))

    def supports(self, case: Case) -> bool:
        return case.op != "avg" or "int" not in case.datatype  # NCCL's sum would overflow.

    def allreduce(self, case: Case, tensor: Tensor, output: Tensor) -> Callable[[], None]:
        source, to = c_void_p(tensor.data_ptr()), c_void_p(output.data_ptr())
        count, kind, op = c_size_t(case.count), _TYPES.index(case.datatype), OPS.index(case.op)
        allreduce, comm, stream = self._library.ncclAllReduce, self._comm, self._stream
        return lambda: self._check(allreduce(source, to, count, kind, op, comm, stream))

    def _check(self, result: int) -> None:
        if result:
            raise RuntimeError(f"NCCL failed: {self._library.ncclGetErrorString(result).decode()}")
