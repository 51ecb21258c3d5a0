"""Times a training step of a model like `wide`: with Rondel, alone, and with the framework's own.

Usage: frameworks.py jax|tensorflow|keras FILE. Rank 0 writes the seconds there. Keras takes its
back end from KERAS_BACKEND.
"""

import json
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rondel.bench.job import BenchJob
from rondel.bench.timing import time_in_turns

WIDTH, LAYERS, BATCH, RATE = 2048, 6, 32, 1e-6

Contender = tuple[Callable[[], object], Callable[[], Any]]
"""A contender is a function that takes a step, and one that returns its first weight."""


def free_ports(job: BenchJob) -> list[int]:
    with socket.socket() as reservation:
        reservation.bind(("127.0.0.1", 0))
        return job.comm.allgather(reservation.getsockname()[1])


def batch_of(rank: int) -> np.ndarray:
    return np.random.default_rng(rank).standard_normal((2, BATCH, WIDTH), np.float32)


def first_weights() -> list[np.ndarray]:
    random = np.random.default_rng(0)
    shapes = [(WIDTH, WIDTH), (WIDTH,)] * LAYERS
    return [random.standard_normal(shape, np.float32) * (2 / WIDTH) ** 0.5 for shape in shapes]


def in_jax(job: BenchJob) -> dict[str, Contender]:
    import jax
    import optax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    import rondel.jax as hvd

    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(f"127.0.0.1:{free_ports(job)[0]}", job.size, job.rank)
    mesh = Mesh(np.array(jax.devices()), ("ranks",))

    def loss(params: list[Any], batch: Any) -> Any:
        values, targets = batch
        for weight, bias in zip(params[::2], params[1::2], strict=True):
            values = jax.nn.relu(values @ weight + bias)
        return ((values - targets) ** 2).mean()

    def contender(optimizer: Any, place: Callable[[np.ndarray, PartitionSpec], Any]) -> Contender:
        def step(params: Any, state: Any, batch: Any) -> Any:
            updates, state = optimizer.update(jax.grad(loss)(params, batch), state, params)
            return optax.apply_updates(params, updates), state

        params = [place(weight, PartitionSpec()) for weight in first_weights()]
        held = [params, optimizer.init(params)]
        batch = place(batch_of(job.rank), PartitionSpec(None, "ranks"))
        compiled = jax.jit(step, donate_argnums=(0, 1))

        def turn() -> None:
            held[:] = jax.block_until_ready(compiled(*held, batch))

        return turn, lambda: held[0][0].addressable_data(0)

    def locally(array: np.ndarray, _: PartitionSpec) -> Any:
        return jax.numpy.array(array, device=jax.local_devices()[0])

    def over_ranks(array: np.ndarray, spec: PartitionSpec) -> Any:
        return jax.make_array_from_process_local_data(NamedSharding(mesh, spec), array)

    return {
        "alone": contender(optax.adamw(RATE), locally),
        "rondel": contender(hvd.DistributedOptimizer(optax.adamw(RATE)), locally),
        "own": contender(optax.adamw(RATE), over_ranks),
    }


def keras_model() -> Any:
    import keras

    layers = [keras.layers.Dense(WIDTH, "relu") for _ in range(LAYERS)]
    model = keras.Sequential([keras.Input([WIDTH]), *layers])
    model.set_weights(first_weights())
    return model


def in_tensorflow(job: BenchJob) -> dict[str, Contender]:
    workers = [f"127.0.0.1:{port}" for port in free_ports(job)]
    task = {"type": "worker", "index": job.rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
    import tensorflow as tf

    mirrored = tf.distribute.MultiWorkerMirroredStrategy()
    import rondel.tensorflow as hvd

    values, targets = map(tf.constant, batch_of(job.rank))

    def contender(strategy: Any, wrap: Callable[[Any], Any] = lambda tape: tape) -> Contender:
        with strategy.scope():
            model, optimizer = keras_model(), tf.keras.optimizers.AdamW(RATE)
            optimizer.build(model.trainable_variables)

        def step(values: Any, targets: Any) -> None:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(values) - targets) ** 2)
                loss /= strategy.num_replicas_in_sync
            gradients = wrap(tape).gradient(loss, model.trainable_variables)
            optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

        compiled = tf.function(lambda *batch: strategy.run(step, batch))
        return lambda: compiled(values, targets), lambda: model.get_weights()[0]

    return {
        "alone": contender(tf.distribute.get_strategy()),
        "rondel": contender(tf.distribute.get_strategy(), hvd.DistributedGradientTape),
        "own": contender(mirrored),
    }


def in_keras(job: BenchJob) -> dict[str, Contender]:
    import keras

    import rondel.keras as hvd

    def contender(optimizer: Any) -> Contender:
        model, batch = keras_model(), batch_of(job.rank)
        model.compile(optimizer, "mse")
        return lambda: model.train_on_batch(*batch), lambda: model.get_weights()[0]

    return {
        "alone": contender(keras.optimizers.AdamW(RATE)),
        "rondel": contender(hvd.DistributedOptimizer(keras.optimizers.AdamW(RATE))),
    }


if __name__ == "__main__":
    with BenchJob() as job:
        contenders = globals()[f"in_{sys.argv[1]}"](job)
        turns = {name: turn for name, (turn, _) in contenders.items()}
        seconds = time_in_turns(job, turns, iters=41, warmup=4)
        moved = {name: np.asarray(w()) - first_weights()[0] for name, (_, w) in contenders.items()}
        assert len(set(job.comm.allgather(moved["rondel"].tobytes()))) == 1
        if "own" in moved:
            error = np.linalg.norm(moved["rondel"] - moved["own"]) / np.linalg.norm(moved["own"])
            assert error < 0.02, error
        if job.rank == 0:
            Path(sys.argv[2]).write_text(json.dumps(seconds))
