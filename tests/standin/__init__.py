"""A strict stand-in for the NVIDIA driver and NCCL, for machines with no GPU. It never ships.

`make setup` builds the library from the C++ beside this file. `cupy.py` stands in for CuPy on top
of it, `posing.py` lets torch's CPU tensors pass for CUDA ones, and `graphs.py` captures them.
"""

import functools
import sys
from ctypes import CDLL, c_bool, c_char_p, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace

TESTS = Path(__file__).resolve().parents[1]
LIBRARY = TESTS.parent / "build/standin/libstandin.so"
NVIDIA = Path(sys.prefix) / "nvidia/nvidia"
"""The real headers, NVRTC and NCCL."""

ENVIRONMENT = {f"RONDEL_{name}_LIBRARY": str(LIBRARY) for name in ("CUDA", "NVRTC", "NCCL")}

_CALLS = {
    "new_stream": (c_void_p, c_bool),
    "begin_capture": (c_void_p, c_void_p),
    "end_capture": (c_bool, c_void_p),
    "graph_size": (c_size_t, c_void_p),
    "replay": (None, c_void_p, c_size_t, c_size_t),
    "destroy_graph": (None, c_void_p),
    "follow": (None, c_void_p, c_void_p),
    "run_ahead": (None,),
    "synchronize": (None, c_void_p),
    "close_gate": (None, c_void_p),
    "open_gate": (None,),
    "allocate": (c_void_p, c_size_t, c_void_p),
    "free": (None, c_void_p, c_void_p),
    "allocated_bytes": (c_size_t,),
    "admit_host_memory": (None,),
    "upload": (None, c_void_p, c_void_p, c_size_t, c_void_p),
    "download": (None, c_void_p, c_void_p, c_size_t, c_void_p),
    "copy_items": (None, c_void_p, c_void_p, c_size_t, c_size_t, c_void_p),
    "pose_in_dlpack": (None, c_void_p),
    "count": (c_size_t, c_char_p),
    "note_touches": (None, c_bool),
    "touches": (c_size_t, c_void_p, c_size_t),
    "stall_network": (None,),
    "break_network": (None,),
    "communicator": (c_char_p,),
}


@functools.cache
def calls():
    """The library's `standin_*` functions, without that prefix."""
    library, found = CDLL(str(LIBRARY)), {}
    for name, (result, *arguments) in _CALLS.items():
        found[name] = getattr(library, f"standin_{name}")
        found[name].restype, found[name].argtypes = result, arguments
    return SimpleNamespace(**found)


def install_cupy():
    """Makes `import cupy` give the stand-in, and returns it."""
    from standin import cupy

    sys.modules["cupy"] = cupy
    return cupy
