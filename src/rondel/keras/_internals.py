"""All use of Keras's private names, and what differs between Keras 3 and Keras 2."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rondel._runtime import world
from rondel.keras._backend import BACKEND, FRAMEWORK, IS_KERAS_2, keras


def is_optimizer(value: object) -> bool:
    if not IS_KERAS_2:
        return isinstance(value, keras.optimizers.Optimizer)
    kinds = keras.optimizers.Optimizer, keras.optimizers.legacy.Optimizer
    return isinstance(value, (*kinds, keras.mixed_precision.LossScaleOptimizer))


def optimizers_of(model: Any) -> list[Any]:
    """A model with a step of its own, such as a GAN, keeps further optimizers as attributes."""
    found = [getattr(model, "optimizer", None), *vars(model).values()]
    return list({id(one): one for one in found if is_optimizer(one)}.values())


def is_built(optimizer: Any) -> bool:
    if not IS_KERAS_2:
        return optimizer.built
    inner = innermost(optimizer)
    return getattr(inner, "_hypers_created", False) or getattr(inner, "_built", False)


def frozen_weights(model: Any) -> list[Any]:
    """Leave out a batch normalization's statistics, which may be each rank's own."""
    layers = [one for one in model._flatten_layers() if one.built and not one.trainable]
    weights = {id(weight): weight for layer in layers for weight in layer.weights}
    return [weight for weight in weights.values() if "moving_" not in weight.name]


def has_unbuilt_layers(model: Any) -> bool:
    return not all(layer.built for layer in model._flatten_layers())


def fetch_state(model: Any) -> None:
    """Under JAX, `fit` keeps the variables' values to itself until this is called."""
    for name in ("state_sync", "jax_state_sync"):  # Keras 3.12 has the second name.
        if hasattr(model, name):
            return getattr(model, name)()


def seed_variables(model: Any) -> list[Any]:
    """Return the states of the layers' generators. Keras 2 draws from TensorFlow's instead."""
    fetch_state(model)
    layers = [] if IS_KERAS_2 else model._flatten_layers()
    return list({id(g): g.state for layer in layers for g in layer._seed_generators}.values())


def name_of(optimizer: Any) -> str:
    return getattr(optimizer, "name", None) or getattr(optimizer, "_name", None) or ""


def rebuilt(value: Any, memo: dict) -> Any:
    """Return the deep copy that Python makes of an object that has no `__deepcopy__`."""
    return copy._reconstruct(value, memo, *value.__reduce_ex__(4))  # type: ignore[attr-defined]


def loss_scalers() -> list[type]:
    base = keras.mixed_precision.LossScaleOptimizer
    return base.__subclasses__() if IS_KERAS_2 else [base]


def innermost(optimizer: Any) -> Any:
    is_scaler = isinstance(optimizer, keras.mixed_precision.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_scaler else optimizer


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    """Create the optimizer's variables, unless it has them."""
    if not IS_KERAS_2:
        if not optimizer.built:
            optimizer.build(list(variables))
    elif hasattr(inner := innermost(optimizer), "_create_all_weights"):
        inner._create_all_weights(variables)
    else:
        optimizer.build(variables)


def variables_of(optimizer: Any) -> list[Any]:
    if not IS_KERAS_2:
        return optimizer.variables
    inner = innermost(optimizer)
    own = list(inner.variables())
    # Keras 2 lists neither the learning rate nor the loss scale.
    if hasattr(rate := learning_rate_variable(inner), "assign"):
        own.append(rate)
    if inner is not optimizer and optimizer.dynamic:
        own += [optimizer._loss_scale.current_loss_scale, optimizer.dynamic_counter]
    return own


def built_for(optimizer: Any) -> list[Any]:
    """Return the variables that a call of Keras 3's `apply` means if it names none."""
    return list(optimizer._trainable_variables)


def learning_rate_variable(optimizer: Any) -> Any:
    """Return None if the optimizer has a schedule, or no rate of its own."""
    is_legacy = IS_KERAS_2 and hasattr(optimizer, "_hyper")
    rate = getattr(optimizer, "learning_rate" if is_legacy else "_learning_rate", None)
    return rate if hasattr(rate, "assign") else None


def accumulator_of(optimizer: Any, variable: Any) -> Any:
    return optimizer._accumulated_gradients[optimizer._get_variable_index(variable)]


def accumulators_of(optimizer: Any) -> list[tuple[Any, Any]]:
    """Return each variable of a Keras 3 optimizer with its accumulator."""
    accumulators = getattr(optimizer, "_accumulated_gradients", ())
    return list(zip(optimizer._trainable_variables, accumulators, strict=False))


def passes_made(optimizer: Any) -> Any:
    return optimizer._iterations


def velocities(optimizer: Any) -> list[Any]:
    """Return the momentum buffers that hold past learning rates, which are SGD's and RMSprop's."""
    families = [keras.optimizers, *([keras.optimizers.legacy] if IS_KERAS_2 else [])]
    if not any(issubclass(type(optimizer), (f.SGD, f.RMSprop)) for f in families):
        return []
    if hasattr(optimizer, "_hyper"):
        return [one for one in optimizer.variables() if "/momentum:" in one.name]
    buffers = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", ())
    return [one for one in buffers if one is not None] if optimizer.momentum else []


def to_numpy(value: Any) -> np.ndarray:
    return keras.backend.get_value(value) if IS_KERAS_2 else keras.ops.convert_to_numpy(value)


def replace_moments(subclass: type, moments: Callable[..., tuple[Any, Any]]) -> None:
    """Let `moments(inputs, axes, mask)` serve the subclass, and layers with `synchronized=True`."""
    kind = keras.layers.BatchNormalization
    plain = kind._moments

    def is_synchronized(layer: Any) -> bool:
        asks = layer.synchronized or isinstance(layer, subclass)
        has_peers = world.is_initialized() and world.size() > 1
        return asks and has_peers and not FRAMEWORK.is_exporting()

    def in_keras_3(layer: Any, inputs: Any, mask: Any) -> Any:
        if not is_synchronized(layer):
            return plain(layer, inputs, mask)
        mean, variance = moments(inputs, tuple(layer._reduction_axes), mask)
        return keras.ops.reshape(mean, [-1]), keras.ops.reshape(variance, [-1])

    def in_keras_2(layer: Any, inputs: Any, axes: Any, keep_dims: object, mask: Any = None) -> Any:
        if not is_synchronized(layer):
            return plain(layer, inputs, axes, keep_dims, mask=mask)
        results = moments(inputs, tuple(axes), mask)
        return results if keep_dims else tuple(keras.backend.reshape(r, [-1]) for r in results)

    kind._moments = functools.wraps(plain)(in_keras_2 if IS_KERAS_2 else in_keras_3)


def save_synchronized() -> None:
    """Keras 2 leaves the option `synchronized` out of a layer's config."""
    kind = keras.layers.BatchNormalization
    plain = kind.get_config

    @functools.wraps(plain)
    def get_config(layer: Any) -> dict[str, Any]:
        return plain(layer) | ({"synchronized": True} if layer.synchronized else {})

    kind.get_config = get_config


def save_as_base_class(subclass: Any, key: str) -> None:
    """Make Keras 3 save a layer under its base class, with a key that only Rondel looks at."""
    from keras.src import api_export

    # An .h5 file has no place for the key, so it names the subclass.
    keras.saving.register_keras_serializable("rondel")(subclass)
    base = subclass.__base__
    subclass.__name__ = base.__name__  # A layer's weights are stored under this name.
    api_export.REGISTERED_OBJS_TO_NAMES[subclass] = api_export.get_name_from_symbol(base)
    plain_build, plain_make = base.build_from_config, base.from_config.__func__

    # Keras takes any build config for proof that a layer is built. So a layer that is not built
    # says `synchronized` in its config instead.
    def get_build_config(layer: Any) -> dict[str, Any] | None:
        return base.get_build_config(layer) | {key: True} if layer.built else None

    def get_config(layer: Any) -> dict[str, Any]:
        return base.get_config(layer) | {"synchronized": not layer.built}

    def from_config(kind: type, config: dict[str, Any]) -> Any:
        return plain_make(subclass if kind is base and config.get("synchronized") else kind, config)

    @functools.wraps(plain_build)
    def build_from_config(layer: Any, config: dict[str, Any]) -> None:
        if type(layer) is base and config and config.get(key):
            object.__setattr__(layer, "__class__", subclass)
        plain_build(layer, config)

    subclass.get_build_config, subclass.get_config = get_build_config, get_config
    base.build_from_config, base.from_config = build_from_config, classmethod(from_config)


def leave_xla_off_by_default() -> None:
    """On a GPU, Keras 3 would choose TensorFlow's XLA, in which no collective can run."""
    if IS_KERAS_2 or BACKEND != "tensorflow":
        return
    plain = keras.Model._resolve_auto_jit_compile

    @functools.wraps(plain)
    def resolve(model: Any) -> bool:
        return world.is_initialized() and world.size() == 1 and plain(model)

    keras.Model._resolve_auto_jit_compile = resolve
