"""Elastic training with `fit`: a state for a model, and callbacks that keep and commit it."""

from typing import Any

from rondel import _checks
from rondel._elastic.run import run
from rondel._functional.variables_state import VariablesState
from rondel.keras._attachment import attachment_of, state_variables
from rondel.keras._backend import COLLECTIVES, keras

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]

Logs = dict[str, Any] | None


class KerasState(VariablesState):
    """The weights of a built model, the state of its optimizer, and any further keywords."""

    _collectives = COLLECTIVES

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        if not model.built:
            raise ValueError("KerasState needs a built model: call model.build(input_shape) first")
        self.model, self.optimizer = model, optimizer or getattr(model, "optimizer", None)
        # `compile` may have put a loss scaler around the optimizer, and its scale is state too.
        if getattr(getattr(model, "optimizer", None), "inner_optimizer", self) is self.optimizer:
            self.optimizer = model.optimizer
        super().__init__(**kwargs)

    def commit(self) -> None:
        self._prepare()
        super().commit()

    def sync(self) -> None:
        self._prepare()
        super().sync()

    def _prepare(self) -> None:
        if (attachment := attachment_of(self.optimizer)) is None:
            return
        if attachment.averager.local:
            raise ValueError(
                "a KerasState holds one copy of the weights, so its optimizer can have no local "
                "variables"
            )
        self._variables()
        attachment.share_accumulators()

    def _variables(self) -> list[Any]:
        if hasattr(self.model, "state_sync"):  # Under JAX, `fit` keeps the values to itself.
            self.model.state_sync()
        if self.optimizer is None:
            return self.model.weights
        return self.model.weights + state_variables(self.optimizer, self.model.trainable_variables)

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
