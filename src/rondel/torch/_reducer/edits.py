"""Handles what the program writes into gradients between their reduction and the step.

A write that is the same on every rank, such as clipping, needs nothing more. If the gradients
differ afterwards, each rank has added or assigned something of its own, so they are averaged again.
A second write into such a gradient may have clipped it by this rank's own norm, which is refused.
"""

import weakref

import numpy as np
import torch

from rondel._collectives.labels import Label
from rondel._collectives.specs import Average, Max
from rondel._errors import MismatchError
from rondel._training import drift
from rondel.torch._reducer.comm import BucketComm
from rondel.torch._reducer.grad_sync import GradSync
from rondel.torch._reducer.gradient_watch import GradientWatch
from rondel.torch._reducer.layout import BucketLayout
from rondel.torch._reducer.sharded_grad import ShardedGrad
from rondel.torch._strategy import checksums
from rondel.torch._strategy.config import Config
from rondel.torch._strategy.listeners import BucketFlags, StepListeners

_LARGEST = 2**62
_REMEDY = (
    "Every rank must call step() after a backward pass, and must call synchronize() or clear its "
    "gradients in between only if all do. If a rank has run out of data, let all call join()."
)


class Edits:
    def __init__(self, config: Config, make_whole: weakref.WeakMethod) -> None:
        self._config, self._make_whole = config, make_whole
        text = f"step of {config.title}, after its gradients were averaged"
        self._label = Label(text, role="step", optimizer=config.number, remedy=_REMEDY)

    def need_averaging(
        self, layout: BucketLayout, watch: GradientWatch | None, *, in_step: bool, has_skips: bool
    ) -> bool:
        """Agree with the other ranks on whether the gradients differ now.

        `has_skips` says that some rank has skipped `backward()`, and has no gradients yet.
        """
        is_changed = watch is not None and watch.is_changed()
        some_are_early = True
        # A rank that is in its step answers those that ask before theirs, until all are there.
        while some_are_early:
            own = np.array([is_changed, in_step, not in_step], np.uint8)
            are_changed, some_step, some_are_early = map(bool, self._most(own))
            if are_changed and has_skips:
                raise self._refusal(
                    "some ranks changed gradients by hand, while others skipped backward()",
                    "Call optimizer.synchronize() on every rank, before the change.",
                )
            if are_changed and (found := self._first_difference(layout, watch)) is not None:
                self._require_linear(*found, is_split=some_step and some_are_early)
                return True
            some_are_early = some_are_early and in_step
        return False

    def average(self, layout: BucketLayout, *, step: int) -> None:
        """Average all gradients again. A compressor has had them once, so they travel plainly."""
        sync = GradSync(self._config, BucketComm(), StepListeners(), layout, step=step)
        sync.launch_rest(BucketFlags.IN_STEP)
        sync.finish()

    def agree(self, *values: int) -> list[bool]:
        """Say for each value, which is 0 or more, whether all ranks have the same."""
        most = self._most(np.array([[value, _LARGEST - value] for value in values]).flatten())
        return [a + b == _LARGEST for a, b in zip(most[::2], most[1::2], strict=True)]

    def _most(self, values: np.ndarray) -> list[int]:
        return self._config.allreduce_(values, self._label, Max).tolist()

    def _first_difference(
        self, layout: BucketLayout, watch: GradientWatch | None
    ) -> tuple[str, int] | None:
        """Among the gradients that differ, name the one with most writes, and count those."""
        counts = self._most(
            np.array(watch.writes() if watch else [0] * len(layout.metas), np.int32)
        )
        if make_whole := self._make_whole():
            make_whole()
        written = [index for index, count in enumerate(counts) if count]
        gradients = [layout.parameters[index].grad for index in written]
        whole = [g for g in gradients if g is not None and not isinstance(g, ShardedGrad)]
        sums = iter(checksums.on_host(whole))
        own = torch.tensor(
            [
                -1
                if g is None
                else g.shard.edits
                if isinstance(g, ShardedGrad)
                else next(sums) >> 1
                for g in gradients
            ],
            device="cpu",
        )
        reduced = self._most(drift.with_complements(own, torch.stack).numpy())
        differing = [written[i] for i in drift.differ(np.array(reduced))]
        index = max(differing, key=counts.__getitem__, default=None)
        return None if index is None else (layout.metas[index].name, counts[index])

    def _require_linear(self, name: str, writes: int, *, is_split: bool) -> None:
        differs = f"the gradient of {name} differs between ranks"
        if self._config.shard == 2:
            raise self._refusal(
                f"{differs}, since they have changed it in different ways",
                "With shard=2 it cannot be averaged again. Make the change a part of the loss.",
            )
        if self._config.op != Average:
            raise self._refusal(
                f"{differs}, since it was changed after its reduction",
                "Only op=Average can reduce it again. Make the change a part of the loss.",
            )
        if is_split:
            raise self._refusal(
                f"{differs}, since only some of them changed it before they clipped or unscaled it",
                "Call optimizer.synchronize() on every rank, after the change.",
            )
        if writes > 1:
            raise self._refusal(
                f"{differs}, and was changed more than once, so it may have been clipped by one "
                "rank's own values",
                "Call optimizer.synchronize() after each change that depends on this rank's data. "
                "If the norm covers parameters that the optimizer lacks, use distribute(), or pass "
                "them to mark_local().",
            )

    def _refusal(self, cause: str, remedy: str) -> MismatchError:
        return MismatchError(f"in a step of {self._config.title}, {cause}. {remedy}")
