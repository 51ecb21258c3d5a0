"""Elastic training with `fit`: a state for a model, and callbacks that keep and commit it."""

from typing import Any

from rondel import _checks
from rondel._elastic.run import run
from rondel._functional.variables_state import VariablesState
from rondel.keras import _internals, _seeds
from rondel.keras._attachment import attachment_of, state_variables
from rondel.keras._backend import COLLECTIVES, keras
from rondel.keras.callbacks import Logs

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]


class KerasState(VariablesState):
    """A built model's weights, random state and optimizers, and any further keywords."""

    _collectives = COLLECTIVES

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        if not model.built:
            raise ValueError("KerasState needs a built model: call model.build(input_shape) first")
        self.model, self._given = model, optimizer
        for other in self._optimizers():
            if not (self._trains_all(other) or _internals.is_built(other)):
                raise ValueError(
                    "KerasState cannot know which weights each of the model's optimizers trains: "
                    "call optimizer.build(variables) on each first"
                )
        super().__init__(**kwargs)

    def commit(self) -> None:
        self._prepare()
        super().commit()

    def sync(self) -> None:
        self._prepare()
        super().sync()

    @property
    def optimizer(self) -> Any:
        """The optimizer that was given, or else the one of the model's latest `compile`."""
        return self._given or getattr(self.model, "optimizer", None)

    def _optimizers(self) -> list[Any]:
        """`compile` may have put a loss scaler around the given one, and its scale is state too."""
        own = _internals.optimizers_of(self.model)
        is_among = any(self._given in (one, _internals.innermost(one)) for one in own)
        return own if self._given is None or is_among else [self._given, *own]

    def _trains_all(self, optimizer: Any) -> bool:
        return optimizer is self._given or optimizer is getattr(self.model, "optimizer", None)

    def _prepare(self) -> None:
        self._variables()
        for attachment in filter(None, map(attachment_of, self._optimizers())):
            if attachment.averager.local:
                raise ValueError(
                    "a KerasState holds one copy of the weights, so its optimizer can have no "
                    "local variables"
                )
            attachment.share_accumulators()

    def _variables(self) -> list[Any]:
        _internals.fetch_state(self.model)
        variables, trained = list(self.model.weights), self.model.trainable_variables
        for optimizer in self._optimizers():
            variables += state_variables(optimizer, trained if self._trains_all(optimizer) else [])
        return variables

    def _seeds(self) -> dict[str, Any]:
        return _seeds.of(self.model)

    def _assign_seeds(self, seeds: dict[str, Any]) -> None:
        _seeds.assign(self.model, seeds)

    def _trained(self) -> list[Any]:
        self._variables()
        return self.model.trainable_variables


class CommitStateCallback(keras.callbacks.Callback):
    """Commits the state once in `batches_per_commit` batches, and at the end of each epoch."""

    def __init__(self, state: Any, batches_per_commit: int = 1) -> None:
        super().__init__()
        self.state = state
        self.batches_per_commit = _checks.count("batches_per_commit", batches_per_commit)
        self._batches = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        self._batches = 0

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._batches += 1
        if self._batches % self.batches_per_commit == 0:
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.commit()


class UpdateBatchStateCallback(keras.callbacks.Callback):
    """Keeps in `state.batch` the number of the last batch of this epoch, and 0 after the epoch."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.state.batch = batch

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(keras.callbacks.Callback):
    """Counts the finished epochs in `state.epoch`, wherever `fit` begins its own count."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.epoch += 1
