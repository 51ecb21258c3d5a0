"""What one host has: MPI, vector instructions, torch and NVIDIA's libraries."""

import ctypes
import importlib.metadata
import platform
import shutil
import socket
from dataclasses import dataclass

import rondel
from rondel import _core
from rondel._bootstrap import mpi as _mpi
from rondel._runtime import gpu


@dataclass(frozen=True)
class Part:
    """A library's version, or else why it cannot be used."""

    version: str = ""
    trouble: str = ""


@dataclass(frozen=True)
class Survey:
    host: str
    rondel: str
    python: str
    torch: str
    """Empty if it is not installed."""
    instructions: tuple[str, ...]
    """The best comes first."""
    mpi: Part
    driver: Part
    gpus: int
    nvrtc: Part
    nccl: Part
    python_on_path: str = ""
    """What a command that begins with `python` would run."""


def take() -> Survey:
    driver, gpus = _driver()
    return Survey(
        socket.gethostname(),
        rondel.__version__,
        platform.python_version(),
        _torch(),
        tuple(_core.instruction_sets()),
        _mpi_library(),
        driver,
        gpus,
        _nvrtc(),
        _nccl(),
        shutil.which("python") or "",
    )


def _torch() -> str:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return ""


def _mpi_library() -> Part:
    try:
        return Part(_mpi.library_name(_mpi._load()))  # which does not start MPI
    except rondel.RondelError as error:
        return Part(trouble=str(error))


def _driver() -> tuple[Part, int]:
    """With no driver, the part has no version. With one that fails, it has both."""
    try:
        cuda = ctypes.CDLL(gpu.find("cuda"))
    except gpu.MissingLibrary as problem:
        return Part(trouble=str(problem)), 0
    number, count, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_char_p()
    cuda.cuDriverGetVersion(ctypes.byref(number))
    version = f"{number.value // 1000}.{number.value % 1000 // 10}"
    if code := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        cuda.cuGetErrorName(code, ctypes.byref(name))
        return Part(version, (name.value or b"error %d" % code).decode()), 0
    return Part(version), count.value


def _nvrtc() -> Part:
    major, minor = ctypes.c_int(), ctypes.c_int()
    try:
        ctypes.CDLL(gpu.find("nvrtc")).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    except gpu.MissingLibrary as problem:
        return Part(trouble=str(problem))
    return Part(f"{major.value}.{minor.value}")


def _nccl() -> Part:
    code = ctypes.c_int()
    try:
        ctypes.CDLL(gpu.find("nccl")).ncclGetVersion(ctypes.byref(code))
    except gpu.MissingLibrary as problem:
        return Part(trouble=str(problem))
    if code.value < _core.OLDEST_NCCL:
        found, oldest = _nccl_version(code.value), _nccl_version(_core.OLDEST_NCCL)
        return Part(trouble=f"it is version {found}, but Rondel needs {oldest} or later")
    return Part(_nccl_version(code.value))


def _nccl_version(code: int) -> str:
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"
