"""Trains a classifier of handwritten digits with JAX and optax, on several processes.

    rondel run -np 2 python examples/jax_digits.py

The numbered comments mark what makes it data-parallel. It needs the extras `jax` and `examples`.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import rondel.jax as hvd

EPOCHS, BATCH_SIZE, HELD_OUT = 20, 120, 360  # The ranks share each batch.
WIDTHS = 64, 256, 10


def scores(params: Any, images: jax.Array) -> jax.Array:
    (weight, bias), (last_weight, last_bias) = params
    return jax.nn.relu(images @ weight + bias) @ last_weight + last_bias


def loss_of(params: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(scores(params, images), labels).mean()


def main() -> None:
    # 1. Join the job, and wrap the optimizer so that it sees the average of all ranks' gradients.
    hvd.init()
    optimizer = hvd.DistributedOptimizer(optax.adamw(1e-2))

    @jax.jit
    def step(params: Any, state: Any, images: jax.Array, labels: jax.Array) -> Any:
        loss, grads = jax.value_and_grad(loss_of)(params, images, labels)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, hvd.allreduce(loss)

    pixels, labels = load_digits(return_X_y=True)
    test, train = np.split(np.random.default_rng(0).permutation(len(labels)), [HELD_OUT])
    images, draw = pixels / 16, jax.nn.initializers.he_normal()
    shapes = enumerate(itertools.pairwise(WIDTHS))
    params = [(draw(jax.random.key(n), shape), jnp.zeros(shape[1])) for n, shape in shapes]
    # 2. Every rank starts from rank 0's weights.
    params = hvd.broadcast_parameters(params, root_rank=0)
    state = optimizer.init(params)

    # 3. Each rank gets its own samples, and all get equally many.
    sampler, share = hvd.ShardSampler(train, drop_last=True), BATCH_SIZE // hvd.size()
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        own = train[list(sampler)]
        for rows in np.split(own, range(share, len(own), share)):
            params, state, loss = step(params, state, images[rows], labels[rows])
        if hvd.rank() == 0:
            print(f"epoch {epoch + 1}: loss {loss:.4f}")

    # 4. Each rank tests its share of the held-out images, and the counts are added up.
    rows = test[hvd.rank() :: hvd.size()]
    right = (scores(params, images[rows]).argmax(axis=1) == labels[rows]).sum()
    right = hvd.allreduce(right, op=hvd.Sum)
    if hvd.rank() == 0:
        print(f"accuracy: {right / HELD_OUT:.1%} of {HELD_OUT} held-out images")


if __name__ == "__main__":
    main()
