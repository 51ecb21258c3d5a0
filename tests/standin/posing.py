"""Lets torch's CPU tensors pass for CUDA ones, so that they take Rondel's GPU path.

torch's own operations still run at once. So the default stream is one that stands for the host:
when it is made to wait, the host does. Tensors with no dimensions stay on the CPU, as an
optimizer's step counts do, and so does whatever `place` puts there.
"""

import contextlib
import ctypes
import os
from types import SimpleNamespace

import torch

from standin import calls

state = SimpleNamespace(gpu=0, stream=None, recorded=None)

_aten = torch.ops.aten
READS = {
    *(_aten._local_scalar_dense.default, _aten.is_nonzero.default, _aten.equal.default),
    *(_aten.nonzero.default, _aten.masked_select.default, _aten._unique2.default),
}
"""The operations for which the host needs a tensor's values, and so waits for a GPU."""


def install():
    from standin import graphs

    calls().admit_host_memory()
    state.stream = calls().new_stream(True)

    def ordinal(tensor):
        on_gpu = tensor.device.type == "cpu" and tensor.dim() > 0
        return getattr(tensor, "_ordinal", state.gpu) if on_gpu else -1

    def record_stream(tensor, stream):
        if state.recorded is not None:
            state.recorded.append((tensor.data_ptr(), stream.cuda_stream))

    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    calls().pose_in_dlpack(
        pointer_in(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    )
    torch.cuda.CUDAGraph, torch.cuda.graph = graphs.CUDAGraph, graphs.graph
    torch.Tensor.get_device = ordinal
    torch.Tensor.is_cuda = property(lambda tensor: ordinal(tensor) >= 0)
    torch.Tensor.record_stream = record_stream
    torch.cuda.device_count = lambda: int(os.environ.get("STANDIN_GPUS", "8"))
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.set_device = lambda device: setattr(state, "gpu", device.index)
    torch.cuda.current_stream = lambda device=None: SimpleNamespace(cuda_stream=state.stream)
    torch._C._cuda_getCurrentRawStream = lambda device: state.stream


def place(tensor, ordinal):
    """Puts a tensor on another GPU, or with -1 on the CPU."""
    tensor._ordinal = ordinal
    return tensor


@contextlib.contextmanager
def on_stream(stream):
    before, state.stream = state.stream, stream
    try:
        yield
    finally:
        state.stream = before
