"""`rondel.keras.elastic` under Horovod's other name."""

from rondel.keras.elastic import *  # noqa: F403
from rondel.keras.elastic import __all__ as __all__
