"""Orders Rondel's work among torch's CUDA streams. Nothing here makes the host wait for a GPU."""

import functools
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from rondel import _core
from rondel._interface.lifecycle import init
from rondel._runtime import gpu as _gpu
from rondel._runtime import world as _world
from rondel.torch import _internals


def select_gpu() -> torch.device:
    """Call `init()`, make this rank's own GPU the current one, and return that GPU.

    The ranks of a host take its GPUs in turn. Where there are more ranks, they share.
    """
    init()
    device = torch.device("cuda", _gpu.local_ordinal(torch.cuda.device_count(), "torch"))
    torch.cuda.set_device(device)
    return device


def ordinal_of(tensor: Tensor) -> int | None:
    return tensor.get_device() if tensor.is_cuda else None


def require_one_gpu(named: Iterable[tuple[str, Tensor]]) -> None:
    """Open the GPU that holds these tensors, and raise if they are on several GPUs."""
    first: dict[int, str] = {}
    for name, tensor in named:
        if (ordinal := ordinal_of(tensor)) is not None:
            first.setdefault(ordinal, name)
    if len(first) > 1:
        places = ", ".join(f"{name} is on cuda:{ordinal}" for ordinal, name in first.items())
        raise ValueError(
            f"a rank communicates through one GPU, but {places}. Start a rank for each GPU, and "
            "put each rank's whole model on the device that select_gpu() returns."
        )
    for ordinal in first:
        _gpu.attach(ordinal)


def stream_for(tensors: Sequence[Tensor], like: _core.Stream | None = None) -> _core.Stream:
    """Return the current stream, and keep torch from reusing the tensors' memory before it."""
    ordinal = tensors[0].get_device()
    address = _internals.current_stream(ordinal)
    current = _current_stream(ordinal, address)
    for tensor in tensors:
        tensor.record_stream(current)
    return (like or _gpu.attach(ordinal)).stream(address, guards_memory=True)


@functools.lru_cache(256)
def _current_stream(ordinal: int, address: int) -> torch.cuda.Stream:
    """torch's object for the current stream is remembered, since it takes microseconds to make."""
    return torch.cuda.current_stream(ordinal)


class LastingStreams:
    """Gives the current stream for tensors that are used again and again."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self._ordinal = tensors, tensors[0].get_device()
        self._recorded: set[int] = set()

    def current(self) -> _core.Stream:
        """A tensor's memory waits for a recorded stream until it is freed, so one record serves."""
        address = _internals.current_stream(self._ordinal)
        if address in self._recorded:
            return _gpu.attach(self._ordinal).stream(address, guards_memory=True)
        self._recorded.add(address)
        return stream_for(self._tensors)


def capture() -> int | None:
    """Return CUDA's number for the graph that is capturing the current stream, if one is."""
    world = _world.active
    # CuPy may have opened the GPU, beside a torch that is built for the CPU.
    if world is None or world.gpu is None or not _internals.has_cuda():
        return None
    ordinal, gpu = world.gpu
    return gpu.stream(_internals.current_stream(ordinal), guards_memory=True).capture


def refuse_capture(what: str, why: str) -> None:
    """Raise if a CUDA graph is being captured, since its replays would leave `what` out."""
    if capture() is not None:
        raise ValueError(f"{what} cannot be captured in a CUDA graph: {why}")


class BucketStreams:
    """Orders a bucket among streams. With only one stream, as is usual, no tensor costs a call."""

    def __init__(self, ordinal: int, writers: Collection[int]) -> None:
        self._ordinal = ordinal
        current = _internals.current_stream(ordinal)
        self._used = {current, *writers}
        self.launch = _gpu.attach(ordinal).stream(current, guards_memory=True)
        """The bucket starts on the current stream, after every stream that wrote a gradient."""
        for other in self._used - {current}:
            self.launch.wait_for(other)

    def landing(self, *tensors: Iterable[Tensor | None]) -> _core.Stream:
        """Return the stream that is current now, which will use these tensors."""
        current = _internals.current_stream(self._ordinal)
        if self._used != {current}:
            return stream_for([t for some in tensors for t in some if t is not None])
        return self.launch
