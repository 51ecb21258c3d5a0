"""Collects what one host has: MPI, vector instructions, torch and NVIDIA's libraries."""

import contextlib
import ctypes
import importlib.metadata
import platform
import shutil
import socket
from collections.abc import Callable
from typing import NamedTuple

from rondel import _core
from rondel._bootstrap import mpi
from rondel._errors import MissingLibrary
from rondel._runtime import gpu
from rondel._version import __version__


class LibraryStatus(NamedTuple):
    """A library's version, or why it cannot be used. A CUDA driver that fails has both."""

    version: str = ""
    error: str = ""


class HostInfo(NamedTuple):
    host: str
    rondel: str
    python: str
    torch: str
    instructions: tuple[str, ...]
    """The vector instruction sets, with the best first."""
    mpi: LibraryStatus
    driver: LibraryStatus
    gpus: int
    nvrtc: LibraryStatus
    nccl: LibraryStatus
    python_on_path: str = ""


def collect() -> HostInfo:
    torch, gpus = "", ctypes.c_int()
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        torch = importlib.metadata.version("torch")
    driver = _load("cuda", lambda cuda: _driver(cuda, gpus))
    return HostInfo(
        host=socket.gethostname(),
        rondel=__version__,
        python=platform.python_version(),
        torch=torch,
        instructions=tuple(_core.instruction_sets()),
        mpi=_mpi(),
        driver=driver,
        gpus=gpus.value,
        nvrtc=_load("nvrtc", _nvrtc),
        nccl=_load("nccl", _nccl),
        python_on_path=shutil.which("python") or "",
    )


def _mpi() -> LibraryStatus:
    try:
        return LibraryStatus(mpi.library_name())
    except MissingLibrary as error:
        return LibraryStatus(error=str(error))


def _load(name: str, query: Callable[[ctypes.CDLL], LibraryStatus]) -> LibraryStatus:
    try:
        return query(ctypes.CDLL(gpu.find(name)))
    except MissingLibrary as error:
        return LibraryStatus(error=str(error))


def _driver(cuda: ctypes.CDLL, gpus: ctypes.c_int) -> LibraryStatus:
    """Return the driver's status, and put the number of devices in `gpus`."""
    cuda.cuDriverGetVersion(ctypes.byref(number := ctypes.c_int()))
    version = f"{number.value // 1000}.{number.value % 1000 // 10}"
    if code := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(gpus)):
        cuda.cuGetErrorName(code, ctypes.byref(name := ctypes.c_char_p()))
        return LibraryStatus(version, (name.value or b"error %d" % code).decode())
    return LibraryStatus(version)


def _nvrtc(nvrtc: ctypes.CDLL) -> LibraryStatus:
    nvrtc.nvrtcVersion(ctypes.byref(major := ctypes.c_int()), ctypes.byref(minor := ctypes.c_int()))
    return LibraryStatus(f"{major.value}.{minor.value}")


def _nccl(nccl: ctypes.CDLL) -> LibraryStatus:
    nccl.ncclGetVersion(ctypes.byref(code := ctypes.c_int()))
    found, oldest = (
        f"{n // 10000}.{n // 100 % 100}.{n % 100}" for n in (code.value, _core.OLDEST_NCCL)
    )
    if code.value < _core.OLDEST_NCCL:
        return LibraryStatus(error=f"it is version {found}, but Rondel needs {oldest} or later")
    return LibraryStatus(found)
