"""Decides when an optimizer's gradients are reduced: at the end of `backward()`, or in `step()`.

A reducer is in one of four states. A *local* pass is one under `no_sync()`, or one that comes
before the last of `backward_passes_per_step`. Any other backward pass is a *reducing* one.

                       local pass
          IDLE ------------------------> ACCUMULATING <---+ local pass
           |                               |     |        |
           | reducing pass,                |     +--------+
           | synchronize(), step()         | reducing pass,      ^
           v                               | synchronize(),      | local pass
       IN_FLIGHT <-------------------------+ step()              |
         |   ^                                                   |
         |   | reducing pass, or new tensors in `.grad`          |
         v   |                                                   |
        REDUCED -------------------------------------------------+

IN_FLIGHT becomes REDUCED at the end of the pass. With RONDEL_WAIT=step the buckets are copies, and
the state lasts until `synchronize()` or `step()`. The end of `step()` and `zero_grad()` lead back
to IDLE, but copies stay IN_FLIGHT, because other ranks may not send theirs until their step.
"""

import enum
import gc
import itertools
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rondel._collectives.specs import Average, Sum
from rondel._runtime import world
from rondel._runtime.process_sets import ranks_of
from rondel.torch import _internals
from rondel.torch._comm import streams
from rondel.torch._reducer.backward import BackwardPass
from rondel.torch._reducer.broadcast_gradients import broadcast_gradients
from rondel.torch._reducer.bucket import GradMeta
from rondel.torch._reducer.comm import BucketComm
from rondel.torch._reducer.grad_sync import GradSync
from rondel.torch._reducer.hooks import GradientHook, ParameterHooks
from rondel.torch._reducer.layout import BucketLayout
from rondel.torch._reducer.parameter_tracker import ParameterTracker
from rondel.torch._reducer.rescale import ActiveRanks, SumRescaler
from rondel.torch._strategy import drift
from rondel.torch._strategy.base import DistributedStrategy
from rondel.torch._strategy.config import Config
from rondel.torch._strategy.listeners import BucketFlags
from rondel.torch._strategy.step_call import ReducingClosure, StepCall

# Autograd runs the hooks of the CPU's parameters and of the GPU's on different threads.
_hook_lock = threading.RLock()
_by_model: "weakref.WeakValueDictionary[int, weakref.WeakSet[Reducer]]"
_by_model = weakref.WeakValueDictionary()


class ReducerState(enum.Enum):
    IDLE = enum.auto()
    ACCUMULATING = enum.auto()
    IN_FLIGHT = enum.auto()
    REDUCED = enum.auto()


class Reducer(DistributedStrategy):
    """The usual strategy: it reduces the gradients, and every rank then takes the same step."""

    reduces_gradients = True

    def __init__(self, config: Config, comm: BucketComm) -> None:
        super().__init__(config)
        self.layout = BucketLayout(config, [])
        self.hook = GradientHook(partial(_on_gradient, weakref.ref(self)))
        self.co_reducers: weakref.WeakSet[Reducer] = weakref.WeakSet()
        """The reducers of the same model. A pass that reaches one counts for all."""
        self._comm = comm
        self._is_repeatable = comm.is_repeatable and config.op in (Average, Sum)
        self._hooks = ParameterHooks(
            self.hook.on_gradient, partial(_reduce_local, weakref.ref(self))
        )
        self._tracker = ParameterTracker(self._hooks, config)
        self._active_ranks = ActiveRanks(config)
        self._rescaler: SumRescaler | None = None
        self._model: list[Tensor] = []

        self._pass: BackwardPass | None = None
        self._sync: GradSync | None = None
        self._syncs = self._overlapped_buckets = 0
        self._is_reduced = False
        self._local: list[_internals.VersionedRef] | None = None
        """The gradients that a local pass has left, until they are reduced."""
        self._results: list[weakref.ref[Tensor] | None] = []
        """The gradients that were last reduced, in the order of `layout.parameters`."""
        self._ready_order: tuple[BucketLayout, list[int]] | None = None
        """The order of the first pass, by which the next step rebuilds the buckets."""
        self._must_broadcast = self._shares_model = False
        if isinstance(config.optimizer(), torch.optim.SparseAdam):
            self._tracker.expect_sparse(config.parameters())
        self.refresh()

    @property
    def state(self) -> ReducerState:
        if self._sync is not None:
            return ReducerState.IN_FLIGHT
        if self._is_reduced:
            return ReducerState.REDUCED
        return ReducerState.ACCUMULATING if self.passes else ReducerState.IDLE

    def describe(self) -> str:
        metas, buckets = self.layout.metas, self.layout.buckets
        megabytes = sum(meta.nbytes for meta in metas) / 1e6
        how = self._comm.describe() or ("on copies" if self.config.waits_in_step else "in place")
        return (
            f"{len(metas)} gradients ({megabytes:.1f} MB) in {len(buckets)} buckets, "
            f"reduced {how}; {self._overlapped_buckets} overlapped the last backward pass"
        )

    def attach_model(self, model: nn.Module) -> None:
        """Also reduce the model's gradients that no optimizer has, since clipping reads them."""
        self._model = list(model.parameters())
        if self._model:
            # Each member holds this parameter, so its id stays taken while the set lives.
            self.co_reducers = _by_model.setdefault(id(self._model[0]), self.co_reducers)
            self.co_reducers.add(self)
            self._shares_model = len(self.co_reducers) > 1
        tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        self._tracker.expect_sparse(table.weight for table in tables if table.sparse)
        self.refresh()

    def refresh(self) -> None:
        # A parameter that was frozen after a local pass still has that gradient to reduce.
        kept = self.layout.index_of if self._local is not None else {}
        metas = self._tracker.scan(self._model, kept)
        if metas is None or _identity(metas) == _identity(self.layout.metas):
            return
        self._results, self.layout = [], BucketLayout(self.config, metas)
        if self.config.op == Sum:
            if self._rescaler is not None:
                self._rescaler.divide_all()
            ranks = len(ranks_of(self.config.process_set))
            self._rescaler = SumRescaler(self.layout.parameters, ranks)

    def close(self) -> None:
        super().close()
        self._hooks.watch([])
        self.co_reducers.discard(self)
        self._rescaler = None

    # Autograd calls the following methods, through `GradientHook` and `BackwardPass`.

    def on_gradient(self, parameter: Tensor) -> None:
        if self._pass is None or not self._pass.is_running():
            if not self._is_repeatable and self._holds_earlier_result():
                raise RuntimeError(
                    f"a further backward pass would reduce the gradients of {self.config.title} "
                    "again, which its compression or op does not allow. Set "
                    "backward_passes_per_step, or wrap all passes of a step but the last in "
                    "optimizer.no_sync()."
                )
            self._pass = BackwardPass.enter(self)
            self.count_pass()
        if (sync := self._sync) is None:
            self.hook.take_fast_path(sys.maxsize)
        else:
            count = sync.mark_ready(parameter)
            self.hook.take_fast_path(count, sync.recorded.append, sync.writers, sync.stream)

    def count_pass(self) -> None:
        """Begin a backward pass, and with it a sync if the pass is a reducing one."""
        self._discard_aborted_sync()
        if self._holds_earlier_result():
            self._active_ranks.note_further_pass()
        elif self._is_reduced:
            self.listeners.on_discard()
        if self._local and all(reference.is_gone() for reference in self._local):
            self.passes = 0  # The model's zero_grad() has cleared those passes.
            self.listeners.on_discard()
        self.passes += 1
        self._is_reduced = False
        if self._rescaler is not None:  # Even a local pass rescales on the host.
            self.refuse_capture("a backward pass")
        is_local = self.no_sync_depth or self.passes < self.passes_per_step
        if is_local or self.state is ReducerState.IN_FLIGHT:
            self.refresh()
        else:
            self._begin_sync(on_copies=self.config.waits_in_step)

    def launch_after_pass(self) -> None:
        if self._sync is not None and self._sync.on_copies:
            self._sync.launch_all_but_last()
        elif self._sync is not None:
            self._launch_rest(self._sync, BucketFlags.BEFORE_STEP)

    def end_pass(self) -> None:
        self._pass = None
        if self._sync is not None and not self._sync.on_copies:
            self._finish_sync()
        elif not self._is_reduced:
            self._local = [_internals.VersionedRef(g) for g in self._gradients() if g is not None]

    # The wrapped optimizer calls the following methods.

    def synchronize(self, when: BucketFlags = BucketFlags.BEFORE_STEP) -> None:
        """Reach the state REDUCED from any other."""
        if self._sync is not None:
            if self._sync.on_copies:
                self._warn_if_changed()
                self.refresh()
        elif self.state is not ReducerState.REDUCED or self._gradients_were_replaced():
            self._warn_if_changed()
            if self._rescaler is not None and not self.passes:
                self._rescaler.forget_rewritten()
            self._begin_sync(on_copies=self.config.waits_in_step)
        while (sync := self._sync) is not None:
            is_stale = sync.on_copies and sync.layout is not self.layout
            self._launch_rest(sync, when | BucketFlags.STALE if is_stale else when)
            if BucketFlags.STALE in self._finish_sync(when):
                self._begin_sync(on_copies=False)
        for reference in self._hooks.other_owners:
            if (owner := reference()) is not None:
                owner.reduce_local()

    def before_step(self, call: StepCall) -> StepCall:
        if (closure := call.closure) is None:
            self._prepare_step()
        # The hook runs twice if `step` calls `super().step()`, but must wrap the closure only once.
        elif not isinstance(closure, ReducingClosure):
            return call.with_closure(ReducingClosure(closure, self._prepare_step, self.config))
        return call

    def after_step(self) -> None:
        self.listeners.on_step(self.config)
        self.steps += 1
        self._become_idle()
        self._collect_replaced_optimizers()
        if self._rescaler is not None:
            self._rescaler.note_summed()

    def after_scaler_step(self) -> None:
        self._become_idle()

    def zero_grad(self, plain: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not (self._pass and self._pass.is_running()):
            self._discard_aborted_sync()
        self._become_idle()
        self._collect_replaced_optimizers()
        if _internals.hooks_may_be_lost():
            self.refresh()
        plain(*args, **kwargs)

    # `join()` calls the following methods.

    def before_join(self) -> None:
        """Add what this rank has accumulated to the next reduction of the other ranks."""
        if self.state is ReducerState.ACCUMULATING:
            self._begin_sync(on_copies=self.config.waits_in_step)
        if self._sync is not None:
            self._sync.launch_rest(BucketFlags.JOINED)

    def after_join(self) -> None:
        self._active_ranks.reset(after_join=True)
        sync, self._sync, self.has_unsent_gradients = self._sync, None, False
        if sync is None:
            return
        if BucketFlags.STALE in sync.finish(has_joined=True):
            self.has_unsent_gradients = self._local is not None
            return
        self._syncs += 1
        self._local, self.has_unsent_gradients = None, sync.has_unsent
        if self._rescaler is not None:
            self._rescaler.note_summed(dense_only=sync.has_unsent)

    def progress(self) -> tuple[int, ...]:
        return self.steps, self._syncs, self._is_reduced, self.passes

    def catch_up(self, source: int) -> None:
        """Also take over the source's state, its buckets and its gradients."""
        super().catch_up(source)
        from_source = partial(self._from_rank, source)
        parameters = self.config.ordered([*self.config.parameters(), *self._model])
        is_sparse = [id(parameter) in self._tracker.sparse for parameter in parameters]
        is_sparse, progress = from_source((is_sparse, self.progress()))
        _, self._syncs, self._is_reduced, self.passes = progress
        self._tracker.expect_sparse(itertools.compress(parameters, is_sparse))
        self.refresh()
        noted = self._ready_order
        order, rebuilds = from_source((self.layout.ready_order, noted and noted[0] is self.layout))
        self.layout = BucketLayout(self.config, self.layout.metas, order)
        self._ready_order = (self.layout, noted[1] if noted else []) if rebuilds else None
        for listener in self.listeners:
            listener.catch_up(from_source)
        name = f"gradients of {self.config.title} after join"
        self._broadcast_gradients(name, is_source=world.rank() == source)
        self._local = None
        self._note_reduced()

    # The following methods make the transitions.

    def _begin_sync(self, *, on_copies: bool) -> None:
        if self._rescaler is not None:
            self._rescaler.divide_all()
        self._active_ranks.before_reducing()
        self.refresh()
        if streams.capture() is not None:
            self.refuse_capture("the reduction")
            on_copies = False  # A graph cannot end with buckets in flight.
        if self.layout.buckets:
            self._sync = self._new_sync(on_copies=on_copies)

    def _new_sync(self, *, on_copies: bool) -> GradSync:
        return GradSync(
            self.config,
            self._comm,
            self.listeners,
            self.layout,
            step=self.steps,
            on_copies=on_copies,
        )

    def _launch_rest(self, sync: GradSync, flags: int) -> None:
        for listener in self.listeners:
            flags |= listener.flags()
        sync.launch_rest(flags, drift.lr_checksum(self.config.optimizer()))

    def _finish_sync(self, when: BucketFlags = BucketFlags.BEFORE_STEP) -> BucketFlags:
        sync, self._sync = self._sync, None
        assert sync is not None
        flags = sync.finish()
        if BucketFlags.STALE in flags:
            return flags
        self._count_sync(sync)
        self._is_reduced, self._local = True, None
        some_have_joined = BucketFlags.JOINED in flags
        self._active_ranks.after_reducing(sync.layout.parameters, some_have_joined=some_have_joined)
        self._tracker.expect_sparse(sync.sparse)
        if BucketFlags.BEFORE_STEP in flags and BucketFlags.IN_STEP in flags:
            # Some ranks skipped backward(). The others may yet clip, so in the step all ranks take
            # the gradients of a rank that reduced before it.
            self._must_broadcast = True
            if when is BucketFlags.IN_STEP:
                self._broadcast_in_step(is_source=False)
        elif self.layout.ready_order is None and (
            BucketFlags.BEFORE_STEP in flags or sync.on_copies
        ):
            self._ready_order = self.layout, list(sync.ready)
        self._note_reduced()
        return flags

    def _count_sync(self, sync: GradSync) -> None:
        self._syncs += 1
        self._overlapped_buckets = sync.overlapped_buckets
        self._drift.note_lr_checksums(sync.lr_checksums)

    def _discard_aborted_sync(self) -> None:
        """Drop the sync of a pass that has raised."""
        if self._sync is not None and not self._sync.on_copies:
            sync, self._sync = self._sync, None
            sync.discard()
            self._syncs += 1
            self._tracker.expect_sparse(sync.sparse)

    def _prepare_step(self) -> None:
        self.synchronize(BucketFlags.IN_STEP)
        if self._must_broadcast:
            self._broadcast_in_step(is_source=True)
        noted, self._ready_order = self._ready_order, None
        if noted is not None and noted[0] is self.layout:
            self._rebuild_buckets(noted[1])
        self.check_for_drift(self._model)

    def _become_idle(self) -> None:
        self.passes, self._is_reduced, self._local = 0, False, None
        self._active_ranks.reset()
        self.listeners.on_discard()

    def _collect_replaced_optimizers(self) -> None:
        """Free a dropped optimizer now, or it would go on reducing on some ranks only."""
        if self._shares_model:
            gc.collect()
            for other in [self, *self.co_reducers]:
                other._shares_model = False

    def _rebuild_buckets(self, ready_order: list[int]) -> None:
        """Order the buckets as the gradients became ready, on average over the ranks."""
        count = len(self.layout.metas)
        positions = np.arange(2 * count, count, -1)  # Unused parameters go last, and in reverse.
        positions[ready_order] = range(len(ready_order))
        totals = self.config.allreduce_(positions, f"first step() of {self.config.title}", Sum)
        order = totals.argsort(kind="stable").tolist()
        self.layout = BucketLayout(self.config, self.layout.metas, order)

    def _broadcast_in_step(self, *, is_source: bool) -> None:
        self._broadcast_gradients(f"step of {self.config.title}", is_source=is_source)
        self._results = []

    def _broadcast_gradients(self, name: str, *, is_source: bool) -> None:
        self._must_broadcast = False
        broadcast_gradients(name, self.layout.metas, self.config.process_set, is_source=is_source)

    def refuse_capture(self, what: str) -> None:
        super().refuse_capture(what)
        what = f"{what} of {self.config.title}"
        for meta in () if self.config.capture_refusal else self.layout.metas:
            if meta.gpu is None:
                why = f"{meta.name} is on the CPU. Put the whole model on the GPU."
                streams.refuse_capture(what, why)
            if meta.is_sparse:
                why = f"{meta.name} has a sparse gradient, whose size changes. Make it dense."
                streams.refuse_capture(what, why)

    # The program may clear, replace or change gradients without telling the optimizer. The
    # following methods find that out from the tensors.

    def _gradients(self) -> list[Tensor | None]:
        return [parameter.grad for parameter in self.layout.parameters]

    def _note_reduced(self) -> None:
        if self._rescaler is not None:
            self._rescaler.note_summed()
        self._results = [None if g is None else weakref.ref(g) for g in self._gradients()]
        self.listeners.watch(self._gradients())

    def _kept_results(self) -> list[bool]:
        """Say for each gradient that exists whether it is the tensor that was last reduced."""
        return [
            result is not None and result() is gradient
            for gradient, result in zip(self._gradients(), self._results, strict=False)
            if gradient is not None
        ]

    def _holds_earlier_result(self) -> bool:
        """Test whether the pass that begins now adds to gradients that have been reduced."""
        if self.listeners.were_zeroed():
            self._results = []
        return self._is_reduced and any(self._kept_results())

    def _gradients_were_replaced(self) -> bool:
        """New tensors may be this rank's own. If they are not, averaging again does no harm."""
        kept = self._kept_results()
        if not kept:
            return any(self._results)  # The model's zero_grad() has cleared the gradients.
        averages = self._rescaler is None and self._is_repeatable
        return averages and not self._must_broadcast and not all(kept)

    def _warn_if_changed(self) -> None:
        if any(reference.is_changed() for reference in self._local or ()):
            warnings.warn(
                "Rondel: gradients were changed, perhaps by clipping, before they were averaged, "
                "so the result differs from one process's. Call optimizer.synchronize() first.",
                RuntimeWarning,
                stacklevel=1,
            )


def _on_gradient(reference: weakref.ref[Reducer], parameter: Tensor) -> None:
    if (reducer := reference()) is not None:
        with _hook_lock:
            reducer.on_gradient(parameter)


def _reduce_local(reference: weakref.ref[Reducer]) -> None:
    if (reducer := reference()) is not None and reducer._local is not None:
        reducer.synchronize()


def _identity(metas: Sequence[GradMeta]) -> list[tuple[int, str, torch.device]]:
    return [(id(meta.parameter), meta.signature, meta.device) for meta in metas]
