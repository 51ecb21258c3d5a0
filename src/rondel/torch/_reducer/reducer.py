"""Decides when an optimizer's gradients are reduced: at the end of `backward()`, or in `step()`."""

import gc
import itertools
import sys
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from rondel import _collectives
from rondel._arrays import numpy_adapter
from rondel._collectives import specs
from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet, ranks_of
from rondel.torch import _internals
from rondel.torch._comm import streams
from rondel.torch._reducer.active_ranks import Attendance
from rondel.torch._reducer.allreduce import News, Reduction, Slot
from rondel.torch._reducer.backward import Pass
from rondel.torch._reducer.broadcast_gradients import adopt
from rondel.torch._reducer.grad_sync import Round
from rondel.torch._reducer.hooks import Hooks, Listener
from rondel.torch._reducer.layout import Layout
from rondel.torch._reducer.parameter_tracker import Census
from rondel.torch._reducer.sum_rescale import Sums
from rondel.torch._sharding.state import Loads
from rondel.torch._strategy import drift
from rondel.torch._strategy.base import Trainer
from rondel.torch._strategy.listeners import Followers
from rondel.torch._training.noise_monitor import Gauge, GradientMonitor

# Autograd runs the hooks of the CPU's parameters and of the GPU's on different threads.
_hook_lock = threading.RLock()
_NOT_AN_AVERAGE = (
    "only an average stays right if a step reduces what a replay has reduced already. Use "
    "op=Average."
)


def _on_gradient(reference: "weakref.ref[Reducer]", parameter: Tensor) -> None:
    if (reducer := reference()) is not None:
        with _hook_lock:
            reducer.on_gradient(parameter)


def _flush(reference: "weakref.ref[Reducer]") -> None:
    if (reducer := reference()) is not None:
        reducer.reduce_if_local()


_by_model: "weakref.WeakValueDictionary[int, weakref.WeakSet[Reducer]]"
_by_model = weakref.WeakValueDictionary()


class Reducer(Trainer):
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        names: Mapping[int, str],
        reduction: Reduction,
        passes_per_step: int,
        bucket_bytes: int | None,
        groups: Mapping[int, int] | int | None,
        process_set: ProcessSet,
        monitor: GradientMonitor | None,
    ) -> None:
        super().__init__(optimizer, names, process_set)
        self.passes_per_step = passes_per_step
        self.paused = 0
        """How many `no_sync()` blocks are open."""
        self.early_buckets = 0
        self.reduction, self._reduces_once = reduction, reduction.reduces_once
        self._gauge = None if monitor is None else Gauge(monitor, self.title, process_set)
        self.followers = Followers(filter(None, (reduction.feedback, self._gauge)))
        settings = world.current().settings
        self._waits_in_step = settings.wait == "step"
        self._bucket_bytes = bucket_bytes or settings.bucket_bytes
        self._groups = groups
        self.listener = Listener(partial(_on_gradient, weakref.ref(self)))
        self._hooks = Hooks(self.listener.hear, partial(_flush, weakref.ref(self)))
        self._census = Census(self._hooks, names)
        if isinstance(optimizer, torch.optim.SparseAdam):
            self._census.expect_sparse(self.parameters())
        self.fellows: weakref.WeakSet[Reducer] = weakref.WeakSet()
        """The reducers of its model. A pass that reaches one is a pass for all."""
        self._model: list[Tensor] = []
        self.layout = Layout(self.title, [], reduction, bucket_bytes)
        self._sums: Sums | None = None
        self.loads = Loads()
        """Those of a sharded optimizer, whose ranks hear of them with the gradients."""

        self._pass: Pass | None = None
        self._round: Round | None = None
        self._passes = self._rounds = 0
        self._reduced = False
        """Since the last step or gradient."""
        self._local: list[_internals.Stamp] | None = None
        """After a pass that was not reduced: its gradients."""
        self._results: list[weakref.ref[Tensor] | None] = []
        """By slot, the gradients that were last reduced."""
        self._seen: tuple[Layout, list[int]] | None = None
        self._must_adopt = self._has_unsent = self._has_rivals = False
        self._attendance = Attendance(self.title, process_set)
        self.refresh()

    def cover(self, model: torch.nn.Module) -> None:
        """Also reduces the model's gradients that no optimizer has, since clipping reads them."""
        self._model = list(model.parameters())
        if self._model:
            # Each member holds this parameter, so its id stays taken while the set lives.
            self.fellows = _by_model.setdefault(id(self._model[0]), self.fellows)
            self.fellows.add(self)
            self._has_rivals = len(self.fellows) > 1
        tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        self._census.expect_sparse(table.weight for table in tables if table.sparse)
        self.refresh()

    def on_gradient(self, parameter: Tensor) -> None:
        if self._pass is None or not self._pass.running():
            self._begin_pass()
        if (current := self._round) is None:
            self.listener.only_note(sys.maxsize)
        else:
            count = current.arrive(parameter)
            self.listener.only_note(count, current.noted.append, current.writers, current.stream)

    def launch_after_pass(self) -> None:
        if self._round is not None and self._round.on_copies:
            self._round.launch_all_but_last()
        elif self._round is not None:
            self._launch_rest(self._round, News.EARLY)

    def _launch_rest(self, current: Round, news: News) -> None:
        news = news | News.LOADED if self.loads.own else news
        current.launch_rest(news, drift.mark_of_rates(self._optimizer()))

    def end_pass(self) -> None:
        self._pass = None
        if self._round is not None and not self._round.on_copies:
            self._finish_round()
        elif not self._reduced:
            self._local = [_internals.Stamp(g) for g in self._gradients() if g is not None]

    def synchronize(self, news: News = News.EARLY) -> None:
        """Reduces whatever is not reduced yet."""
        if self._round is None and (not self._reduced or self._gradients_were_replaced()):
            self._warn_if_altered()
            if self._sums is not None and not self._passes:
                self._sums.forget_rewritten()
            self._begin_round(self._waits_in_step)
        elif self._round is not None and self._round.on_copies:
            self._warn_if_altered()
            self.refresh()
        while self._round is not None:
            is_stale = self._round.on_copies and self._round.layout is not self.layout
            self._launch_rest(self._round, news | News.STALE if is_stale else news)
            if News.STALE in self._finish_round(news):
                self._begin_round(on_copies=False)
        for owner in self._hooks.others():
            owner.flush()

    def reduce_if_local(self) -> None:
        if self._local is not None:
            self.synchronize()

    def before_step(self) -> None:
        self.synchronize(News.IN_STEP)
        if self._must_adopt:
            self._adopt(has_reduced=True)
        seen, self._seen = self._seen, None
        if seen is not None and seen[0] is self.layout:
            self._follow_backward(seen[1])
        self.check_for_drift(self._model)

    def after_step(self) -> None:
        self.followers.settle(self._optimizer(), self.scaler() if self.scaler else None)
        self.steps += 1
        self.start_over()
        self._settle_owners()
        if self._sums is not None:
            self._sums.mark()

    def start_over(self) -> None:
        """The gradients have been used, or cleared."""
        self._passes, self._reduced, self._local = 0, False, None
        self._attendance.start_over()
        self.followers.drop()

    def before_zero_grad(self) -> None:
        if not (self._pass and self._pass.running()):
            self._discard_round()
        self.start_over()
        self._settle_owners()
        if _internals.hooks_may_be_lost():
            self.refresh()

    def _settle_owners(self) -> None:
        """An optimizer that this one replaces must not live on longer on some ranks."""
        if self._has_rivals:
            gc.collect()
            for fellow in [self, *self.fellows]:
                fellow._has_rivals = False

    def before_join(self) -> None:
        """What this rank has accumulated goes into the others' next reduction."""
        if self._round is None and self._passes and not self._reduced:
            self._begin_round(self._waits_in_step)
        if self._round is not None:
            self._round.launch_rest(News.JOINED)

    def after_join(self) -> None:
        self._attendance.start_over(all_are_back=True)
        done, self._round, self._has_unsent = self._round, None, False
        if done is None:
            return
        if News.STALE in done.finish(with_late=False):
            self._has_unsent = self._local is not None
            return
        self._rounds += 1
        self._local, self._has_unsent = None, done.has_unsent
        if self._sums is not None:
            self._sums.mark(dense_only=done.has_unsent)

    def progress(self) -> tuple[int, ...]:
        return self.steps, self._rounds, self._reduced, self._passes

    def catch_up(self, source: int, has_stepped: bool) -> None:
        super().catch_up(source, has_stepped)
        assert self.tally is not None
        is_weighted = self.tally.samples is not None
        if has_stepped:
            self.tally.reset()
        if (self._has_unsent or (is_weighted and self._passes)) and world.rank() != source:
            warnings.warn(
                f"Rondel: rank {world.rank()} called join() in the middle of a step of "
                f"{self.title}, and some of its gradients are lost or, with weighted_loss, "
                "have the wrong weight. Let each rank end on a whole step.",
                RuntimeWarning,
                stacklevel=1,
            )
        parameters = self.in_order([*self.parameters(), *self._model])
        own = (
            [id(p) in self._census.sparse for p in parameters],
            self._rounds,
            self._passes,
            self._reduced,
        )
        sparse, self._rounds, self._passes, self._reduced = self.from_rank(source, own)
        self._census.expect_sparse(itertools.compress(parameters, sparse))
        self.refresh()
        slots = self.layout.slots
        own_order = self.layout.seen, self._seen and self._seen[0] is self.layout
        seen, will_follow = self.from_rank(source, own_order)
        self._lay_out(slots, seen)
        self._seen = (self.layout, self._seen[1] if self._seen else []) if will_follow else None
        if self._gauge is not None:
            monitor = self._gauge.monitor
            monitor.load_state_dict(self.from_rank(source, monitor.state_dict()))
        offers = world.rank() == source
        adopt(f"gradients of {self.title} after join", slots, offers, self.process_set)
        self._local, self._must_adopt = None, False
        self._note_reduced()

    def close(self) -> None:
        super().close()
        self._hooks.watch([])
        self.fellows.discard(self)
        self._sums = None

    def _forget_zeroed(self) -> None:
        if self.followers.were_zeroed():
            self._results = []

    def _begin_pass(self) -> None:
        self._forget_zeroed()
        if self._reduces_once and self._reduced and any(self._still_reduced()):
            raise RuntimeError(
                f"a further backward pass would reduce the gradients of {self.title} again, "
                "which its compression or op does not allow. Set backward_passes_per_step, or "
                "wrap all passes of a step but the last in optimizer.no_sync()."
            )
        self._pass = Pass.reaching(self)
        self.count_pass()

    def count_pass(self) -> None:
        """Starts a round, if this pass is one that reduces."""
        self._discard_round()
        self._forget_zeroed()
        if self._reduced and any(self._still_reduced()):
            self._attendance.note_further_pass()
        elif self._reduced:
            self.followers.drop()
        if self._local and all(stamp.is_gone() for stamp in self._local):
            self._passes = 0  # the model's zero_grad() has cleared those passes
            self.followers.drop()
        self._passes += 1
        self._reduced = False
        if self._sums is not None:
            streams.refuse_capture(f"a backward pass of {self.title}", _NOT_AN_AVERAGE)
        if self._round is None and not self.paused and self._passes >= self.passes_per_step:
            self._begin_round(self._waits_in_step)
        else:
            self.refresh()

    def _begin_round(self, on_copies: bool) -> None:
        if self._sums is not None:
            self._sums.share_all()
        self._attendance.before_reducing()
        self.refresh()
        if streams.capture() is not None:
            if obstacle := self._obstacle_to_capture():
                streams.refuse_capture(f"the reduction of {self.title}", obstacle)
            on_copies = False  # a graph cannot end with buckets in flight
        if self.layout.buckets:
            self._round = self._new_round(on_copies)

    def _obstacle_to_capture(self) -> str:
        """What would need the host at each step. A replay runs no Python."""
        if self.reduction.op != specs.Average:
            return _NOT_AN_AVERAGE
        if self.reduction.feedback is not None or self.reduction.wire is None:
            return (
                "its compression keeps state or runs code on the host at each step. Use "
                "Compression.fp16, Compression.bf16 or none."
            )
        if self._gauge is not None:
            return "its monitor counts steps on the host. Leave monitor= out."
        for slot in self.layout.slots:
            if slot.gpu is None:
                return f"{slot.name} is on the CPU. Put the whole model on the GPU."
            if slot.is_sparse:
                return f"{slot.name} has a sparse gradient, whose size changes. Make it dense."
        return ""

    def _new_round(self, on_copies: bool) -> Round:
        return Round(self.process_set, self.title, self.layout, self.steps, on_copies, self._gauge)

    def _discard_round(self) -> None:
        """One on copies stays, since other ranks may not begin theirs until the step."""
        if self._round is not None and not self._round.on_copies:
            abandoned, self._round = self._round, None
            abandoned.discard()
            self._rounds += 1
            self._census.expect_sparse(slot.parameter for slot in abandoned.sparse)

    def _finish_round(self, own: News = News.EARLY) -> News:
        done, self._round = self._round, None
        assert done is not None
        news = done.finish()
        if News.STALE in news:
            return news
        self._rounds += 1
        self._reduced, self._local = True, None
        self.early_buckets = done.early_buckets
        self.loads.anywhere = News.LOADED in news
        self._drift.note_marks(done.marks)
        self._attendance.after_reducing(News.JOINED in news, done.layout.parameters)
        self._census.expect_sparse(slot.parameter for slot in done.sparse)
        if News.EARLY in news and News.IN_STEP in news:
            self._must_adopt = True
            if own is News.IN_STEP:
                self._adopt(has_reduced=False)
        elif self.layout.seen is None and (News.EARLY in news or done.on_copies):
            self._seen = self.layout, list(done.seen)  # for the step, which every rank reaches
        self._note_reduced()
        return news

    def _note_reduced(self) -> None:
        if self._sums is not None:
            self._sums.mark()
        self._results = [None if g is None else weakref.ref(g) for g in self._gradients()]
        self.followers.watch(self._gradients())

    def _gradients(self) -> list[Tensor | None]:
        return [parameter.grad for parameter in self.layout.parameters]

    def _still_reduced(self) -> list[bool]:
        """For each gradient that there is, whether it is the tensor that was last reduced."""
        return [
            result is not None and result() is gradient
            for gradient, result in zip(self._gradients(), self._results, strict=False)
            if gradient is not None
        ]

    def _gradients_were_replaced(self) -> bool:
        """New tensors may be this rank's own. If they are not, averaging again does no harm."""
        kept = self._still_reduced()
        if not kept:
            return any(self._results)  # the model's zero_grad() has cleared them
        averages = self._sums is None and not self._reduces_once
        return averages and not self._must_adopt and not all(kept)

    def _follow_backward(self, seen: list[int]) -> None:
        """Lays the buckets out again, in the order that the ranks saw on average."""
        count = len(self.layout.slots)
        places = np.arange(2 * count, count, -1)  # those not reached go last, and in reverse
        places[seen] = range(len(seen))
        name = f"first step() of {self.title}"
        _collectives.allreduce(
            numpy_adapter.ADAPTER,
            places,
            name=name,
            op=specs.Sum,
            process_set=self.process_set,
            algorithm="auto",
            in_place=True,
        )
        self._lay_out(self.layout.slots, places.argsort(kind="stable").tolist())

    def _lay_out(self, slots: Sequence[Slot], seen: Sequence[int] | None = None) -> None:
        options = self._bucket_bytes, self._groups, seen
        self.layout = Layout(self.title, slots, self.reduction, *options)

    def _adopt(self, has_reduced: bool) -> None:
        """Some ranks reduced in `backward()`, and may have clipped since; others only in `step()`.

        All take the gradients of the first rank of the former kind.
        """
        self._must_adopt = False
        adopt(f"step of {self.title}", self.layout.slots, has_reduced, self.process_set)
        self._results = []

    def _warn_if_altered(self) -> None:
        if any(stamp.is_changed() for stamp in self._local or ()):
            warnings.warn(
                "Rondel: gradients were changed, perhaps by clipping, before they were averaged, "
                "so the result differs from one process's. Call optimizer.synchronize() first.",
                RuntimeWarning,
                stacklevel=1,
            )

    def refresh(self) -> None:
        """Follows parameters that were added, frozen, thawed, cast or moved."""
        # A parameter that was frozen after a local pass still has that gradient to reduce.
        kept = self.layout.index_of if self._local is not None else {}
        slots = self._census.take(self.parameters(), self._model, kept)
        if slots is not None and _identity(slots) != _identity(self.layout.slots):
            self._results = []
            self._lay_out(slots)
            if self.reduction.op == specs.Sum:
                if self._sums is not None:
                    self._sums.share_all()
                trainable = [slot.parameter for slot in slots if slot.parameter.requires_grad]
                self._sums = Sums(trainable, len(ranks_of(self.process_set)))


def _identity(slots: Sequence[Slot]) -> list[tuple[int, str, torch.device]]:
    return [(id(slot.parameter), slot.entry, slot.device) for slot in slots]
