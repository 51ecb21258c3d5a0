"""`rondel.keras.callbacks` under Horovod's other name."""

from rondel.keras.callbacks import *  # noqa: F403
from rondel.keras.callbacks import __all__ as __all__
