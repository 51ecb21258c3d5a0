"""This module finds NVIDIA's libraries, and opens a rank's GPU at its first array on a GPU."""

import contextlib
import ctypes
import os
import threading
from pathlib import Path

from rondel import _core
from rondel._errors import MissingLibrary, RondelError
from rondel._runtime import world as _world

_lock = threading.Lock()

_REQUIRED = {
    "cuda": "the NVIDIA driver cannot be loaded: {}\nInstall NVIDIA's driver. In a container, give "
    "it the GPUs, as with docker --gpus all.",
    "nvrtc": "NVRTC, which compiles Rondel's kernels, cannot be loaded: {}\nInstall it with `pip "
    "install nvidia-cuda-nvrtc` (CUDA 13) or `pip install nvidia-cuda-nvrtc-cu12`, or name a "
    "libnvrtc.so in RONDEL_NVRTC_LIBRARY.",
}


def attach(ordinal: int) -> _core.Gpu:
    """Return the rank's GPU. The first call decides which GPU that is."""
    world = _world.current()
    if world.gpu is None:
        with _lock:
            if world.gpu is None:
                world.gpu = ordinal, _open(ordinal, world.settings.transport, world.size)
    own, gpu = world.gpu
    if ordinal != own:
        raise ValueError(
            f"rank {world.rank} communicates through cuda:{own}, but was given data on "
            f"cuda:{ordinal}. A rank has one GPU: start a rank for each, call select_gpu() before "
            "anything else, and put the whole model on the device that it returns."
        )
    return gpu


def local_ordinal(count: int, library: str) -> int:
    """Return the number of this rank's own GPU, among the `count` GPUs that the rank can see."""
    if count == 0:
        raise RondelError(
            f"{library} sees no GPU on this host. Check nvidia-smi and CUDA_VISIBLE_DEVICES, and "
            f"that this {library} was built for CUDA."
        )
    return _world.local_rank() % count


def find(name: str) -> str:
    """Load one of NVIDIA's libraries, and return its path. torch's own copy comes first."""
    variable = f"RONDEL_{name.upper()}_LIBRARY"
    try:
        path = os.environ.get(variable, "").strip() or _search(name)
        if name == "nvrtc":  # NVRTC looks for its builtins only where the system's loader does.
            for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*"):
                with contextlib.suppress(OSError):
                    ctypes.CDLL(str(builtins))
        ctypes.CDLL(path)
    except (OSError, RuntimeError) as error:
        raise MissingLibrary(str(error).splitlines()[0]) from None
    return path


def _search(name: str) -> str:
    if name == "cuda":
        return "libcuda.so.1"
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return load_nvidia_dynamic_lib(name).abs_path or ""


def _open(ordinal: int, transport: str, ranks: int) -> _core.Gpu:
    paths, nccl_problem = {"nccl": ""}, ""
    for name in [*_REQUIRED, "nccl"] if ranks > 1 and transport in ("auto", "nccl") else _REQUIRED:
        try:
            paths[name] = find(name)
        except MissingLibrary as problem:
            if name in _REQUIRED:
                raise RondelError(_REQUIRED[name].format(problem)) from None
            nccl_problem = str(problem)  # Ranks that share a GPU will not need NCCL.
    return _core.Gpu(ordinal, paths["cuda"], paths["nvrtc"], transport, paths["nccl"], nccl_problem)
