"""Trains a small convolutional network on handwritten digits with Keras's `fit`.

    KERAS_BACKEND=jax rondel run -np 2 python examples/keras_digits.py

It runs on any back end, and needs that framework's extra beside `keras` and `examples`.
"""

import keras
import numpy as np
from sklearn.datasets import load_digits

import rondel.keras as hvd

HELD_OUT = 360

hvd.init()
digits = load_digits()
images, labels = digits.images[..., None].astype("float32") / 16, digits.target
test, train = np.split(np.random.default_rng(0).permutation(len(labels)), [HELD_OUT])
# Each rank gets its own samples. All get equally many, and so take the same number of steps.
own = train[list(hvd.ShardSampler(train, drop_last=True))]
own_test = test[list(hvd.ShardSampler(test, shuffle=False))]

model = keras.Sequential(
    [
        keras.Input([8, 8, 1]),
        keras.layers.Conv2D(16, 3, activation="relu"),
        hvd.SyncBatchNormalization(momentum=0.9),
        keras.layers.Flatten(),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(5e-3, global_clipnorm=1.0))
model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(
    images[own],
    labels[own],
    batch_size=120 // hvd.size(),
    epochs=12,
    validation_data=(images[own_test], labels[own_test]),
    callbacks=[
        hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(5e-3, warmup_epochs=2),
    ],
    verbose=2 if hvd.rank() == 0 else 0,
)

if hvd.rank() == 0:
    model.save("digits.keras")  # The file opens without Rondel.
    print(f"accuracy: {history.history['val_accuracy'][-1]:.1%} of {HELD_OUT} held-out images")
