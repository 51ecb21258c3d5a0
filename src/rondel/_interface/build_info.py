"""Horovod's queries about its build. Rondel has only one build, so it answers for this machine."""

import ctypes
import os

from rondel import _core
from rondel._bootstrap import launchers, mpi
from rondel._runtime import gpu, world


def mpi_built() -> bool:
    """Return whether mpi4py is installed, without importing it."""
    return mpi.is_installed()


def mpi_enabled() -> bool:
    """Return whether `init()` has run, and mpi4py's `COMM_WORLD` holds the launcher's ranks."""
    if not world.is_initialized():
        return False
    known = world.known()
    if known.has_no_peers:
        return mpi_built() and launchers.OWN_STORE not in os.environ
    # With RONDEL_TRANSPORT=tcp, ranks that have met through MPI keep it beside their TCP.
    return isinstance(getattr(known.bootstrap, "beside", None) or known.bootstrap, mpi.MpiBootstrap)


def mpi_threads_supported() -> bool:
    """Return whether a program may use mpi4py beside Rondel, as it may in any job with MPI."""
    world.known()
    return mpi_enabled()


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
    """Return `True`. Gloo is Horovod's way to run without MPI, and Rondel's TCP takes its place."""
    return True


def gloo_enabled() -> bool:
    """Return whether `init()` has run, and the job has no MPI."""
    return world.is_initialized() and not mpi_enabled()


def ddl_built() -> bool:
    """Return `False`, since Rondel does not use IBM's DDL."""
    return False


def ccl_built() -> bool:
    """Return `False`, since Rondel does not use oneCCL."""
    return False


def rocm_built() -> bool:
    """Return `False`, since Rondel does not support AMD's GPUs."""
    return False
