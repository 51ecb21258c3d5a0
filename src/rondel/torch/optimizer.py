"""Makes an optimizer data-parallel."""

import contextlib
import copyreg
import functools
import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

import rondel
from rondel import _collectives, _core, _recipes, _world
from rondel._process_sets import ProcessSet, global_process_set, group_of
from rondel._recipes import Average, Sum
from rondel.torch import _autograd
from rondel.torch._flight import Reduction
from rondel.torch._reducer import Reducer
from rondel.torch._tensors import LIBRARY
from rondel.torch.compression import Compression, Compressor, _wire_of
from rondel.torch.functions import _broadcast_tensors, broadcast_optimizer_state

__all__ = ["DistributedOptimizer", "distribute"]


class _Distributed(Optimizer):
    """The methods that an optimizer gains. Its `step` is left alone, and reduces in a hook."""

    _plain_class: type
    _reducer: Reducer | None = None
    """`None` when there is nobody to reduce with."""
    _step_hooks: tuple = ()

    def synchronize(self) -> None:
        """Reduces the gradients now, unless `backward()` has done so already."""
        if self._reducer is not None:
            self._reducer.synchronize()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Has no effect, since `step()` never reduces twice. Horovod's scripts need it."""
        yield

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
        _require_count("backward_passes_per_step", passes)
        if self._reducer is not None:
            self._reducer.passes_per_step = passes

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Reduces the gradients if need be, clips them, and returns their norm."""
        self.synchronize()
        parameters = [p for group in self.param_groups for p in group["params"]]
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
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
        if self._reducer is not None:
            self._reducer.close()
        self._reducer, self._step_hooks = None, ()

    def describe(self) -> str:
        """One line on the buckets, and on how many of them overlapped the last backward pass."""
        if self._reducer is None:
            return "gradients are not reduced: this rank trains alone"
        layout = self._reducer.layout
        megabytes = sum(slot.nbytes for slot in layout.slots) / 1e6
        return (
            f"{len(layout.slots)} gradients ({megabytes:.1f} MB) in {len(layout.buckets)} buckets, "
            f"reduced in place; {self._reducer.early_buckets} overlapped the last backward pass"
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
    *,
    process_set: ProcessSet = global_process_set,
    bucket_bytes: int | None = None,
    algorithm: str | None = None,
) -> Any:
    """Makes `backward()` average this optimizer's gradients over the ranks, and returns it.

    named_parameters           names for errors to use, as `model.named_parameters()` gives them
    compression                `Compression.fp16` halves the traffic
    backward_passes_per_step   passes are summed locally, and reduced from this one on
    op                         `Average` or `Sum`
    gradient_predivide_factor  divides gradients before they are averaged, and multiplies after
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
    group_of(process_set)
    names = _names(optimizer, named_parameters)
    _require_count("backward_passes_per_step", backward_passes_per_step)
    if bucket_bytes is not None:
        _require_count("bucket_bytes", bucket_bytes)
    reduction = _reduction(op, gradient_predivide_factor, algorithm, compression)

    reducer = None
    if process_set.size() > 1:
        passes = backward_passes_per_step
        reducer = Reducer(optimizer, names, reduction, passes, bucket_bytes, process_set)
    if isinstance(optimizer, _Distributed):
        optimizer.close()
    else:
        optimizer.__class__ = _distributed_class(cast(Any, type(optimizer)))
    assert isinstance(optimizer, _Distributed)
    if reducer is not None:
        _reduce_before_unscaling()
        optimizer._reducer = reducer
        optimizer._step_hooks = (
            optimizer.register_step_pre_hook(functools.partial(_before_step, reducer, process_set)),
            optimizer.register_step_post_hook(lambda *_: reducer.after_step()),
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
    if optimizer._reducer is not None:
        optimizer._reducer.cover(model)
    process_set = options.get("process_set", global_process_set)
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
                optimizer.synchronize()
            return method(scaler, optimizer, *args, **kwargs)

        return wrapped

    for name in ("unscale_", "step"):
        setattr(torch.amp.GradScaler, name, reducing_first(getattr(torch.amp.GradScaler, name)))


def _before_step(
    reducer: Reducer, process_set: ProcessSet, _: Optimizer, args: tuple, kwargs: dict[str, Any]
) -> tuple[tuple, dict[str, Any]] | None:
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        reducer.before_step()
    elif not isinstance(closure, _Closure):  # a step that calls its base class's comes twice
        closure = _Closure(closure, reducer, process_set)
        if len(args) > 1:
            return (args[0], closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure}
    return None


class _Closure:
    """Reduces after each call, and averages the loss, so that a line search decides alike."""

    def __init__(self, closure: Callable, reducer: Reducer, process_set: ProcessSet) -> None:
        self._closure, self._reducer, self._process_set = closure, reducer, process_set

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loss = self._closure(*args, **kwargs)
        self._reducer.before_step()
        if not isinstance(loss, Tensor | numbers.Real):
            return loss
        own = loss if isinstance(loss, Tensor) else torch.tensor(loss, dtype=torch.float64)
        name = f"loss of optimizer {self._reducer.number}"
        options = self._reducer.reduction.op, 1.0, 1.0, self._process_set, None
        shared = _collectives.allreduce(LIBRARY, own.detach(), name, *options, False, True)
        if not isinstance(loss, Tensor):
            return shared.item()
        result = loss.clone()  # keeps the graph, for an optimizer that calls backward() itself
        result.data.copy_(shared)
        return result


def _reduction(op: int, predivide: float, algorithm: str | None, compression: Any) -> Reduction:
    if op not in (Average, Sum):
        raise ValueError(f"gradients are reduced with op=Average or op=Sum, not {op!r}")
    if not (math.isfinite(predivide) and predivide > 0):
        raise ValueError(f"gradient_predivide_factor must be above 0, but is {predivide}")
    if predivide != 1 and op != Average:
        raise ValueError("gradient_predivide_factor needs op=Average")
    if algorithm is None:
        algorithm = _world.current().settings.algorithm
    _wire_of(compression)
    _recipes.reduction(_core.Kind.ALLREDUCE, LIBRARY, torch.float32, op, 1.0, 1.0, algorithm, "")
    return Reduction(op, 1 / float(predivide), float(predivide), algorithm, compression)


def _require_count(name: str, value: object) -> None:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number above 0, but is {value!r}")


def _names(optimizer: Optimizer, named: Iterable[tuple[str, Tensor]] | None) -> dict[int, str]:
    if named is None:
        return {}
    pairs = list(named)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters must hold (name, parameter) tuples, as model.named_parameters() does"
        )
    if repeated := [name for name, n in Counter(name for name, _ in pairs).items() if n > 1]:
        raise ValueError(f"names in named_parameters must be unique, but these repeat: {repeated}")
    names = {id(parameter): str(name) for name, parameter in pairs}
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if missing := [index for index, p in enumerate(parameters) if id(p) not in names]:
        raise ValueError(
            f"named_parameters is missing {len(missing)} of the optimizer's parameters, such as "
            f"number {missing[0]}, of shape {list(parameters[missing[0]].shape)}"
        )
    return names
