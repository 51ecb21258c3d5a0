"""`rondel.keras` under Horovod's other name. Both serve the Keras that `tf.keras` stands for."""

from rondel.keras import *  # noqa: F403
from rondel.keras import __all__ as __all__  # type: ignore[attr-defined]
