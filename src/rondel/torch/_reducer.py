"""Decides when an optimizer's gradients are reduced: at the end of `backward()`, or in `step()`."""

import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rondel import _collectives, _numpy, _recipes, _world
from rondel._errors import RondelError
from rondel._process_sets import ProcessSet
from rondel.torch import _autograd
from rondel.torch._flight import Reduction, Slot
from rondel.torch._hooks import Hooks
from rondel.torch._layout import Layout
from rondel.torch._round import News, Round
from rondel.torch._sums import Sums
from rondel.torch.compression import _wire_of
from rondel.torch.functions import _broadcast_tensors


class _Pass:
    """A backward pass, and the reducers that it has reached."""

    current: "_Pass | None" = None

    def __init__(self) -> None:
        self.reducers: list[weakref.ref[Reducer]] = []
        self.running = _autograd.BackwardPass(partial(_end_pass, self.reducers)).running


def _end_pass(references: "list[weakref.ref[Reducer]]") -> None:
    reducers = [reducer for reference in references if (reducer := reference()) is not None]
    # On another rank, the pass may have reached a part of the model that it did not reach here.
    fellows = {fellow for reducer in reducers if not reducer.paused for fellow in reducer.fellows}
    for fellow in fellows.difference(reducers):
        fellow.count_pass()
        reducers.append(fellow)
    # Ranks may reach optimizers in different orders, so all buckets leave before any is awaited.
    reducers.sort(key=lambda reducer: reducer.number)
    for reducer in reducers:
        reducer.launch_rest(News.EARLY)
    errors = []
    for reducer in reducers:
        try:
            reducer.end_pass()
        except RondelError as error:  # the others must still give their gradients back
            errors.append(error)
    if errors:
        raise errors[0]


# Autograd runs the hooks of the CPU's parameters and of the GPU's on different threads.
_hook_lock = threading.RLock()


def _on_gradient(reference: "weakref.ref[Reducer]", parameter: Tensor) -> None:
    if (reducer := reference()) is not None:
        with _hook_lock:
            reducer.on_gradient(parameter)


def _flush(reference: "weakref.ref[Reducer]") -> None:
    if (reducer := reference()) is not None:
        reducer.reduce_if_local()


_by_model: "weakref.WeakValueDictionary[int, weakref.WeakSet[Reducer]]"
_by_model = weakref.WeakValueDictionary()


class Reducer:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        names: Mapping[int, str],
        reduction: Reduction,
        passes_per_step: int,
        bucket_bytes: int | None,
        process_set: ProcessSet,
    ) -> None:
        self.number = next(_world.current().optimizer_ids)
        self.passes_per_step = passes_per_step
        self.paused = 0
        """How many `no_sync()` blocks are open."""
        self.early_buckets = 0
        self._title = f"optimizer {self.number}"
        self._optimizer = weakref.ref(optimizer)
        self._names = names
        self.reduction = reduction
        self._is_lossy = _wire_of(reduction.compression) is None
        self._bucket_bytes = bucket_bytes
        self._process_set = process_set

        self._hooks = Hooks(
            partial(_on_gradient, weakref.ref(self)), partial(_flush, weakref.ref(self))
        )
        self.fellows: weakref.WeakSet[Reducer] = weakref.WeakSet()
        """The reducers of its model. A pass that reaches one is a pass for all."""
        self._model: Sequence[Tensor] = ()
        self._fingerprint: object = None
        self.layout = Layout(self._title, [], reduction, bucket_bytes)
        self._sums: Sums | None = None

        self._pass: _Pass | None = None
        self._round: Round | None = None
        self._steps = self._passes = 0
        self._reduced = False
        """Since the last step or gradient."""
        self._local: list[tuple[weakref.ref[Tensor], int]] | None = None
        """After a pass that was not reduced: its gradients, and their versions."""
        self._results: list[weakref.ref[Tensor] | None] = []
        """By slot, the gradients that were last reduced."""
        self._seen: tuple[Layout, list[int]] | None = None
        self._must_adopt = False
        self.refresh()

    def cover(self, model: torch.nn.Module) -> None:
        """Also reduces the model's gradients that no optimizer has, since clipping reads them."""
        self._model = list(model.parameters())
        if self._model:
            # Each member holds this parameter, so its id stays taken while the set lives.
            self.fellows = _by_model.setdefault(id(self._model[0]), self.fellows)
            self.fellows.add(self)
        self.refresh()

    def on_gradient(self, parameter: Tensor) -> None:
        if self._pass is None or not self._pass.running():
            self._begin_pass()
        if self._round is not None:
            index = self._round.layout.index_of.get(id(parameter))
            if index is not None:
                self._round.arrive(index)

    def launch_rest(self, news: News) -> None:
        if self._round is not None:
            self._round.launch_rest(news)

    def end_pass(self) -> None:
        self._pass = None
        if self._round is not None:
            self._finish_round()
        elif not self._reduced:
            self._local = [
                (weakref.ref(g), _autograd.version(g)) for g in self._gradients() if g is not None
            ]

    def synchronize(self, news: News = News.EARLY) -> None:
        """Reduces whatever is not reduced yet."""
        if self._round is None and (not self._reduced or self._gradients_were_replaced()):
            self._warn_if_altered()
            if self._sums is not None and not self._passes:
                self._sums.forget_rewritten()
            self._begin_round()
        if self._round is not None:
            self._round.launch_rest(news)
            self._finish_round(news)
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

    def after_step(self) -> None:
        self._steps += 1
        self.start_over()
        if self._sums is not None:
            self._sums.mark()

    def start_over(self) -> None:
        """The gradients have been used, or cleared."""
        self._passes, self._reduced, self._local = 0, False, None

    def before_zero_grad(self) -> None:
        if self._round is not None and not (self._pass and self._pass.running()):
            self._discard_round()
        self.start_over()

    def close(self) -> None:
        self._hooks.watch([])
        self.fellows.discard(self)
        self._sums = None

    def _begin_pass(self) -> None:
        if self._is_lossy and self._reduced and any(self._still_reduced()):
            raise RuntimeError(
                f"a further backward pass would compress the gradients of {self._title} again, "
                "after they have been reduced. Set backward_passes_per_step, or wrap all passes "
                "of a step but the last in optimizer.no_sync()."
            )
        if _Pass.current is None or not _Pass.current.running():
            _Pass.current = _Pass()
        self._pass = _Pass.current
        self._pass.reducers.append(weakref.ref(self))
        self.count_pass()

    def count_pass(self) -> None:
        """Starts a round, if this pass is one that reduces."""
        if self._round is not None:
            self._discard_round()
        self._passes += 1
        self._reduced = False
        if not self.paused and self._passes >= self.passes_per_step:
            self._begin_round()
        else:
            self.refresh()

    def _begin_round(self) -> None:
        if self._sums is not None:
            self._sums.share_all()
        self.refresh()
        if self.layout.buckets:
            self._round = Round(self._process_set, self._title, self.layout, self._steps)

    def _discard_round(self) -> None:
        abandoned, self._round = self._round, None
        assert abandoned is not None
        abandoned.discard()

    def _finish_round(self, own: News = News.EARLY) -> None:
        done, self._round = self._round, None
        assert done is not None
        news = done.finish()
        self._reduced, self._local = True, None
        self.early_buckets = done.early_buckets
        if News.EARLY in news and News.IN_STEP in news:
            self._must_adopt = True
            if own is News.IN_STEP:
                self._adopt(has_reduced=False)
        elif News.EARLY in news and not self.layout.follows_backward:
            self._seen = self.layout, list(done.seen)  # for the step, which every rank reaches
        if self._sums is not None:
            self._sums.mark()
        else:
            self._results = [None if g is None else weakref.ref(g) for g in self._gradients()]

    def _gradients(self) -> list[Tensor | None]:
        return [slot.parameter.grad for slot in self.layout.slots]

    def _still_reduced(self) -> list[bool]:
        """For each gradient that there is, whether it is the tensor that was last reduced."""
        return [
            result is not None and result() is gradient
            for gradient, result in zip(self._gradients(), self._results, strict=False)
            if gradient is not None
        ]

    def _gradients_were_replaced(self) -> bool:
        """New tensors may be this rank's own. If they are not, averaging again does no harm."""
        return not (self._must_adopt or self._is_lossy or all(self._still_reduced()))

    def _follow_backward(self, seen: list[int]) -> None:
        """Lays the buckets out again, in the order that the first rank saw."""
        slots = self.layout.slots
        order = np.array(seen + [-1] * (len(slots) - len(seen)), np.int32)
        name, first = f"bucket order of {self._title}", self._process_set.ranks[0]
        _collectives.broadcast(_numpy.LIBRARY, order, first, name, self._process_set, True, True)
        seen = order[order >= 0].tolist()
        self.layout = Layout(self._title, slots, self.reduction, self._bucket_bytes, seen)

    def _adopt(self, has_reduced: bool) -> None:
        """Some ranks reduced in `backward()`, and may have clipped since; others only in `step()`.

        All take the gradients of the first rank of the former kind.
        """
        self._must_adopt = False
        name, members = f"step of {self._title}", self._process_set
        slots = self.layout.slots
        own = np.array([[has_reduced, *(slot.parameter.grad is not None for slot in slots)]])
        everyone = _collectives.allgather(_numpy.LIBRARY, own, name, members, True)
        first = int(everyone[:, 0].argmax())
        named = []
        for slot, has in zip(slots, everyone[first, 1:], strict=True):
            if not has:
                slot.parameter.grad = None
                continue
            if slot.parameter.grad is None:
                slot.parameter.grad = slot.copy_of(None)
            named.append((slot.name, slot.parameter.grad))
        _broadcast_tensors(name, named, members.ranks[first], members)
        self._results = []

    def _warn_if_altered(self) -> None:
        left = [(reference(), version) for reference, version in self._local or ()]
        if any(g is not None and _autograd.version(g) != version for g, version in left):
            warnings.warn(
                "Rondel: gradients were changed, perhaps by clipping, before they were averaged, "
                "so the result differs from one process's. Call optimizer.synchronize() first.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _parameters(self) -> list[Tensor]:
        optimizer = self._optimizer()
        return [p for group in optimizer.param_groups for p in group["params"]] if optimizer else []

    def refresh(self) -> None:
        """Follows parameters that were added, frozen, thawed, cast or moved."""
        own = self._parameters()
        ids = set(map(id, own))
        spare = [p for p in self._model if id(p) not in ids]
        parameters = own + spare
        marks = len(own), [(id(p), p.requires_grad, p.data_ptr()) for p in parameters]
        if (marks, self._hooks.changes) == self._fingerprint and not self._hooks.shares():
            return
        self._hooks.watch(own, spare)
        self._fingerprint = marks, self._hooks.changes
        # A parameter that was frozen after a local pass still has that gradient to reduce.
        kept = self.layout.index_of if self._local is not None else {}
        slots = [
            Slot(self._names.get(id(p), f"parameter {index}"), p)
            for index, p in enumerate({id(p): p for p in parameters}.values())
            if self._hooks.owns(p) and (p.requires_grad or id(p) in kept)
        ]
        if any(not slot.parameter.requires_grad for slot in slots):
            self._fingerprint = None
        if _identity(slots) != _identity(self.layout.slots):
            self._results = []
            self.layout = Layout(self._title, slots, self.reduction, self._bucket_bytes)
            if self.reduction.op == _recipes.Sum:
                if self._sums is not None:
                    self._sums.share_all()
                trainable = [slot.parameter for slot in slots if slot.parameter.requires_grad]
                self._sums = Sums(trainable, self._process_set.size())


def _identity(slots: Sequence[Slot]) -> list[tuple[int, str, torch.device]]:
    return [(id(slot.parameter), slot.entry, slot.device) for slot in slots]
