"""The adapter for torch's tensors, and helpers that list and describe an optimizer's tensors."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from rondel import _core
from rondel._arrays.adapter import refuse_overlap
from rondel._training import host_pool
from rondel.torch import _internals
from rondel.torch._comm import streams

_core.skip_frames_in(f"{Path(torch.__file__).parent}/")

# First touching a new tensor's small pages takes several times as long as an allreduce.
_HUGE_BYTES = 4 << 20


class TorchAdapter:
    def check(self, array: object) -> None:
        if not isinstance(array, torch.Tensor):
            raise TypeError(
                f"expected a torch.Tensor, but got {type(array).__name__}. Wrap numbers in "
                "torch.tensor; for NumPy's arrays, use the same call in the package rondel."
            )

    def dense(self, array: torch.Tensor, *, writes: bool) -> torch.Tensor:
        if not isinstance(array, torch.Tensor):
            self.check(array)
        if array.layout is not torch.strided:
            raise ValueError(
                f"a tensor of layout {array.layout} must be made dense first. Only allreduce "
                "and sparse_allreduce_async take sparse COO tensors"
            )
        if not (array.is_cpu or array.is_cuda):
            raise ValueError(
                f"Rondel cannot reach a tensor on {array.device}: move it to the CPU or a CUDA GPU"
            )
        if array.is_contiguous() and not (array.is_conj() or array.is_neg()):
            return array
        if writes:
            refuse_overlap(array.shape, array.stride())
        return self.empty(array, array.shape).copy_(array.detach())

    def address(self, dense: torch.Tensor) -> int:
        address = dense.data_ptr()
        if not address and dense.numel():
            raise ValueError(f"this {type(dense).__name__} has no memory of its own to send")
        return address

    @_internals.not_traced
    def stream(self, *dense: torch.Tensor, like: _core.Stream | None = None) -> _core.Stream | None:
        return streams.stream_for(dense, like) if dense[0].is_cuda else None

    def element(self, dtype: Any) -> tuple[str, int]:
        name = str(dtype).removeprefix("torch.")
        if name.startswith(("qint", "quint")):
            raise ValueError(f"a tensor of {name} must be dequantized first")
        return name, dtype.itemsize

    def empty(self, like: torch.Tensor, shape: Sequence[int] | None) -> torch.Tensor:
        new = torch.empty_like(like) if shape is None else like.new_empty(shape)
        if new.nbytes >= _HUGE_BYTES and new.is_cpu:
            _core.prefer_huge_pages(new.data_ptr(), new.nbytes)
        return new

    def copy(self, dense: torch.Tensor) -> torch.Tensor:
        return self.empty(dense, dense.shape).copy_(dense.detach())

    def counts(self, values: list[int], like: object) -> torch.Tensor:
        device = like.device if isinstance(like, torch.Tensor) else "cpu"
        return torch.tensor(values, dtype=torch.int32, device=device)

    def store(self, array: torch.Tensor, dense: torch.Tensor) -> None:
        with torch.inference_mode(array.is_inference()):
            _internals.data_of(array).copy_(dense)  # As with a dense tensor, autograd misses this.

    def result(self, array: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
        return dense


ADAPTER = TorchAdapter()


def allocator_of(parameters: Iterable[torch.Tensor]) -> host_pool.Allocator | None:
    """Return torch's allocator if any of the parameters is on the CPU, or is going to be."""
    on_cpu = (p.is_cpu or (p.is_meta and not torch.cuda.is_available()) for p in parameters)
    return host_pool.TORCH if any(on_cpu) else None


def parameters_of(optimizer: torch.optim.Optimizer | None) -> list[torch.Tensor]:
    """List the parameters of all groups. `None` stands for an optimizer that has been collected."""
    groups = optimizer.param_groups if optimizer else ()
    return list(itertools.chain.from_iterable(group["params"] for group in groups))


def in_order_of(names: Iterable[int], parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Order distinct parameters by the ids in `names`, since ranks' optimizers may not agree."""
    indices = {key: index for index, key in enumerate(names)}
    distinct = {id(parameter): parameter for parameter in parameters}
    return sorted(distinct.values(), key=lambda p: indices.get(id(p), len(indices)))


def describe(name: str, dtype: torch.dtype, shape: Sequence[int]) -> str:
    """Describe a tensor as errors show it."""
    return f"{name} {str(dtype).removeprefix('torch.')} {list(shape)}"
