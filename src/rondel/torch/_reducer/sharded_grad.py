"""What `parameter.grad` is at stage 2: it has the whole gradient's shape, but one rank's rows.

Element-wise operations work on those rows. Norms and other totals are collectives. Anything else
raises, so that no part is ever taken for the whole.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from rondel import _collectives
from rondel._collectives.labels import EVERY_RANK_MUST_CALL, Label
from rondel._collectives.specs import Max, Min, Sum
from rondel._runtime.process_sets import ProcessSet, ranks_of
from rondel.torch import _internals
from rondel.torch._comm.allgather import InPlaceAllgather
from rondel.torch._comm.tensors import ADAPTER
from rondel.torch._state.reshard import Rows, axis_of, cut
from rondel.torch._strategy import checksums

_ZEROED = 1
"""The `edits` of a gradient that has just been zeroed."""
_SCALINGS = {"mul_", "div_"}
_BY_ELEMENT = {"clone", "copy_", "fill_", "masked_fill", "masked_fill_", "_to_copy", "zeros_like"}
"""torch does not tag all of these as pointwise."""


@dataclass(frozen=True, eq=False)
class Placement:
    """Says which rank of `process_set` has which rows of one parameter's gradient."""

    name: str
    shape: torch.Size
    owners: dict[int, Rows]
    rank: int
    process_set: ProcessSet

    def part(self, whole: Tensor, rank: int | None = None) -> Tensor:
        """Return a view of that rank's rows, or of this one's. It is empty if there are none."""
        if (rows := self.owners.get(self.rank if rank is None else rank)) is None:
            return whole.new_empty(0)
        return whole if len(self.owners) == 1 else cut(whole, rows, axis_of(self.shape))

    def reduce_(self, values: Tensor, what: str, op: int) -> Tensor:
        """Combine values among the ranks that share the gradient."""
        label = Label(f"{what}, which shard=2 makes a collective", remedy=EVERY_RANK_MUST_CALL)
        return _collectives.allreduce(
            ADAPTER, values, label, op, process_set=self.process_set, in_place=True
        )


@dataclass(eq=False, slots=True)
class Shard:
    """The contents of a gradient, which its aliases share."""

    placement: Placement
    rows: Tensor
    local: Tensor | None = None
    """The whole gradient that passes have added on this rank since the rows were reduced."""
    edits: int = 0
    """A checksum of what the program has done to the rows. It must be the same on all ranks."""
    is_zero: bool = False


class ShardedGrad(Tensor):
    shard: Shard
    __torch_function__ = _internals.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def of(shard: Shard, strides: tuple[int, ...]) -> "ShardedGrad":
        rows, shape = shard.rows, shard.placement.shape
        gradient = _internals.hollow(ShardedGrad, shape, strides, rows.dtype, rows.device)
        gradient.shard = shard
        return gradient

    def own_rows(self) -> Tensor:
        if self.shard.local is not None:
            raise RuntimeError(
                f"the gradient of {self.shard.placement.name} has not been averaged yet. Call "
                "optimizer.synchronize() first, or optimizer.zero_grad() if it is left over from "
                "an optimizer that was closed."
            )
        return self.shard.rows

    def full_tensor(self) -> Tensor:
        """Return a copy of the whole gradient. Every rank calls this."""
        rows, placement = self.own_rows(), self.shard.placement
        whole = rows.new_empty(self.shape)
        if placement.rank in placement.owners:
            placement.part(whole).copy_(rows)
        by_owner = [
            [(placement.name, placement.part(whole, rank))] if rank in placement.owners else []
            for rank in range(len(ranks_of(placement.process_set)))
        ]
        label = Label(f"{placement.name}.grad.full_tensor()", remedy=EVERY_RANK_MUST_CALL)
        InPlaceAllgather(label, by_owner, placement.process_set).run()
        return whole

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.dtype, value.device) == (self.dtype, self.device):
            self.copy_(value)
        elif isinstance(value, ShardedGrad):  # The model is being cast or moved.
            _internals.set_data(self, value)
            self.shard = value.shard
        else:
            _refuse("assigning to its data", self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        placement = self.shard.placement
        rows = placement.owners.get(placement.rank)
        held = f"rows {rows.start} to {rows.stop}: {self.shard.rows}" if rows else "no rows"
        return f"ShardedGrad(size={list(self.shape)}, of which this rank has {held})"

    def _refuse_export(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("exporting or copying it", self)

    data_ptr = numpy = tolist = __dlpack__ = __reduce_ex__ = __deepcopy__ = _refuse_export

    @classmethod
    @_internals.not_traced
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        first = next(t for t in _internals.tensors_in(args, kwargs) if isinstance(t, ShardedGrad))
        if name == "add_" and first is args[0] and _internals.is_accumulating():
            return _accumulate(*args)
        if name in _TOTALS and first is args[0]:
            return _total(name, first, _internals.arguments_of(op, args, kwargs))
        if name in _OWN:
            return _OWN[name](*args)
        if name.startswith("_foreach_") and hasattr(Tensor, method := name.split("_", 2)[2]):
            return _for_each(method, args, kwargs)
        if name in _BY_ELEMENT or torch.Tag.pointwise in op.tags:
            return _by_element(op, name, first, args, kwargs)
        _refuse(name, first)


def _refuse(what: str, gradient: ShardedGrad) -> NoReturn:
    raise RuntimeError(
        f"with shard=2, each rank has only a part of the gradient of "
        f"{gradient.shard.placement.name}, but {what} needs all of it. Let every rank call "
        "parameter.grad.full_tensor() for a whole copy, or use shard=1. Only the optimizer that "
        "shards a gradient can step on it."
    )


def _accumulate(gradient: ShardedGrad, new: Tensor) -> Tensor:
    shard = gradient.shard
    if shard.local is None:  # Autograd may give the same tensor to another parameter.
        shard.local = new.to_dense() if new.is_sparse else new.clone()
    else:
        shard.local.add_(new)
    return gradient


def _zero(gradient: ShardedGrad) -> Tensor:
    shard = gradient.shard
    shard.rows.zero_()
    shard.local, shard.edits, shard.is_zero = None, _ZEROED, True
    return gradient


def _unscale(gradients: list[Tensor], found_inf: Tensor, factor: Tensor) -> None:
    """A `GradScaler` must find an overflow on all ranks or on none."""
    sharded = [g for g in gradients if isinstance(g, ShardedGrad)]
    rows = [g.own_rows() if isinstance(g, ShardedGrad) else g for g in gradients]
    _internals.unscale_(rows, found_inf, factor)
    sharded[0].shard.placement.reduce_(found_inf, "the search for an overflow", Max)


_OWN: dict[str, Callable] = {
    "detach": lambda gradient: ShardedGrad.of(gradient.shard, gradient.stride()),
    "zero_": _zero,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
}


def _for_each(method: str, args: tuple, kwargs: dict) -> list[Tensor] | None:
    if method == "norm" and len(args) == 3:  # The single operation has its dtype in another place.
        kwargs = {"dtype": args[-1]}
        args = args[:-1]
    columns = [arg if isinstance(arg, list) else [arg] * len(args[0]) for arg in args]
    results = [
        getattr(first, method)(*rest, **kwargs) for first, *rest in zip(*columns, strict=True)
    ]
    if not method.endswith("_"):
        return results
    torch.autograd.graph.increment_version(args[0])  # torch leaves this to the single operations.
    return None


def _by_element(op: Any, name: str, first: ShardedGrad, args: tuple, kwargs: dict) -> Tensor:
    shard, in_place = first.shard, name.endswith("_")
    placement = shard.placement
    tensors = _internals.tensors_in(args, kwargs)
    sharded = [t for t in tensors if isinstance(t, ShardedGrad)]
    if (
        (in_place and args[0] is not first)
        or "out" in kwargs
        or torch.broadcast_shapes(*(t.shape for t in tensors)) != first.shape
        or any(
            (t.shape, t.shard.placement.owners) != (first.shape, placement.owners) for t in sharded
        )
    ):
        _refuse(name, first)
    is_scaling = name in _SCALINGS and len(sharded) == 1 and not kwargs

    def own_part(tensor: Tensor) -> Tensor:
        if isinstance(tensor, ShardedGrad):
            return tensor.shard.rows if is_scaling else tensor.own_rows()
        return placement.part(tensor.to_dense().expand(first.shape)) if tensor.dim() else tensor

    own_args, own_kwargs = _internals.map_tensors(own_part, (args, kwargs))
    rows = op(*own_args, **own_kwargs)
    if not isinstance(rows, Tensor):
        _refuse(name, first)
    if is_scaling and shard.local is not None:
        op(shard.local, *args[1:])
    # Within a pass, it is `weighted_loss` that scales gradients, and it does so alike on all ranks.
    is_rondels = is_scaling and _internals.is_in_backward()
    edits = shard.edits if is_rondels else _checksum(name, args, kwargs)
    if not in_place:
        return ShardedGrad.of(Shard(placement, rows, edits=edits), first.stride())
    shard.edits, shard.is_zero = edits, shard.is_zero and is_rondels
    return first


def _checksum(name: str, args: tuple, kwargs: dict) -> int:
    def stand_in(tensor: Tensor) -> int:
        is_sharded = isinstance(tensor, ShardedGrad)
        return tensor.shard.edits if is_sharded else checksums.on_host([tensor])[0]  # type: ignore[attr-defined]

    options = {key: value for key, value in kwargs.items() if key != "device"}
    return zlib.crc32(repr((name, _internals.map_tensors(stand_in, (args, options)))).encode())


_TOTALS = {"linalg_vector_norm", "norm", "sum", "mean", "max", "min", "any", "all"}


def _total(name: str, gradient: ShardedGrad, arguments: dict[str, Any]) -> Tensor:
    """Reduce all of the gradient's elements to one number."""
    rows, placement = gradient.own_rows(), gradient.shard.placement
    if (
        arguments.get("dim") not in (None, [])
        or arguments.keys() & {"other", "out"}
        or arguments.get("keepdim")
    ):
        _refuse(f"{name} with these arguments", gradient)
    what, dtype = f"{name} of the gradient of {placement.name}", arguments.get("dtype")
    rows = rows if dtype is None else rows.to(dtype)
    if name.endswith("norm"):
        order = arguments.get("ord", arguments.get("p"))
        order = 2.0 if order is None else float(order)
        if order <= 0:
            _refuse(f"a norm of order {order:g}", gradient)
        total = placement.reduce_(powers_of([rows], order), what, Max if math.isinf(order) else Sum)
        return norm_from(total, order).to(rows.dtype.to_real())
    if name in ("any", "all"):
        return placement.reduce_(getattr(rows, name)(), what, Max if name == "any" else Min)
    if name in ("max", "min"):
        lowest, highest = _range_of(rows.dtype)
        edge = rows.new_full((), lowest if name == "max" else highest)
        own = getattr(rows, name)() if rows.numel() else edge
        return placement.reduce_(own, what, Max if name == "max" else Min)
    is_whole = not (rows.is_floating_point() or rows.is_complex())
    own = rows.sum(dtype=None if is_whole else torch.promote_types(rows.dtype, torch.float32))
    total = placement.reduce_(own, what, Sum)
    total = total / gradient.numel() if name == "mean" else total
    return total.to(dtype or (total.dtype if is_whole else rows.dtype))


def _range_of(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def powers_of(tensors: list[Tensor], order: float) -> Tensor:
    """Return what each tensor adds to a norm. The tensors have one dtype and one device."""
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    filled = [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in tensors]
    norms = torch.stack(_internals.norms_of(filled, order, wide)).double()
    return norms if math.isinf(order) else norms**order


def norm_from(powers: Tensor, order: float) -> Tensor:
    return powers.max() if math.isinf(order) else powers.sum() ** (1 / order)


def has_values(gradient: Tensor) -> bool | Tensor:
    """Test whether a gradient has not been zeroed. This asks no other rank."""
    if isinstance(gradient, ShardedGrad):
        return not gradient.shard.is_zero or gradient.shard.local is not None
    return (gradient.coalesce().values() if gradient.is_sparse else gradient).any()
