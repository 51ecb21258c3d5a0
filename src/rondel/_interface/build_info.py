"""Horovod's questions about its build. Rondel has one build, so it answers for this machine."""

import ctypes

from rondel import _core
from rondel._runtime import gpu, world


def mpi_built() -> bool:
    return True


def mpi_enabled() -> bool:
    return True


def mpi_threads_supported() -> bool:
    """True, since `init()` insists on it: the program may use mpi4py too."""
    world.known()
    return True


def cuda_built() -> bool:
    """Whether NVIDIA's driver and NVRTC can be loaded."""
    try:
        return bool(gpu.find("cuda") and gpu.find("nvrtc"))
    except gpu.MissingLibrary:
        return False


def nccl_built() -> int:
    """NCCL's version, such as 22907 for 2.29.7, or 0 if it cannot be used."""
    version = ctypes.c_int()
    try:
        if cuda_built():
            ctypes.CDLL(gpu.find("nccl")).ncclGetVersion(ctypes.byref(version))
    except gpu.MissingLibrary:
        return 0
    return version.value if version.value >= _core.OLDEST_NCCL else 0


def gloo_built() -> bool:
    return False


def gloo_enabled() -> bool:
    return False


def ddl_built() -> bool:
    return False


def ccl_built() -> bool:
    return False


def rocm_built() -> bool:
    return False
