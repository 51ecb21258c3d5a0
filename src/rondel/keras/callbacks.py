"""Horovod's callbacks for `fit`."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rondel import _checks
from rondel._collectives.objects import allgather_object
from rondel._runtime import world
from rondel._runtime.process_sets import global_process_set
from rondel.keras import _internals
from rondel.keras._attachment import state_variables
from rondel.keras._backend import BACKEND, COLLECTIVES, FRAMEWORK, keras
from rondel.keras._models import attachments_of

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]

Logs = dict[str, Any] | None


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):
    """Gives every rank the root's weights and optimizer state, before the first step of `fit`.

    `local_variables`, and those that the optimizer knows as local, stay as they are. If there are
    any, so does the optimizer's state. `device` has no effect.
    """

    def __init__(
        self, root_rank: int, device: str = "", local_variables: Iterable[Any] | None = None
    ) -> None:
        super().__init__()
        self.root_rank = root_rank
        self._local = list(local_variables or ())

    def register_local_var(self, variable: Any) -> None:
        self._local.append(variable)

    def on_train_begin(self, logs: Logs = None) -> None:
        if BACKEND == "tensorflow" and _internals.has_unbuilt_layers(self.model):
            self._broadcast_once_built(self.model)
        else:
            self._broadcast(self.model)

    def _broadcast(self, model: Any) -> None:
        attachments = attachments_of(model)
        process_set = attachments[0].averager.process_set if attachments else global_process_set
        if not process_set.included():
            return
        local = [*self._local, *(v for one in attachments for v in one.averager.local.values())]
        ids = {id(FRAMEWORK.variable(variable)) for variable in local}
        shared = [w for w in _weights_so_far(model) if id(FRAMEWORK.variable(w)) not in ids]
        # A step of the program's own may use a tape, and builds its optimizers itself.
        is_usual = type(model).train_step is keras.Model.train_step
        trained = model.trainable_variables if is_usual else []
        is_alone = trained and not attachments and world.size() > 1
        if is_alone and not world.follows_horovod():
            raise ValueError(
                "the model's optimizer is not distributed, so each rank would train alone. Pass it "
                "to DistributedOptimizer: again, if the model has been loaded or unpickled since."
            )
        for optimizer in () if local else _internals.optimizers_of(model):
            shared += state_variables(optimizer, trained if optimizer is model.optimizer else [])
        for attachment in attachments:
            attachment.share_accumulators()
        COLLECTIVES.broadcast_variables(shared, self.root_rank, process_set, name="the model")

    def _broadcast_once_built(self, model: Any) -> None:
        """On TensorFlow, only the first step creates the weights. So it is traced once in vain."""
        import tensorflow as tf

        from rondel._frameworks.tensorflow_internals import outside_the_trace

        plain = model.train_step

        @tf.autograph.experimental.do_not_convert
        def train_step(data: Any) -> Any:
            if not vars(model).pop("train_step", None):
                return plain(data)
            if not tf.executing_eagerly():
                specs = tf.nest.map_structure(tf.type_spec_from_value, data)
                with outside_the_trace():
                    tf.function(plain).get_concrete_function(specs)
            elif type(model).train_step is keras.Model.train_step:
                model(keras.utils.unpack_x_y_sample_weight(data)[0], training=False)
            with tf.init_scope():
                self._broadcast(model)
            return plain(data)

        vars(model)["train_step"] = train_step
        model.make_train_function(force=True)


def _weights_so_far(model: Any) -> list[Any]:
    """Keras 2 refuses to list the weights of a model that has not been called."""
    if model.built:
        return model.weights
    own = (_weights_so_far(one) if hasattr(one, "layers") else one.weights for one in model.layers)
    return [weight for weights in own for weight in weights]


class MetricAverageCallback(keras.callbacks.Callback):
    """Replaces each epoch's metrics by their averages over the ranks that have them.

    Put it before the callbacks that read metrics. `device` has no effect.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        logs = {} if logs is None else logs
        own = {
            key: np.asarray(_internals.to_numpy(value) if hasattr(value, "numpy") else value)
            for key, value in logs.items()
        }
        own = {key: value for key, value in own.items() if value.dtype.kind in "biufV"}
        everyone = allgather_object(own, "metrics of an epoch")
        for key in dict.fromkeys(key for metrics in everyone for key in metrics):
            values = [metrics[key].astype(np.float64) for metrics in everyone if key in metrics]
            mean = np.mean(values, axis=0)
            logs[key] = mean if mean.ndim else float(mean)


class LearningRateScheduleCallback(keras.callbacks.Callback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)`, from one epoch until another.

    A number as `multiplier` is raised to the power of the epochs since `start_epoch`. Without
    `staircase` the rate changes at each batch. With `momentum_correction`, the momentum of SGD and
    RMSprop is rescaled to the new rate.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,  # noqa: FBT001, FBT002
        momentum_correction: bool = True,  # noqa: FBT001, FBT002
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if not _checks.is_real(initial_lr):
            raise ValueError(f"initial_lr must be a number, but is {initial_lr!r}")
        self.initial_lr, self.start_epoch, self.end_epoch = initial_lr, start_epoch, end_epoch
        self.multiplier = (
            multiplier if callable(multiplier) else lambda at: multiplier ** (at - start_epoch)
        )
        self.staircase = _checks.flag("staircase", staircase)
        self.momentum_correction = _checks.flag("momentum_correction", momentum_correction)
        self.steps_per_epoch = steps_per_epoch
        self._epoch = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        self._steps = self.steps_per_epoch or self.params.get("steps")
        if not (self.staircase or self._steps):
            raise ValueError(
                f"the data has no length, so pass steps_per_epoch to {type(self).__name__}"
            )
        if _internals.learning_rate_variable(self._optimizer) is None:
            raise ValueError(
                f"{type(self).__name__} needs an optimizer whose learning rate is a number, and "
                "not a schedule"
            )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        end = np.inf if self.end_epoch is None else self.end_epoch
        if not self.start_epoch <= self._epoch < end or (self.staircase and batch > 0):
            return
        at = self._epoch if self.staircase else self._epoch + batch / self._steps
        self._set_rate(self.initial_lr * self.multiplier(at))

    def _set_rate(self, new: float) -> None:
        old = self._rate()
        _internals.learning_rate_variable(self._optimizer).assign(float(new))
        if self.momentum_correction and 0 != old != self._rate():
            for velocity in _internals.velocities(self._optimizer):
                velocity.assign(velocity * (new / old))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    @property
    def _optimizer(self) -> Any:
        return _internals.innermost(self.model.optimizer)

    def _rate(self) -> float:
        return float(_internals.to_numpy(_internals.learning_rate_variable(self._optimizer)))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate in equal steps from `initial_lr / size()` to `initial_lr`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,  # noqa: FBT001, FBT002
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(at: float) -> float:
            progress = min((at + 1 / self._steps) / warmup_epochs, 1)
            return (1 + progress * (world.size() - 1)) / world.size()

        super().__init__(
            initial_lr,
            multiplier,
            end_epoch=warmup_epochs,
            staircase=False,
            momentum_correction=momentum_correction,
            steps_per_epoch=steps_per_epoch,
        )
        self.verbose, self._warmup_epochs = verbose, warmup_epochs

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        is_last = epoch < self._warmup_epochs <= epoch + 1
        if is_last:  # With steps_per_execution, the last batches have had no call of their own.
            self._set_rate(self.initial_lr)
        super().on_epoch_end(epoch, logs)
        if self.verbose and is_last and world.rank() == 0:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._rate():g}.")


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """Keeps the best model at `filepath`, which may also be set as an attribute. Rank 0 writes."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,  # noqa: FBT001, FBT002
        mode: str = "auto",
        save_freq: int | str = "epoch",
        *,
        filepath: Any = None,
    ) -> None:
        super().__init__(
            filepath or ("best.weights.h5" if save_weights_only else "best.keras"),
            monitor=monitor,
            verbose=verbose,
            save_best_only=True,
            save_weights_only=save_weights_only,
            mode=mode,
            save_freq=save_freq,
        )
        if filepath is None:
            self.filepath = None

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.filepath is None:
            raise ValueError("BestModelCheckpoint has nowhere to save: give it a filepath")
        super().on_train_begin(logs)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if world.rank() == 0:
            super().on_train_batch_end(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if world.rank() == 0:
            super().on_epoch_end(epoch, logs)
