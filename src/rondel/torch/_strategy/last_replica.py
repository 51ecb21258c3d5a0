"""Keeps an optimizer's replica at hand for the comparison before a commit, and at the job's end.

The end of training is not the end of the program, in which one rank may well load other weights
to evaluate them. So the checksums are taken early if the optimizer is closed or dropped, or if its
model is about to load a state dict.
"""

import functools
import gc
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from rondel._runtime import world
from rondel._runtime.process_sets import ranks_of
from rondel._runtime.replicas import Fingerprint
from rondel.torch._comm import streams
from rondel.torch._strategy import checksums
from rondel.torch._strategy.config import Config
from rondel.torch._strategy.model import Model

_is_collecting = False


class LastReplica:
    """A `Replica` for `rondel._runtime.replicas`. It outlives its optimizer."""

    def __init__(self, config: Config, model: Model, strategy: object) -> None:
        _install()
        self.title = config.title
        self.names: Sequence[str] = []
        self.may_differ = False
        self._key = world.current().number, tuple(ranks_of(config.process_set)), config.number
        self._tensors: Sequence[Tensor] = ()
        self._model: Model | None = model
        self._module: weakref.ref[nn.Module] | None = None
        self._latest: Fingerprint | None = None
        self._signs_only: set[int] = set()
        self._early: Fingerprint | None = None
        weakref.finalize(strategy, self.close).atexit = False

    def follow(self, named: Sequence[tuple[str, Tensor]], signs_only: Sequence[Tensor]) -> None:
        """Name the replica's tensors. Evaluation may shrink those in `signs_only` on one rank."""
        self.names, self._tensors = [name for name, _ in named], [tensor for _, tensor in named]
        self._signs_only = set(map(id, signs_only))
        # An earlier optimizer of these weights may be collected while this one changes them.
        own, replicas = set(map(id, self._tensors)), world.current().replicas
        for key, other in list(replicas.items()):
            if isinstance(other, LastReplica) and not own.isdisjoint(map(id, other._tensors)):
                del replicas[key]
        replicas[self._key] = self

    def note_step(self) -> None:
        self._early = None
        world.current().replicas[self._key] = self

    def forget(self) -> None:
        """Leave the replica out until its next step, since its drift has been reported."""
        world.current().replicas.pop(self._key, None)

    def before_load(self, loaded: set[int]) -> None:
        if self._early is None and not loaded.isdisjoint(map(id, self._tensors)):
            self._early = self._take(self._tensors)

    def close(self) -> None:
        if self._model is None:
            return
        # The garbage collector runs at another moment on each rank, so a model that lives on is
        # compared at the end too.
        if _is_collecting and (module := self._model.module) is not None:
            self._module = weakref.ref(module)
        self._latest = self._take(self._tensors)
        self._model, self._tensors = None, ()

    def fingerprints(self, *, at_end: bool) -> list[Fingerprint]:
        latest = self._latest if self._model is None else self._take(self._tensors)
        if self._module is not None and (module := self._module()) is not None:
            named = dict(module.named_parameters())
            if named.keys() >= set(self.names):
                latest = self._take([named[name] for name in self.names])
        early = self._early or self._latest if at_end or self._model is None else None
        return [early or latest, latest] if latest else []

    def _take(self, tensors: Sequence[Tensor]) -> Fingerprint | None:
        is_forked = world.forked is not None
        if self.may_differ or is_forked or not tensors or streams.capture() is not None:
            return None
        signs = self._signs_only
        return checksums.fingerprint([t.signbit() if id(t) in signs else t for t in tensors])


def _on_collection(phase: str, _: object) -> None:
    global _is_collecting
    _is_collecting = phase == "start"


@functools.cache
def _install() -> None:
    gc.callbacks.append(_on_collection)

    @functools.wraps(plain := nn.Module.load_state_dict)
    def load_state_dict(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if world.active is not None and world.active.replicas:
            loaded = set(map(id, module.parameters()))
            for replica in list(world.active.replicas.values()):
                if isinstance(replica, LastReplica):
                    replica.before_load(loaded)
        return plain(module, *args, **kwargs)

    nn.Module.load_state_dict = load_state_dict  # type: ignore[method-assign, assignment]
