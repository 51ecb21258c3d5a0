"""The methods that an optimizer gains when it is wrapped."""

import contextlib
import copyreg
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet
from rondel.torch import _internals
from rondel.torch._comm.tensors import parameters_of
from rondel.torch._optimizer import options as _options
from rondel.torch._overlap.deferred_step import REFUSAL, Scheduler
from rondel.torch._reducer.reducer import Reducer
from rondel.torch._sharding.update import Sharding
from rondel.torch._state import extra_state, transfer
from rondel.torch._strategy.local_steps import OwnSteps
from rondel.torch._training.weighted_loss import Tally
from rondel.torch.averaging._diloco import DiLoCo
from rondel.torch.averaging._replicas import Replicas


class Distributed(Optimizer):
    """Its `step` is left alone, and reduces in a hook."""

    _plain_class: type
    _reducer: Reducer | None = None
    """`None` when there is nobody to reduce with, and where each rank steps on its own."""
    _deltas: OwnSteps | None = None
    _holder: extra_state.Holder | None = None
    _overlaps_forward = False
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

    @_internals.not_traced
    def synchronize(self) -> None:
        """Reduces the gradients now, unless `backward()` has done so already."""
        self._reduce()
        self._was_synchronized = True

    def _may_be_in_flight(self) -> bool:
        """Whether whatever needs all gradients at once has to be refused."""
        return self._overlaps_forward and not self._was_synchronized

    @_internals.not_traced
    def _reduce(self) -> None:
        if self._reducer is not None:
            self._reducer.synchronize()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Silences Horovod's warning. With it or without, `step()` never reduces twice."""
        if self._deltas is not None:
            raise AssertionError(
                "with op=Adasum or averaging the step itself communicates, and cannot skip that"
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
        if self._may_be_in_flight():
            raise RuntimeError(REFUSAL.format(what="clipping by the global norm"))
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

    def average_weights(self) -> None:
        """Every rank calls it. Replicas that `averaging=` has let differ all become their mean.

        With `distribute`, so do the model's buffers. With no such option there is nothing to do.
        """
        if isinstance(self._deltas, Replicas):
            self._deltas.bring_together()

    @property
    def outer_optimizer(self) -> Optimizer | None:
        """DiLoCo's, for a scheduler."""
        return self._deltas.outer if isinstance(self._deltas, DiLoCo) else None

    def state_dict(self) -> dict[str, Any]:
        """The plain optimizer's. If it is sharded, every rank must call this."""
        entry = extra_state.save(self)
        return self._plain_state() | ({} if entry is None else {extra_state.KEY: entry})

    def _plain_state(self) -> dict[str, Any]:
        self._finish_updates()
        if self._shard_state is None:
            return super().state_dict()
        return self._shard_state.state_dict(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        extra_state.check(entry := state_dict.get(extra_state.KEY))
        self._finish_updates()
        state_dict = {key: value for key, value in state_dict.items() if key != extra_state.KEY}
        if self._shard_state is not None and self._shard_state.is_closed:
            self._unshard(state_dict)
        elif self._shard_state is not None:
            self._shard_state.load(self, state_dict)
        else:
            super().load_state_dict(state_dict)
        extra_state.load(self, entry)

    def _finish_updates(self) -> None:
        if isinstance(self._reducer, Scheduler):
            self._reducer.finish_updates()

    def register_step_pre_hook(self, hook: Any) -> Any:
        handle = super().register_step_pre_hook(hook)
        if self._shard_state is not None:
            _internals.run_last(self._shard_state.last_before)
        elif isinstance(self._reducer, Scheduler) and self._step_hooks[1:]:
            # A hook that read gradients after Rondel's would come after the update.
            _internals.run_last(self._step_hooks[1])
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
        with transfer.same_containers(self):
            self.load_state_dict(whole)

    @_internals.not_traced
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._was_synchronized = False
        self._tally.reset()
        if isinstance(self._reducer, Scheduler):
            return self._reducer.zero_grad(*args, **kwargs)
        if self._reducer is not None:
            self._reducer.before_zero_grad()
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._finish_updates()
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
        self._holder, self._overlaps_forward = None, False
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
            return f"gradients are not reduced: {self._deltas.describe()}"
        if self._reducer is None:
            return "gradients are not reduced: this rank trains alone"
        layout = self._reducer.layout
        megabytes = sum(slot.nbytes for slot in layout.slots) / 1e6
        how = "on copies" if world.known().settings.wait == "step" else "in place"
        if (feedback := self._reducer.reduction.feedback) is not None:
            ratio = feedback.plain_bytes / max(feedback.sent_bytes, 1)
            how = f"through {feedback.method}, {ratio:.1f} times smaller"
        return (
            f"{len(layout.slots)} gradients ({megabytes:.1f} MB) in {len(layout.buckets)} buckets, "
            f"reduced {how}; {self._reducer.early_buckets} overlapped the last backward pass"
        )

    def __reduce_ex__(self, protocol: Any) -> tuple:
        """A copy, or a pickle, is the plain optimizer."""
        rebuild = copyreg._reconstructor  # type: ignore[attr-defined]
        self._finish_updates()
        source: Optimizer = self
        if self._shard_state is not None:
            source = _internals.plain_twin(self, self._plain_class, self.param_groups, {})
            source.load_state_dict(whole := self.state_dict())
            if "master_weights" in whole:
                warnings.warn(
                    "Rondel: a copy of this optimizer has no master weights, and 16-bit state. "
                    "Use state_dict() to keep them.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return rebuild, (self._plain_class, object, None), source.__getstate__()


class Deferring(Distributed):
    """One with `overlap_forward`. A program that looks at its state finds that of the last step."""

    @property
    def state(self) -> Any:
        self._finish_updates()
        return vars(self)["state"]

    @state.setter
    def state(self, state: Any) -> None:
        self._finish_updates()
        vars(self)["state"] = state
