"""Trains a classifier of handwritten digits with a TensorFlow loop, on several processes.

    rondel run -np 2 python examples/tensorflow_digits.py

The numbered comments mark what makes it data-parallel. It needs the extras `tensorflow` and
`examples`.
"""

import tensorflow as tf
from sklearn.datasets import load_digits

import rondel.tensorflow as hvd

EPOCHS, BATCH_SIZE, HELD_OUT = 20, 120, 360

# 1. Join the job. With GPUs, each rank takes one of its own.
hvd.init()
if gpus := tf.config.list_physical_devices("GPU"):
    tf.config.set_visible_devices(gpus[hvd.local_rank() % len(gpus)], "GPU")

pixels, classes = load_digits(return_X_y=True)
data = tf.data.Dataset.from_tensor_slices(((pixels / 16).astype("float32"), classes))
data = data.shuffle(len(data), seed=0, reshuffle_each_iteration=False)
test, train = data.take(HELD_OUT), data.skip(HELD_OUT)
# 2. The ranks shuffle alike, and each takes its share of every whole batch.
train = train.shuffle(len(train), seed=1).batch(BATCH_SIZE, drop_remainder=True)
share = slice(hvd.rank(), None, hvd.size())

layers = tf.keras.layers.Dense(256, "relu"), tf.keras.layers.Dense(10)
model = tf.keras.Sequential([tf.keras.Input([64]), *layers])
optimizer = tf.keras.optimizers.AdamW(1e-2)
cross_entropy = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
# 3. Every rank starts from rank 0's weights.
hvd.broadcast_variables(model.weights, root_rank=0)


@tf.function
def step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    # 4. This tape returns the average of all ranks' gradients.
    with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
        loss = cross_entropy(labels[share], model(images[share]))
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    return hvd.allreduce(loss)


for epoch in range(EPOCHS):
    losses = [step(*batch) for batch in train]
    if hvd.rank() == 0:
        print(f"epoch {epoch + 1}: loss {tf.reduce_mean(losses):.4f}")

# 5. Each rank tests its share of the held-out images, and the counts are added up.
images, labels = test.batch(HELD_OUT).get_single_element()
is_right = tf.argmax(model(images[share]), axis=1) == labels[share]
right = hvd.allreduce(tf.math.count_nonzero(is_right), op=hvd.Sum)
if hvd.rank() == 0:
    print(f"accuracy: {right / HELD_OUT:.1%} of {HELD_OUT} held-out images")
