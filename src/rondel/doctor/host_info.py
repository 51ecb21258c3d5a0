"""The facts about one host: its MPI, vector instructions, frameworks and NVIDIA libraries."""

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
    """The best vector instruction set comes first."""
    mpi: LibraryStatus
    driver: LibraryStatus
    gpus: int
    nvrtc: LibraryStatus
    nccl: LibraryStatus
    python_on_path: str = ""
    jax: str = ""
    keras: str = ""
    tensorflow: str = ""


def collect() -> HostInfo:
    gpus = ctypes.c_int()
    driver = _status(lambda: _driver(gpus))
    return HostInfo(
        host=socket.gethostname(),
        rondel=__version__,
        python=platform.python_version(),
        torch=_version("torch"),
        instructions=tuple(_core.instruction_sets()),
        mpi=_status(lambda: LibraryStatus(mpi.library_name())),
        driver=driver,
        gpus=gpus.value,
        nvrtc=_status(_nvrtc),
        nccl=_status(_nccl),
        python_on_path=shutil.which("python") or "",
        jax=_version("jax"),
        keras=_version("keras"),
        tensorflow=_version("tensorflow") or _version("tensorflow-cpu"),
    )


def _version(distribution: str) -> str:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(distribution)
    return ""


def _status(query: Callable[[], LibraryStatus]) -> LibraryStatus:
    try:
        return query()
    except MissingLibrary as error:
        return LibraryStatus(error=str(error))


def _driver(gpus: ctypes.c_int) -> LibraryStatus:
    """Return the driver's status, and put the number of devices in `gpus`."""
    cuda = ctypes.CDLL(gpu.find("cuda"))
    cuda.cuDriverGetVersion(ctypes.byref(number := ctypes.c_int()))
    version = f"{number.value // 1000}.{number.value % 1000 // 10}"
    if code := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(gpus)):
        cuda.cuGetErrorName(code, ctypes.byref(name := ctypes.c_char_p()))
        return LibraryStatus(version, (name.value or b"error %d" % code).decode())
    return LibraryStatus(version)


def _nvrtc() -> LibraryStatus:
    major, minor = ctypes.c_int(), ctypes.c_int()
    ctypes.CDLL(gpu.find("nvrtc")).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return LibraryStatus(f"{major.value}.{minor.value}")


def _nccl() -> LibraryStatus:
    ctypes.CDLL(gpu.find("nccl")).ncclGetVersion(ctypes.byref(code := ctypes.c_int()))
    found, oldest = (
        f"{n // 10000}.{n // 100 % 100}.{n % 100}" for n in (code.value, _core.OLDEST_NCCL)
    )
    if code.value < _core.OLDEST_NCCL:
        return LibraryStatus(error=f"it is version {found}, but Rondel needs {oldest} or later")
    return LibraryStatus(found)
