"""`torch.cuda.CUDAGraph` and `torch.cuda.graph`, for tensors that pose as a GPU's.

As on a GPU, a capture changes no tensor, and a replay runs no Python of the program's or of
Rondel's. It repeats torch's operations on the same memory, in turn with the stand-in's own work.
"""

import contextlib
import weakref

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from standin import calls, posing


class _Memory:
    """A tensor's place. Holding the tensor itself would make autograd copy gradients."""

    def __init__(self, tensor):
        self.storage, self.dtype = tensor.untyped_storage(), tensor.dtype
        self.geometry = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        return torch.empty(0, dtype=self.dtype).set_(self.storage, *self.geometry)


class CUDAGraph:
    def replay(self):
        done = 0
        for position, function, arguments, outputs in self.operations:
            calls().replay(self.handle, done, position)
            done = position
            args, kwargs = _pytree.tree_map_only(_Memory, _Memory.tensor, arguments)
            results = _pytree.tree_leaves(function(*args, **kwargs))
            for output, result in zip(outputs, results, strict=True):
                if isinstance(output, _Memory) and result.untyped_storage() is not output.storage:
                    output.tensor().copy_(result)
        calls().replay(self.handle, done, calls().graph_size(self.handle))

    def reset(self):
        self.destroy()


class _Recorder(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph
        self.before = {}
        """By storage, its contents when the capture first met it."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in posing.READS and args[0].is_cuda:
            raise RuntimeError(f"{function} is not permitted when a stream is capturing")
        if function.is_view or function.namespace != "aten":
            return function(*args, **kwargs or {})
        arguments = _pytree.tree_map_only(torch.Tensor, self.note, (args, kwargs or {}))
        result = function(*args, **kwargs or {})
        outputs = _pytree.tree_map_only(torch.Tensor, _Memory, _pytree.tree_leaves(result))
        position = calls().graph_size(self.graph.handle)
        self.graph.operations.append((position, function, arguments, outputs))
        return result

    def note(self, tensor):
        memory = _Memory(tensor)
        if id(memory.storage) not in self.before:
            self.before[id(memory.storage)] = memory.storage, memory.storage.clone()
        return memory


@contextlib.contextmanager
def graph(cuda_graph):
    stream = calls().new_stream(True)
    cuda_graph.handle, cuda_graph.operations = calls().begin_capture(stream), []
    cuda_graph.destroy = weakref.finalize(cuda_graph, calls().destroy_graph, cuda_graph.handle)
    cuda_graph.destroy.atexit = False
    recorder = _Recorder(cuda_graph)
    try:
        with posing.on_stream(stream), recorder:
            yield
    finally:
        is_joined = calls().end_capture(stream)
        for storage, contents in recorder.before.values():
            storage.copy_(contents)
    if not is_joined:
        raise RuntimeError("capturing stream has unjoined work")
