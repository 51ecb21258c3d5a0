"""Makes an optimizer data-parallel."""

import contextlib
import copyreg
import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import rondel
from rondel import _collectives, _world
from rondel._process_sets import ProcessSet, global_process_set, registered
from rondel._recipes import Adasum, Average, Sum
from rondel.torch import _autograd, _closures, _cores, _options, _outlines, _shardable
from rondel.torch._adasum import Deltas
from rondel.torch._broadcast import broadcast_tensors
from rondel.torch._reducer import Reducer
from rondel.torch._sharding import Sharding
from rondel.torch._tensors import parameters_of
from rondel.torch._weighted import Tally
from rondel.torch.compression import Compression, Compressor
from rondel.torch.functions import broadcast_optimizer_state

__all__ = ["DistributedOptimizer", "distribute"]


class _Distributed(Optimizer):
    """The methods that an optimizer gains. Its `step` is left alone, and reduces in a hook."""

    _plain_class: type
    _reducer: Reducer | None = None
    """`None` when there is nobody to reduce with, and with Adasum."""
    _deltas: Deltas | None = None
    _shard_state: Sharding | None = None
    """`None` unless it is sharded over several ranks, or has master weights."""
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
        parameters = parameters_of(self)
        if self._shard_state is None or not self._shard_state.shards.has_masters:
            return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
        # The norm of scaled float16 gradients would overflow.
        norms = [
            torch.linalg.vector_norm(g, norm_type, dtype=torch.promote_types(g.dtype, torch.float))
            for g in (p.grad for p in parameters if p.grad is not None)
        ]
        norm = torch.nn.utils.get_total_norm(norms, norm_type)
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm

    def state_dict(self) -> dict[str, Any]:
        """The plain optimizer's. If it is sharded, every rank must call this."""
        if self._shard_state is None:
            return super().state_dict()
        return self._shard_state.state_dict(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._shard_state is not None and self._shard_state.is_closed:
            self._unshard(state_dict)
        elif self._shard_state is not None:
            self._shard_state.load(self, state_dict)
        else:
            super().load_state_dict(state_dict)

    def register_step_pre_hook(self, hook: Any) -> Any:
        handle = super().register_step_pre_hook(hook)
        if self._shard_state is not None:
            _autograd.run_last(self._shard_state.last_before)
        return handle

    def _unshard(self, whole: dict[str, Any]) -> None:
        """Master weights stay, since they need no other rank."""
        assert self._shard_state is not None
        shards = self._shard_state.shards
        self._shard_state.remove(self)
        self._shard_state = None
        self.state.clear()
        if shards.has_masters:
            options = self._plain_class, shards.title, shards.names, None, True
            self._shard_state = Sharding(self, *options)
        with _outlines.same_containers(self):
            self.load_state_dict(whole)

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
        if self._shard_state is not None:
            self._shard_state.shards.refresh(self)

    def close(self) -> None:
        """Removes Rondel's hooks. The optimizer then works on this rank's own gradients."""
        for hook in self._step_hooks:
            hook.remove()
        for trainer in (self._reducer, self._deltas, self._tally):
            if trainer is not None:
                trainer.close()
        self._reducer, self._deltas, self._step_hooks = None, None, ()
        if self._shard_state is not None and self._shard_state.shards.process_set is not None:
            self._shard_state.is_closed = True
            if (whole := self._shard_state.whole_if_at_hand(self)) is not None:
                self._unshard(whole)

    def describe(self) -> str:
        """One line on the buckets, how many overlapped the last backward pass, and the shard."""
        shard = "" if self._shard_state is None else f"; {self._shard_state.shards.describe()}"
        return self._describe_reduction() + shard

    def _describe_reduction(self) -> str:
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
        source: Optimizer = self
        if self._shard_state is not None:
            source = _autograd.plain_twin(self, self._plain_class, self.param_groups, {})
            source.load_state_dict(whole := self.state_dict())
            if "master_weights" in whole:
                warnings.warn(
                    "Rondel: a copy of this optimizer has no master weights, and 16-bit state. "
                    "Use state_dict() to keep them.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return rebuild, (self._plain_class, object, None), source.__getstate__()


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
    shard: bool = False,
    master_weights: bool = False,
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
    shard                      each rank keeps the state of its part, and updates only that
    master_weights             16-bit parameters are updated through float32 copies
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
    plain: Any = getattr(optimizer, "_plain_class", type(optimizer))
    if shard or master_weights:
        if op == Adasum:
            raise ValueError(
                "with op=Adasum each rank takes a whole step of its own on the model's weights, "
                "so it cannot have shard=True or master_weights=True"
            )
        _shardable.require(optimizer, plain, shard)
        _shardable.require_apart(parameters_of(optimizer), names)
    # One that is wrapped again starts from its whole state.
    earlier = getattr(optimizer, "_shard_state", None)
    whole = earlier and earlier.whole(optimizer)

    reducer = deltas = None
    if membership.group is not None and len(membership.ranks) > 1:
        if op == Adasum:
            deltas = Deltas(optimizer, names, compression)
        else:
            options = reduction, passes, bucket_bytes, grouping, process_set
            reducer = Reducer(optimizer, names, *options)
    if isinstance(optimizer, _Distributed):
        if earlier is not None:
            earlier.remove(optimizer)
            optimizer._shard_state = None
            optimizer.state.clear()
        optimizer.close()
    else:
        optimizer.__class__ = _distributed_class(plain)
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
            optimizer.register_step_pre_hook(torch.compiler.disable(_before_step)),
            optimizer.register_step_post_hook(
                torch.compiler.disable(lambda *_: trainer.after_step())
            ),
        )
    is_sharded = shard and reducer is not None
    if is_sharded or master_weights:
        _reduce_before_unscaling()
        title = reducer.title if reducer else "optimizer"
        over = process_set if is_sharded else None
        optimizer._shard_state = Sharding(optimizer, plain, title, names, over, master_weights)
    if reducer is not None:
        reducer.is_sharded = is_sharded
    if whole:
        with _outlines.same_containers(optimizer):
            optimizer.load_state_dict(whole)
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
        broadcast_tensors("model", list(tensors.values()), first, process_set)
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
                if method.__name__ == "unscale_":
                    _refuse_to_unscale_halves(optimizer)
            return method(scaler, optimizer, *args, **kwargs)

        return wrapped

    for name in ("unscale_", "step"):
        setattr(torch.amp.GradScaler, name, reducing_first(getattr(torch.amp.GradScaler, name)))


def _refuse_to_unscale_halves(optimizer: _Distributed) -> None:
    has_masters = optimizer._shard_state is not None and optimizer._shard_state.shards.has_masters
    if has_masters and any(p.dtype is torch.float16 for p in parameters_of(optimizer)):
        raise ValueError(
            "float16 gradients would lose their small values if unscaled. Leave unscale_ out, as "
            "the step unscales their float32 copies, and clip with "
            "optimizer.clip_grad_norm_(max_norm * scaler.get_scale())."
        )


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
            stacklevel=4,
        )
    closure = _closures.closure_in(args, kwargs)
    if closure is None:
        reducer.before_step()
    elif not isinstance(closure, _closures.Reducing):  # a step that calls its base's comes twice
        return _closures.with_closure(args, kwargs, _closures.Reducing(closure, reducer))
    return None
