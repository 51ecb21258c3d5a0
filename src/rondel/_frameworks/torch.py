"""Runs a `Call` on torch's tensors, for Keras on its torch back end."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rondel._arrays.adapter import Array
from rondel._collectives.specs import Average
from rondel._core import Kind
from rondel._functional.call import Call
from rondel._functional.collectives import Collectives
from rondel._functional.framework import Flat, Form, Framework
from rondel._training import host_pool
from rondel.torch import _derivatives, _differentiable
from rondel.torch._comm.tensors import ADAPTER
from rondel.torch._strategy import checksums
from rondel.torch.compression import Compression


class Torch(Framework):
    def flatten(self, structure: Any) -> Flat:
        """Keras's collectives take one value."""
        return Flat(("tensor",), [self.tensor(structure)], lambda results: results[0])

    def tensor(self, value: Any) -> Array:
        return torch.as_tensor(value.value if hasattr(value, "assign") else value)

    def form(self, array: Any) -> Form:
        dtype = self.tensor(array).dtype
        return Form(*ADAPTER.element(dtype), tuple(array.shape))

    def cast(self, array: Array, dtype: str) -> Array:
        return array.to(getattr(torch, dtype))

    def apply(self, call: Call, arrays: Sequence[Array]) -> list[Array]:
        if len(arrays) == 1 and _derivatives.needs_graph(arrays[0]):
            return [_with_derivative(call)(arrays[0])]
        return call.run([ADAPTER.dense(array.detach(), writes=False) for array in arrays])

    def reduce_gradients(
        self, call: Call, gradients: Sequence[Array], variables: Sequence[Any]
    ) -> list[Array]:
        """A variable's `grad` is averaged in place, since a second average would do no harm."""
        dense = [ADAPTER.dense(gradient, writes=False) for gradient in gradients]
        outs = [
            one
            if call.op == Average and one is self.tensor(variable).grad
            else ADAPTER.empty(one, None)
            for one, variable in zip(dense, variables, strict=True)
        ]
        return call.run(dense, outs)

    def checksums(
        self, values: Sequence[Any], when: Callable[[], bool], use: Callable[[list[int]], None]
    ) -> None:
        if when():
            use(checksums.on_host([self.tensor(value).detach() for value in values]))

    def host_allocator(self) -> host_pool.Allocator | None:
        return None if torch.cuda.is_available() else host_pool.TORCH

    def decides_at_each_step(self) -> bool:
        return True

    def zeros(self, like: Any, *, is_sparse: bool) -> Array:
        return torch.zeros_like(self.tensor(like))

    def outside_compiler(self, function: Callable) -> Callable:
        return torch.compiler.disable(function)


def _with_derivative(call: Call) -> Callable[[Array], Array]:
    options: dict[str, Any] = {"name": call.name, "process_set": call.process_set}
    if call.kind is Kind.BROADCAST:
        options["root_rank"] = call.root_rank
    elif call.kind in (Kind.ALLREDUCE, Kind.REDUCESCATTER):
        options |= {"op": call.op, "prescale_factor": call.prescale}
        options |= {"postscale_factor": call.postscale, "compression": _COMPRESSIONS[call.wire]}
    return functools.partial(getattr(_differentiable, call.kind.name.lower()), **options)


_COMPRESSIONS = {"": Compression.none, "float16": Compression.fp16, "bfloat16": Compression.bf16}
FRAMEWORK = Torch()
COLLECTIVES = Collectives(FRAMEWORK)
