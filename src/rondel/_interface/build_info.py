"""Horovod's queries about its build. Rondel has only one build, so it answers for this machine."""

import ctypes

from rondel import _core
from rondel._runtime import gpu, world


def mpi_built() -> bool:
    """Return `True`, since every build of Rondel supports MPI."""
    return True


def mpi_enabled() -> bool:
    """Return `True`, since the ranks of a job meet through MPI."""
    return True


def mpi_threads_supported() -> bool:
    """Return `True`, since `init()` demands MPI's thread support. A program may use mpi4py too."""
    world.known()
    return True


def cuda_built() -> bool:
    """Return whether NVIDIA's driver and NVRTC can be loaded."""
    try:
        return bool(gpu.find("cuda") and gpu.find("nvrtc"))
    except gpu.MissingLibrary:
        return False


def nccl_built() -> int:
    """Return NCCL's version, such as 22907 for 2.29.7, or 0 if it cannot be used."""
    version = ctypes.c_int()
    try:
        if cuda_built():
            ctypes.CDLL(gpu.find("nccl")).ncclGetVersion(ctypes.byref(version))
    except gpu.MissingLibrary:
        return 0
    return version.value if version.value >= _core.OLDEST_NCCL else 0


def gloo_built() -> bool:
    """Return `False`, since Rondel does not use Gloo."""
    return False


def gloo_enabled() -> bool:
    """Return `False`, since Rondel does not use Gloo."""
    return False


def ddl_built() -> bool:
    """Return `False`, since Rondel does not use IBM's DDL."""
    return False


def ccl_built() -> bool:
    """Return `False`, since Rondel does not use oneCCL."""
    return False


def rocm_built() -> bool:
    """Return `False`, since Rondel does not support AMD's GPUs."""
    return False
