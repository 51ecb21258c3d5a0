"""Counts what a training step costs on a GPU, beside the work that it has to do."""

import contextlib
import sys
import threading
from collections import Counter
from pathlib import Path
from unittest import mock

import standin
import torch
from standin import posing
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

import rondel
from rondel.torch import _engine
from rondel.torch._reducer import backward, reducer

LARGE = 1 << 20
_AROUND_BACKWARD = _engine.__file__, backward.__file__
"""From this many bytes, a tensor is large."""

_RONDEL = str(Path(rondel.__file__).parent)
_BENCH = f"{_RONDEL}/bench"
_TORCH = str(Path(torch.__file__).parent)
_OF_THE_DRIVER = "host waits", "allocations", "launches", "groups", "groups on other threads"
_OF_NCCL = "ncclAllReduce", "ncclBroadcast", "ncclAllGather", "message"


def _is_rondels(file):
    return file.startswith(_RONDEL) and not file.startswith(_BENCH)


class _Observer(TorchDispatchMode):
    """Sees torch's operations. A result is on the GPU if it was computed from data there."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [t for t in _pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        on_gpu = any(t.is_cuda or getattr(t, "_is_from_the_gpu", False) for t in tensors)
        on_host = not on_gpu and any(t.dim() for t in tensors)
        self.counts["host waits"] += on_gpu and function in posing.READS
        has_work = not function.is_view and function is not torch.ops.aten.is_set_to.default
        if has_work and any(t.nbytes >= LARGE for t in tensors):
            frame = sys._getframe(1)
            while frame.f_code.co_filename.startswith((_TORCH, *_AROUND_BACKWARD)):
                frame = frame.f_back
            self.counts["passes by torch"] += _is_rondels(frame.f_code.co_filename)
        result = function(*args, **kwargs or {})
        for tensor in _pytree.tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and on_gpu and not tensor.dim():
                tensor._is_from_the_gpu = True
            elif isinstance(tensor, torch.Tensor) and on_host:
                posing.place(tensor, -1)
        return result


def _to(tensor, *args, **kwargs):
    """A copy to the host that does not block is no wait, and neither is reading it later."""
    if (args, kwargs) == (("cpu",), {"non_blocking": True}):
        return posing.place(tensor.clone(), -1)
    return torch._C.TensorBase.to(tensor, *args, **kwargs)


class _CountedLock:
    def __init__(self, counts):
        self.counts, self.lock = counts, threading.RLock()

    def __enter__(self):
        self.counts["locks"] += 1
        self.lock.acquire()

    def __exit__(self, *_):
        self.lock.release()


@contextlib.contextmanager
def counting_python(counts):
    """Counts the calls of Rondel's Python functions, and how often a hook takes the lock."""

    def profile(frame, event, argument):
        if event == "call":
            counts["python calls"] += _is_rondels(frame.f_code.co_filename)
        elif event == "c_call" and argument.__name__ in ("tolist", "numpy", "cpu"):
            counts["host waits"] += getattr(argument.__self__, "is_cuda", False)

    lock, reducer._hook_lock = reducer._hook_lock, _CountedLock(counts)
    sys.setprofile(profile)
    try:
        yield counts
    finally:
        sys.setprofile(None)
        reducer._hook_lock = lock


@contextlib.contextmanager
def counting_on_standin():
    """What it gives ends with the counts of the driver, NCCL, the engine, torch and Python."""
    gpu, statistics = standin.calls(), rondel._runtime.world.current().engine.statistics

    def totals():
        return {name: gpu.count(name.encode()) for name in _OF_THE_DRIVER + _OF_NCCL} | statistics()

    counts, before = Counter(), totals()
    gpu.note_touches(True)
    with mock.patch.object(torch.Tensor, "to", _to), _Observer(counts), counting_python(counts):
        yield counts
    counts.update({name: total - before[name] for name, total in totals().items()})


def passes_over(tensors):
    """How often Rondel's kernels have gone over each large tensor, since counting began."""
    large = [tensor for tensor in tensors if tensor.nbytes >= LARGE]
    return [standin.calls().touches(t.data_ptr(), t.nbytes) / t.nbytes for t in large]
