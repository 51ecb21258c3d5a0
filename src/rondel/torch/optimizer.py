"""Makes an optimizer data-parallel."""

import contextlib
import copyreg
import functools
import numbers
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

import rondel
from rondel import _collectives, _world
from rondel._process_sets import ProcessSet, global_process_set, registered
from rondel._recipes import Adasum, Average, Sum
from rondel.torch import _autograd, _cores, _options
from rondel.torch._adasum import Deltas
from rondel.torch._reducer import Reducer
from rondel.torch._tensors import LIBRARY, parameters_of
from rondel.torch._weighted import Tally
from rondel.torch.compression import Compression, Compressor
from rondel.torch.functions import _broadcast_tensors, broadcast_optimizer_state

__all__ = ["DistributedOptimizer", "distribute"]


class _Distributed(Optimizer):
    """The methods that an optimizer gains. Its `step` is left alone, and reduces in a hook."""

    _plain_class: type
    _reducer: Reducer | None = None
    """`None` when there is nobody to reduce with, and with Adasum."""
    _deltas: Deltas | None = None
    _step_hooks: tuple = ()
    _warns_as_horovod = True
    _was_synchronized = _skips_synchronize = False

    backward_passes_per_step: int
    op: int
    gradient_predivide_factor: float
    sparse_as_dense: bool
    process_set: ProcessSet
    _names: dict[int, str]
    _tally: Tally

    @property
    def _parameter_names(self) -> dict[Tensor, str]:
        """Programs written for Horovod read this."""
        return {
            parameter: self._names.get(id(parameter), f"allreduce.noname.{group}.{index}")
            for group, options in enumerate(self.param_groups)
            for index, parameter in enumerate(options["params"])
        }

    def synchronize(self) -> None:
        """Reduces the gradients now, unless `backward()` has done so already."""
        self._reduce()
        self._was_synchronized = True

    def _reduce(self) -> None:
        if self._reducer is not None:
            self._reducer.synchronize()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Silences Horovod's warning. With it or without, `step()` never reduces twice."""
        if self._deltas is not None:
            raise AssertionError(
                "with op=Adasum the step itself communicates, and cannot skip that"
            )
        self._skips_synchronize = True
        try:
            yield
        finally:
            self._skips_synchronize = False

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block only accumulate. The next reduction includes them."""
        reducer = self._reducer
        if reducer is not None:
            reducer.paused += 1
        try:
            yield
        finally:
            if reducer is not None:
                reducer.paused -= 1

    def set_backward_passes_per_step(self, passes: int) -> None:
        _options.require_count("backward_passes_per_step", passes)
        self.backward_passes_per_step = passes
        if self._reducer is not None:
            self._reducer.passes_per_step = passes

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Reduces the gradients if need be, clips them, and returns their norm."""
        self._reduce()
        return torch.nn.utils.clip_grad_norm_(parameters_of(self), max_norm, norm_type)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._was_synchronized = False
        self._tally.reset()
        if self._reducer is not None:
            self._reducer.before_zero_grad()
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._reducer is not None:
            self._reducer.refresh()

    def close(self) -> None:
        """Removes Rondel's hooks. The optimizer then works on this rank's own gradients."""
        for hook in self._step_hooks:
            hook.remove()
        for trainer in (self._reducer, self._deltas, self._tally):
            if trainer is not None:
                trainer.close()
        self._reducer, self._deltas, self._step_hooks = None, None, ()

    def describe(self) -> str:
        """One line on the buckets, and on how many of them overlapped the last backward pass."""
        if self._deltas is not None:
            return "gradients are not reduced: the ranks' steps are combined by Adasum"
        if self._reducer is None:
            return "gradients are not reduced: this rank trains alone"
        layout = self._reducer.layout
        megabytes = sum(slot.nbytes for slot in layout.slots) / 1e6
        how = "on copies" if _world.known().settings.wait == "step" else "in place"
        return (
            f"{len(layout.slots)} gradients ({megabytes:.1f} MB) in {len(layout.buckets)} buckets, "
            f"reduced {how}; {self._reducer.early_buckets} overlapped the last backward pass"
        )

    def __reduce_ex__(self, protocol: Any) -> tuple:
        """A copy, or a pickle, is the plain optimizer."""
        rebuild = copyreg._reconstructor  # type: ignore[attr-defined]
        return rebuild, (self._plain_class, object, None), self.__getstate__()


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: type[Compressor] = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    bucket_bytes: int | None = None,
    algorithm: str | None = None,
) -> Any:
    """Makes `backward()` average this optimizer's gradients over the ranks, and returns it.

    named_parameters           names for errors to use, as `model.named_parameters()` gives them
    compression                `Compression.fp16` halves the traffic
    backward_passes_per_step   passes are summed locally, and reduced from this one on
    op                         `Adasum` combines the ranks' steps; any other, their gradients
    gradient_predivide_factor  divides gradients before they are averaged, and multiplies after
    groups                     how many buckets to make, or lists of parameters that share one
    sparse_as_dense            sparse gradients travel as dense ones
    process_set                on a rank outside it, the optimizer works alone
    bucket_bytes               by default an eighth of the model, from 1 MiB to 25 MiB
    algorithm                  by default RONDEL_ALGORITHM
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, but got {type(optimizer).__name__}")
    if not _autograd.runs_step_hooks(optimizer):
        raise TypeError(
            f"{type(optimizer).__name__} does not call Optimizer.__init__, so Rondel cannot see "
            "its steps. If it wraps another optimizer, pass that one to Rondel first."
        )
    names = _options.names(optimizer, named_parameters)
    passes, predivide = backward_passes_per_step, gradient_predivide_factor
    _options.require_count("backward_passes_per_step", passes)
    if bucket_bytes is not None:
        _options.require_count("bucket_bytes", bucket_bytes)
    grouping = _options.groups(groups, num_groups)
    reduction = _options.reduction(op, predivide, algorithm, compression, sparse_as_dense)
    membership = registered(process_set)
    _collectives.refuse_adasum(op, process_set)

    reducer = deltas = None
    if membership.group is not None and len(membership.ranks) > 1:
        if op == Adasum:
            deltas = Deltas(optimizer, names, compression)
        else:
            options = reduction, passes, bucket_bytes, grouping, process_set
            reducer = Reducer(optimizer, names, *options)
    if isinstance(optimizer, _Distributed):
        optimizer.close()
    else:
        optimizer.__class__ = _distributed_class(cast(Any, type(optimizer)))
    assert isinstance(optimizer, _Distributed)
    optimizer.backward_passes_per_step, optimizer.gradient_predivide_factor = passes, predivide
    optimizer.op, optimizer.sparse_as_dense = op, sparse_as_dense
    optimizer.process_set, optimizer._names = process_set, names
    optimizer._reducer, optimizer._deltas = reducer, deltas
    optimizer._tally = Tally(optimizer, sums=op == Sum)
    optimizer._step_hooks = (optimizer.register_step_post_hook(optimizer._tally.reset),)
    if (trainer := reducer or deltas) is not None:
        trainer.tally = optimizer._tally
        _cores.advise()
        _reduce_before_unscaling()
        optimizer._step_hooks += (
            optimizer.register_step_pre_hook(_before_step),
            optimizer.register_step_post_hook(lambda *_: trainer.after_step()),
        )
    return optimizer


def distribute(model: torch.nn.Module, optimizer: Optimizer, **options: Any) -> Any:
    """Joins the job, gives every rank the first rank's model and optimizer state, and returns
    `DistributedOptimizer(optimizer, **options)`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a model and an optimizer, but got {type(model).__name__} first")
    rondel.init()
    tensors = {id(t): (name, t) for name, t in [*model.named_parameters(), *model.named_buffers()]}
    # The optimizer may also train tensors outside the model, such as a loss's temperature.
    for group in getattr(optimizer, "param_groups", ()):
        for parameter in group["params"]:
            tensors.setdefault(id(parameter), (f"parameter {len(tensors)}", parameter))
    options.setdefault("named_parameters", list(tensors.values()))
    optimizer = DistributedOptimizer(optimizer, **options)
    optimizer._warns_as_horovod = False
    optimizer._tally.model = list(model.parameters())
    if optimizer._reducer is not None:
        optimizer._reducer.cover(model)
    process_set = optimizer.process_set
    if not process_set.included():
        return optimizer
    first = process_set.ranks[0]
    try:
        _broadcast_tensors("model", list(tensors.values()), first, process_set)
        broadcast_optimizer_state(optimizer, first, process_set=process_set)
    except BaseException:
        optimizer.close()
        raise
    return optimizer


@functools.cache
def _distributed_class(plain: type) -> type:
    # The name stays, since programs and profilers go by it.
    return type(plain.__name__, (_Distributed, plain), {"_plain_class": plain})


@functools.cache
def _reduce_before_unscaling() -> None:
    """A `GradScaler` that looked at local gradients would skip a step on some ranks only.

    It looks before `step()` is called, and has no hook, so its two methods are wrapped.
    """

    def reducing_first(method: Callable) -> Callable:
        @functools.wraps(method)
        def wrapped(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if isinstance(optimizer, _Distributed) and scaler.is_enabled():
                if (trainer := optimizer._reducer or optimizer._deltas) is not None:
                    trainer.scaler = weakref.ref(scaler)
                optimizer._reduce()
                if optimizer._deltas is not None:
                    optimizer._deltas.share_overflow()
            return method(scaler, optimizer, *args, **kwargs)

        return wrapped

    for name in ("unscale_", "step"):
        setattr(torch.amp.GradScaler, name, reducing_first(getattr(torch.amp.GradScaler, name)))


def _before_step(
    optimizer: Any, args: tuple, kwargs: dict[str, Any]
) -> tuple[tuple, dict[str, Any]] | None:
    if optimizer._deltas is not None:
        return optimizer._deltas.before_step()
    reducer = optimizer._reducer
    was_synchronized, optimizer._was_synchronized = optimizer._was_synchronized, False
    if was_synchronized and optimizer._warns_as_horovod and not optimizer._skips_synchronize:
        warnings.warn(
            "optimizer.step() called without optimizer.skip_synchronize() after "
            "optimizer.synchronize(). Horovod would reduce the gradients again; Rondel does not, "
            "so what was written into them since must be the same on every rank.",
            stacklevel=3,
        )
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        reducer.before_step()
    elif not isinstance(closure, _Closure):  # a step that calls its base class's comes twice
        closure = _Closure(closure, reducer)
        if len(args) > 1:
            return (args[0], closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure}
    return None


class _Closure:
    """Reduces after each call, and averages the loss, so that a line search decides alike."""

    def __init__(self, closure: Callable, reducer: Reducer) -> None:
        self._closure, self._reducer = closure, reducer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loss = self._closure(*args, **kwargs)
        self._reducer.before_step()
        if not isinstance(loss, Tensor | numbers.Real):
            return loss
        own = loss if isinstance(loss, Tensor) else torch.tensor(loss, dtype=torch.float64)
        name = f"loss of {self._reducer.title}"
        op = Sum if self._reducer.reduction.op == Sum else Average
        options = op, 1.0, 1.0, self._reducer.process_set, None
        shared = _collectives.allreduce(LIBRARY, own.detach(), name, *options, False, True)
        if not isinstance(loss, Tensor):
            return shared.item()
        result = loss.clone()  # keeps the graph, for an optimizer that calls backward() itself
        result.data.copy_(shared)
        return result
