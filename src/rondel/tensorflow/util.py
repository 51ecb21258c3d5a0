"""The helpers that Horovod's programs take from `horovod.tensorflow.util`."""

import tensorflow as tf

_executing_eagerly = tf.executing_eagerly


def gpu_available(framework: str = "tensorflow") -> bool:
    """Return whether TensorFlow sees a GPU."""
    return bool(tf.config.list_physical_devices("GPU"))
