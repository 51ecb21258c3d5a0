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
         |   | reducing pass, or edits that differ by rank       |
         v   |                                                   |
        REDUCED -------------------------------------------------+

IN_FLIGHT becomes REDUCED at the end of the pass. With RONDEL_WAIT=step the buckets are copies, and
the state lasts until `synchronize()` or `step()`. The end of `step()` and `zero_grad()` lead back
to IDLE, but copies stay IN_FLIGHT, because other ranks may not send theirs until their step.
"""

import contextlib
import enum
import gc
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rondel._collectives.specs import Average, Sum
from rondel._errors import MismatchError
from rondel._runtime.process_sets import ranks_of
from rondel._training.drift import is_due
from rondel.torch import _internals
from rondel.torch._comm import streams
from rondel.torch._reducer import backward, grad_setter, gradient_watch, second_order, user_hooks
from rondel.torch._reducer.backward import BackwardPass
from rondel.torch._reducer.broadcast_gradients import broadcast_gradients
from rondel.torch._reducer.bucket import GradMeta
from rondel.torch._reducer.comm import BucketComm
from rondel.torch._reducer.edits import Edits
from rondel.torch._reducer.grad_sync import GradSync
from rondel.torch._reducer.gradient_record import CLIPPED, GradientRecord
from rondel.torch._reducer.hooks import GradientHook, ParameterHooks
from rondel.torch._reducer.layout import BucketLayout
from rondel.torch._reducer.parameter_tracker import ParameterTracker
from rondel.torch._reducer.pass_weights import PassWeights
from rondel.torch._reducer.rescale import ActiveRanks, SumRescaler
from rondel.torch._reducer.user_hooks import DeferredHooks
from rondel.torch._state import local, placeholders
from rondel.torch._strategy import drift, forward_effects
from rondel.torch._strategy.base import DistributedStrategy
from rondel.torch._strategy.config import Config
from rondel.torch._strategy.listeners import BucketFlags
from rondel.torch._strategy.step_call import ReducingClosure, StepCall

# Autograd runs the hooks of the CPU's parameters and of the GPU's on different threads.
_hook_lock = threading.RLock()
_by_model: "weakref.WeakValueDictionary[int, weakref.WeakSet[Reducer]]"
_by_model = weakref.WeakValueDictionary()
_unused: "weakref.WeakKeyDictionary[nn.Module, Reducer]" = weakref.WeakKeyDictionary()
"""A program that updates weights by itself need not keep its optimizer, so the model does that."""


class ReducerState(enum.Enum):
    IDLE = enum.auto()
    ACCUMULATING = enum.auto()
    IN_FLIGHT = enum.auto()
    REDUCED = enum.auto()


class Reducer(DistributedStrategy):
    """The usual strategy: it reduces the gradients, and every rank then takes the same step."""

    reduces_gradients = True
    adds_up_passes_locally = True
    """If not, `backward_passes_per_step` saves no reduction, and only `no_sync()` does."""

    def __init__(self, config: Config, comm: BucketComm) -> None:
        super().__init__(config)
        self.layout = BucketLayout(config, [])
        self.hook = GradientHook(partial(_on_gradient, weakref.ref(self)))
        self.co_reducers: weakref.WeakSet[Reducer] = weakref.WeakSet()
        """The reducers of the same model. A pass that reaches one counts for all."""
        self._comm = comm
        self.model.expects_averages = True
        self._is_repeatable = comm.is_repeatable and config.op in (Average, Sum)
        self.deferred_hooks = DeferredHooks(config)
        gradient_watch.install()
        self._hooks = ParameterHooks(self, on_take=user_hooks.adopt)
        self._edits = Edits(config, weakref.WeakMethod(self.make_whole))
        self._tracker = ParameterTracker(self._hooks, config)
        self._active_ranks = ActiveRanks(config)
        self._rescaler: SumRescaler | None = None

        self._pass: BackwardPass | None = None
        self._sync: GradSync | None = None
        self._syncs = self._overlapped_buckets = 0
        self._is_reduced = False
        self._record = GradientRecord(config)
        self._may_be_edited = False
        """True if some rank had the reduced gradients before its step."""
        self._is_local_pass = self._builds_graph = self._was_captured = self._is_checked = False
        self._other_updates = 0
        """The updates that hooks or plain optimizers have made since this optimizer's last step."""
        self._pass_weights = PassWeights(config, self.listeners)
        self._ready_order: tuple[BucketLayout, list[int]] | None = None
        """The order of the first pass, by which the next step rebuilds the buckets."""
        self._must_broadcast = self._has_skipped = self._shares_model = False
        if isinstance(config.optimizer(), torch.optim.SparseAdam):
            self._tracker.expect_sparse(config.parameters())
        self.refresh()
        backward.follow(self)

    @property
    def is_in_pass(self) -> bool:
        return self._pass is not None and self._pass.is_running()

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
        super().attach_model(model)
        _unused[model] = self
        if self.model.parameters:
            # Each member holds this parameter, so its id stays taken while the set lives.
            self._first_parameter = self.model.parameters[0]
            self.co_reducers = _by_model.setdefault(id(self._first_parameter), self.co_reducers)
            self.co_reducers.add(self)
            self._shares_model = len(self.co_reducers) > 1
        self.refresh()

    def refresh(self) -> None:
        self.model.refresh()
        self._tracker.expect_sparse(self.model.sparse)
        # A parameter that was frozen after a local pass still has that gradient to reduce.
        kept = self.layout.index_of if self._record.local is not None else {}
        metas = self._tracker.scan(self.model.parameters, kept)
        if metas is None or _identity(metas) == _identity(self.layout.metas):
            return
        if not _shapes(metas) <= _shapes(self.layout.metas):
            self._drift.request()  # New parameters may have other values on each rank.
            self.model.search_again()
        self._record.forget_results()
        self.layout = BucketLayout(self.config, metas)
        if self.config.op == Sum:
            if self._rescaler is not None:
                self._rescaler.divide_all()
            ranks = len(ranks_of(self.config.process_set))
            self._rescaler = SumRescaler(self.layout.parameters, ranks)

    def close(self) -> None:
        super().close()
        self._become_idle()
        self._hooks.watch([])
        backward.unfollow(self)
        self._leave_model()
        self.model.close()
        grad_setter.release(self._record)
        self.co_reducers.discard(self)
        self._rescaler = None

    # Autograd calls the following methods, through `GradientHook` and `BackwardPass`.

    def before_pass(self, outputs: Sequence[Any]) -> None:
        """Prepare for any model's pass, before it has written a gradient."""
        self.deferred_hooks.reached.clear()
        if not self._syncs:
            placeholders.take_away(self.layout.parameters)
        self._record.require_linear_use()
        if self.state is ReducerState.REDUCED and self._may_be_clipped():
            self._average_edits(in_step=False)
        is_stale = self.model.is_stale or _internals.hooks_may_be_lost()
        if is_stale or self._tracker.lacks_hooks(self.model.parameters):
            self.refresh()
        if self._is_check_due and (tables := self.model.tables()):
            forward_effects.require_only_lookups(tables, outputs, self.config)

    def before_accumulation(self, outputs: Sequence[Any]) -> None:
        """Prepare for a pass that may run inside another, as a reentrant checkpoint's does."""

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
        elif not self._pass.is_this_threads():
            raise RuntimeError(
                f"two threads run backward() through the parameters of {self.config.title} at "
                "once, inside reentrant checkpoints. Pass use_reentrant=False, or take a lock."
            )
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
        if self._record.local is not None:
            self._record.release_local()
            if self._record.local.are_gone():
                # The model's zero_grad() has cleared those passes.
                self.passes = self._pass_weights.missing = 0
                self.listeners.on_discard()
        self.passes += 1
        self._is_reduced = False
        self._record.forget_results()
        self._builds_graph |= torch.is_grad_enabled()
        if self._rescaler is not None:  # Even a local pass rescales on the host.
            self.refuse_capture("a backward pass")
        is_early = self.adds_up_passes_locally and self.passes < self.passes_per_step
        self._is_local_pass = bool(self.no_sync_depth) or is_early
        if self._is_local_pass or self.state is ReducerState.IN_FLIGHT:
            self._was_captured |= streams.capture() is not None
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
            self._record.note_local(self.layout.parameters, with_checksums=self._is_check_due)

    def after_pass(self) -> None:
        """Run the program's hooks, now that every reducer has given its gradients back."""
        if self.deferred_hooks.reached and self._is_local_pass:
            self.deferred_hooks.run_locally(self.layout.parameters)
        elif self.deferred_hooks.reached:
            self._reduce(BucketFlags.BEFORE_STEP)
        self.deferred_hooks.run_due()

    # The wrapped optimizer calls the following methods, and so do torch's clipping and optimizers.

    def synchronize(self) -> None:
        self._reduce(BucketFlags.BEFORE_STEP)
        self._average_edits(in_step=False)

    def before_use(self, parameters: Sequence[Tensor]) -> None:
        """Only some ranks may call this, as to log a norm, unless there is something to reduce."""
        if self.is_in_pass:
            raise RuntimeError(
                f"the gradients of {self.config.title} are used inside backward(), where they have "
                "not been averaged yet. Use register_post_accumulate_grad_hook, whose hooks wait "
                "for the average, or wait until backward() has returned."
            )
        state, results, index_of = self.state, self._record.results, self.layout.index_of
        is_idle = state is ReducerState.IDLE
        if results is not None and (is_idle or state is ReducerState.REDUCED):
            if used := [p for p in parameters if id(p) in index_of and p.grad is not None]:
                is_final = not any(results.writes(index_of[id(p)] for p in used))
            else:  # This rank may have skipped backward(), and then gets the others' gradients.
                trains = any(id(p) in index_of for p in parameters)
                is_final = not (trains and (is_idle or results.were_cleared()))
            if is_final and not (is_idle and self._was_captured):
                return
        if not self._reduce(BucketFlags.BEFORE_STEP):
            self._average_edits(in_step=False)

    def make_whole(self) -> None:
        """Rondel itself is about to read the reduced gradients, which stage 1 may have in parts."""

    def before_clipping(self) -> None:
        if self.state is ReducerState.IDLE:
            self._reduce(BucketFlags.BEFORE_STEP)
        else:
            self.before_use(self.layout.parameters)

    def before_unscale(self) -> None:
        self.before_clipping()
        if local.any_in(self.config.optimizer(), self.config.process_set):
            self.share_overflow()
            self.trust_gradients()

    def trust_gradients(self) -> None:
        if self._record.results is not None:
            self._watch_results()

    def before_other_update(self) -> None:
        """Check the replicas before a hook or a plain optimizer updates the weights."""
        if not self._is_checked:
            self._is_checked = True
            self.reconcile_model()
            if self._other_updates and streams.capture() is None:
                self._drift.run(self.steps + self._other_updates, self._other_updates - 1)
            self._other_updates += 1
            self._record.after_update()

    def note_factors(self, factors: Sequence[float]) -> None:
        self._record.factors += factors

    @contextlib.contextmanager
    def assigning(self, parameter: Tensor, gradient: Tensor) -> Iterator[None]:
        """Follow the program's assignment to `parameter.grad`."""
        record, index = self._record, self.layout.index_of.get(id(parameter))
        record.note_assignment()
        if (
            self.state is ReducerState.REDUCED
            and parameter.grad is None
            and self._must_reduce_again()
        ):
            self._become_idle()
        if index is None or self.is_in_pass:
            yield
        elif self.state is ReducerState.REDUCED:
            with record.results.assigning(index) if record.results else contextlib.nullcontext():
                yield
        else:
            if record.local is None and self.state is ReducerState.IDLE:
                record.note_local(self.layout.parameters, with_checksums=False)
            yield
            if record.local is not None:
                record.guard(gradient)

    def before_step(self, call: StepCall) -> StepCall:
        if (closure := call.closure) is None:
            self._prepare_step()
        # The hook runs twice if `step` calls `super().step()`, but must wrap the closure only once.
        elif not isinstance(closure, ReducingClosure):
            return call.with_closure(ReducingClosure(closure, self._prepare_step, self.config))
        return call

    def after_step(self) -> None:
        self.listeners.on_step(self.config)
        self.steps, self._other_updates, self._is_checked = self.steps + 1, 0, False
        self._become_idle()
        self._record.after_update()
        self._leave_model()
        self._collect_replaced_optimizers()
        if self._rescaler is not None:
            self._rescaler.note_summed()

    def after_scaler_step(self) -> None:
        self._become_idle()

    def zero_grad(self, plain: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self.is_in_pass:
            self._discard_aborted_sync()
        self._become_idle()
        self._collect_replaced_optimizers()
        plain(*args, **kwargs)

    # The following methods make the transitions.

    def _reduce(self, when: BucketFlags) -> bool:
        """Reach the state REDUCED from any other, and return whether that took a reduction."""
        if self.state is ReducerState.REDUCED and self._must_reduce_again():
            self._is_reduced = False
            self.listeners.on_discard()
        was_reduced, is_edited = self.state is ReducerState.REDUCED, False
        if self._record.local is not None:
            self._record.require_linear_use()
            is_edited = self._record.local.is_changed()
            self._record.release_local()
        if self._sync is not None:
            if self._sync.on_copies:
                self.refresh()
        elif not was_reduced:
            if self._rescaler is not None and not self.passes:
                self._rescaler.forget_rewritten()
            if self.state is ReducerState.IDLE and self._record.results is not None:
                self._record.results.writes()  # This finds out whether gradients were assigned.
            self._begin_sync(on_copies=self.config.waits_in_step)
            is_edited = False
        while (sync := self._sync) is not None:
            is_stale = sync.on_copies and (is_edited or sync.layout is not self.layout)
            self._launch_rest(sync, when | BucketFlags.STALE if is_stale else when)
            if BucketFlags.STALE in self._finish_sync(when):
                self._begin_sync(on_copies=False)
        for reference in self._hooks.other_owners:
            if (hooks := reference()) and (owner := hooks.owner()):
                owner.before_use(self.config.parameters())
                owner.make_whole()
        self.deferred_hooks.run_due()
        return not was_reduced

    def _average_edits(self, *, in_step: bool) -> None:
        """Average the gradients again if ranks have written different things into them."""
        if not self._may_be_edited or streams.capture() is not None:
            return
        differ = self._edits.need_averaging(
            self.layout, self._record.results, in_step=in_step, has_skips=self._must_broadcast
        )
        if differ:
            self._record.forget_results()
            self._active_ranks.before_reducing()
            self._edits.average(self.layout, step=self.steps)
        if differ or not in_step:
            self._watch_results()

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
        if self.deferred_hooks.reached:
            flags |= BucketFlags.HOOKED
        if self._record.checksum_of_factors() or self._others_to_reconcile():
            flags |= BucketFlags.NOTES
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
        self._is_reduced, self._is_checked = True, False
        self._record.forget_local()
        self._may_be_edited = BucketFlags.BEFORE_STEP in flags
        if (some_have_joined := BucketFlags.JOINED in flags) or self._pass_weights.missing:
            self._pass_weights.after_reducing(sync.layout.parameters, self.passes)
        self._active_ranks.after_reducing(sync.layout.parameters, some_have_joined=some_have_joined)
        self._tracker.expect_sparse(sync.sparse)
        if BucketFlags.BEFORE_STEP in flags and BucketFlags.IN_STEP in flags:
            # Some ranks skipped backward(). The others may yet clip, so in the step all ranks take
            # the gradients of a rank that reduced before it.
            self._must_broadcast, self._has_skipped = True, when is BucketFlags.IN_STEP
        elif self.layout.ready_order is None and (
            BucketFlags.BEFORE_STEP in flags or sync.on_copies
        ):
            self._ready_order = self.layout, list(sync.ready)
        if self._builds_graph:
            self._builds_graph = False
            second_order.attach(self.config, sync.layout.parameters)
        self.model.reconcile_tables()  # The program may read the weights, as for a decay.
        self._note_reduced()
        if BucketFlags.HOOKED in flags:
            self.deferred_hooks.agree(sync.layout.parameters)
            self.before_other_update()
        if BucketFlags.NOTES in flags:
            self._compare_notes()
        if not (self.steps or self._other_updates) and streams.capture() is None:
            self._drift.probe(self._syncs)
        return flags

    def _others_to_reconcile(self) -> list[DistributedStrategy]:
        is_alone = len(self._registry) < 2
        return [] if is_alone or streams.capture() else self.others_with_new_statistics()

    def _compare_notes(self) -> None:
        """Compare the factors of `local_guard`, and average other models' running statistics."""
        others = self._others_to_reconcile()
        numbers = zlib.crc32(repr([other.config.number for other in others]).encode())
        factors, self._record.factors = self._record.checksum_of_factors(), []
        have_same_factors, have_same_others = self._edits.agree(factors, numbers)
        if not have_same_factors:
            raise MismatchError(f"the gradients of {self.config.title} were {CLIPPED}")
        for other in others if have_same_others else ():
            other.model.average_statistics()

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
        self._reduce(BucketFlags.IN_STEP)
        self._average_edits(in_step=True)
        if self._must_broadcast:
            name = f"step of {self.config.title}"
            self._broadcast_gradients(name, is_source=not self._has_skipped)
            self._watch_results()
        noted, self._ready_order = self._ready_order, None
        if noted is not None and noted[0] is self.layout:
            self._rebuild_buckets(noted[1])
        if not self._is_checked:
            self._is_checked = True
            self.reconcile_model()
        self.check_for_drift()

    def _become_idle(self) -> None:
        self._record.forget_local()
        self.passes, self._is_reduced = 0, False
        self._must_broadcast = self._builds_graph = False
        self._pass_weights.missing, self._record.factors = 0, []
        self._active_ranks.reset()
        self.listeners.on_discard()

    def _leave_model(self) -> None:
        if (model := self.model.module) is not None and _unused.get(model) is self:
            del _unused[model]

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

    # The following methods keep the record of the gradients, and read it.

    @property
    def _is_check_due(self) -> bool:
        """True at the steps of the drift check, which are also those of all costly checks."""
        return is_due(self.steps + self._other_updates)

    def _note_reduced(self) -> None:
        if self._rescaler is not None:
            self._rescaler.note_summed()
        self._watch_results()
        self.listeners.watch(parameter.grad for parameter in self.layout.parameters)

    def _watch_results(self) -> None:
        with_checksums = self._may_be_edited and self._is_check_due
        self._record.note_results(self.layout.parameters, with_checksums=with_checksums)

    def _holds_earlier_result(self) -> bool:
        """Test whether the pass that begins now adds to gradients that have been reduced."""
        if self.listeners.were_zeroed():
            self._record.forget_results()
        return self._is_reduced and self._record.holds_results()

    def _may_be_clipped(self) -> bool:
        """Test for several writes into a reduced gradient, which the next pass would hide."""
        results = self._record.results
        is_edited = results is not None and results.is_changed() and max(results.writes()) > 1
        return is_edited and results is not None and not results.were_cleared()

    def _must_reduce_again(self) -> bool:
        """Test for gradients that were cleared for a new step, in which this rank has run no pass.

        A graph cannot agree on edits at each replay, so it averages edited gradients in any case.
        """
        if self._record.results is None or not self._record.results.is_changed():
            return False
        return streams.capture() is not None or self._record.results.were_cleared()


def _on_gradient(reference: weakref.ref[Reducer], parameter: Tensor) -> None:
    if (reducer := reference()) is not None:
        with _hook_lock:
            reducer.on_gradient(parameter)


def _shapes(metas: Sequence[GradMeta]) -> set[tuple[int, torch.Size]]:
    return {(id(meta.parameter), meta.shape) for meta in metas}


def _identity(metas: Sequence[GradMeta]) -> list[tuple[int, str, torch.device]]:
    return [(id(meta.parameter), meta.signature, meta.device) for meta in metas]
