"""A bucket is a list of gradients that travel in one call. They are not copied into a buffer."""

import operator
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from rondel import _core
from rondel._collectives import specs
from rondel._collectives.labels import Label
from rondel.torch import _internals
from rondel.torch._comm import streams
from rondel.torch._comm.tensors import ADAPTER, describe
from rondel.torch._strategy.config import Config

_REMEDY = (
    "Every rank must make the same calls: look for one that only some make. Gradients wait until "
    "every rank has run backward() too, or has called step(). Wrap a pass that only some ranks run "
    "in optimizer.no_sync(), or set RONDEL_WAIT=step. If a rank has run out of data, let every "
    "rank call join() after its loop."
)
_DTYPE, _NBYTES, _IS_SPARSE = map(operator.attrgetter, ("dtype", "nbytes", "is_sparse"))


class GradMeta:
    """A parameter, with the dtype, shape and strides in which its gradient travels.

    A gradient travels in its parameter's memory order. A sparse one takes no room in its bucket.
    """

    def __init__(self, name: str, parameter: Tensor, *, is_sparse: bool = False) -> None:
        self.name, self.parameter, self.is_sparse = name, parameter, is_sparse
        self.dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
        self.device = parameter.device
        self.gpu = streams.ordinal_of(parameter)
        self.shape = parameter.shape
        self.nbytes = parameter.numel() * self.dtype.itemsize
        self.signature = describe(name, self.dtype, self.shape)
        """The text that the ranks compare, and that an error shows if they differ."""
        self.strides: tuple[int, ...] | None = None
        if is_sparse:
            self.signature += " with a sparse gradient"
            self.shape, self.nbytes = torch.Size([0]), 0
        elif not parameter.is_contiguous():
            dense = torch.empty_like(parameter, device="meta")
            if not dense.is_contiguous():
                self.strides = dense.stride()
                self.signature += f" with strides {list(self.strides)}"

    def reducible(self, gradient: Tensor | None) -> Tensor:
        """Return the gradient if it can be reduced in its own memory, or else a copy."""
        if gradient is None:
            return self.copy(None)
        fits = gradient.stride() == self.strides if self.strides else gradient.is_contiguous()
        if fits and _are_plain([gradient], self.dtype, [self.nbytes]):
            return gradient
        return self.copy(gradient)

    def copy(self, gradient: Tensor | None) -> Tensor:
        """Return a copy of the gradient, or zeros for a missing one."""
        return self.empty().zero_() if gradient is None else self.empty().copy_(gradient.detach())

    def empty(self) -> Tensor:
        if self.strides:
            return torch.empty_strided(
                self.shape, self.strides, dtype=self.dtype, device=self.device
            )
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)


class Bucket:
    """The gradients of one call. The ranks must agree on the `signatures`.

    A gradient that travels alone gets a bucket with no `number`.
    """

    def __init__(
        self,
        config: Config,
        number: int | None,
        metas: Sequence[GradMeta],
        signatures: Sequence[str],
    ) -> None:
        self._config, self.metas, self.signatures = config, metas, signatures
        text = f"gradients of {config.title}"
        self.label = Label(
            f"late {text}" if number is None else f"{text}, bucket {number}",
            role="gradients",
            optimizer=config.number,
            bucket=number,
            remedy=_REMEDY,
        )
        self.parameters = [meta.parameter for meta in metas]
        self.device, self.gpu = metas[0].device, metas[0].gpu
        self._sizes = [meta.nbytes for meta in metas]
        self.manifest = _core.Manifest(signatures, self._sizes)
        self.spec = self.spec_for(metas[0].dtype)
        # The adapter raises here, and not in the middle of a pass, for a device out of reach.
        ADAPTER.dense(torch.empty(0, device=self.device), writes=False)
        self._is_row_major = [not meta.strides for meta in metas]
        self._has_strides = [bool(meta.strides) for meta in metas]
        self._strides = [meta.strides for meta in metas if meta.strides]

    def is_reducible_in_place(self, gradients: Sequence[Any]) -> bool:
        """Test for the usual case, in which every gradient exists and needs no copy."""
        try:
            dense = all(map(Tensor.is_contiguous, compress(gradients, self._is_row_major)))
            if dense and self._strides:  # A model in channels_last has such gradients.
                others = list(compress(gradients, self._has_strides))
                dense = list(map(Tensor.stride, others)) == self._strides
                dense = dense and not any(map(_IS_SPARSE, others))
        except (TypeError, RuntimeError):  # A gradient is None, or sparse.
            return False
        return dense and _are_plain(gradients, self.metas[0].dtype, self._sizes)

    def spec_for(
        self, dtype: torch.dtype, kind: _core.Kind = _core.Kind.ALLREDUCE
    ) -> _core.CollectiveSpec:
        config = self._config
        return specs.reduction(
            kind,
            ADAPTER,
            dtype,
            op=config.op,
            prescale=1 / config.predivide_factor,
            postscale=config.predivide_factor,
            algorithm=config.algorithm,
            wire=config.wire,
        )


def _are_plain(gradients: Sequence[Any], dtype: torch.dtype, sizes: list[int]) -> bool:
    # With `map`, a model of many small tensors spends no time in the interpreter here.
    return (
        set(map(type, gradients)) == {Tensor}
        and list(map(_NBYTES, gradients)) == sizes
        and set(map(_DTYPE, gradients)) == {dtype}
        and not any(map(Tensor.is_neg, gradients))
        and not (dtype.is_complex and any(map(Tensor.is_conj, gradients)))
        and not _internals.share_storage(gradients)
    )
